"""Any architecture of transformers, made small, and inputs that its `forward` takes."""

import inspect
import re
from contextlib import suppress
from functools import partial

import torch
import transformers
from transformers import PreTrainedConfig

ROWS, TOKENS, VOCABULARY = 3, 11, 160
LAYERS = 2
MOST_PARAMETERS = 30_000_000
# A width and its heads. Multimodal rotary embeddings need the second, for their default sections.
SHAPES = (64, 4), (256, 2)
# They follow from the sizes, or name layers that are gone.
DERIVED = "out_features", "out_indices", "stage_names", "per_layer_config", "qk_head_dim"


def _sizes(width, heads):
    """By the end of an option's name."""
    return {
        r"(hidden_(size|dim)|d_model|n_embd|embed_dim|embedding_size|^dim)$": width,
        r"^projection_(dim|size)$": width,
        r"(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|n_inner)$": 48,
        r"(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)$": heads,
        r"(hidden_layers|coder_layers|n_layers?|^num_layers|^depth)$": LAYERS,
        r"(head_dim|d_kv|kv_channels|_lora_rank)$": width // heads,
        r"(num_experts|num_local_experts|n_routed_experts)$": 4,
        r"(experts_per_tok|top_k_experts|moe_topk|moe_k)$": 2,
        r"^(n_group|topk_group|first_k_dense_replace)$": 1,
        r"^(sliding_window|attention_chunk_size|local_attention)$": 4,
        r"vocab_size(_per_layer_input)?$": VOCABULARY,
        r"^image_size$": 32,
        r"^patch_size$": 8,
        r"^max_source_positions$": 16,
        r"(dropout|pdrop|dropout_prob|dropout_rate|drop_path_rate|layerdrop|mask_time_prob)$": 0.0,
        # Attention is then far from uniform, so that a wrong mask shows.
        r"^(initializer_range|init_std)$": 0.8 / width**0.5,
    }


def _shrunk(options, sizes):
    layers, small = options.get("num_hidden_layers"), {}
    for name, value in options.items():
        size = next((size for rule, size in sizes.items() if re.search(rule, name)), None)
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, sizes)
        elif size is not None and type(value) in (int, float):
            value = type(value)(size)
        elif value is None and name in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
            value = size
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            value = VOCABULARY - 1 if name.startswith("eos") else 1 + value % 7
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            other = next((each for each in value if each != value[0]), value[0])
            value = [value[0], other]  # A layer of each kind.
        if name not in DERIVED:
            small[name] = value
    return small


def small_models(model_type):
    """With eager attention, in each shape that transformers can build."""
    for shape in SHAPES:
        with suppress(Exception):
            default = transformers.AutoConfig.for_model(model_type)
            config = type(default).from_dict(_shrunk(default.to_dict(), _sizes(*shape)))
            build = partial(transformers.AutoModel.from_config, config, attn_implementation="eager")
            with torch.device("meta"):
                size = build().num_parameters()
            if size <= MOST_PARAMETERS:
                torch.manual_seed(0)
                yield build().float().eval()


def _option(config: PreTrainedConfig, names, default):
    """From the configuration or one of its parts."""
    parts = (part for part in vars(config).values() if isinstance(part, PreTrainedConfig))
    values = (getattr(part, name, None) for part in (config, *parts) for name in names)
    return next((value for value in values if isinstance(value, int)), default)


def candidate_inputs(model, mask):
    """Arguments to try in turn, the fullest first. `mask` is [ROWS, TOKENS], or None."""
    config, draw = model.config, torch.Generator().manual_seed(1)
    side = _option(config, ["image_size"], 32)
    channels = _option(config, ["num_channels"], 3)
    bins = _option(config, ["num_mel_bins", "input_feat_per_channel", "feature_size"], 80)

    def noise(*shape):
        return torch.randn(ROWS, *shape, generator=draw)

    ids = torch.randint(8, VOCABULARY - 1, (ROWS, TOKENS), generator=draw)
    ids[:, 5] = VOCABULARY - 1  # CLIP pools at the end of the text, which is never padding.
    text = {"input_ids": ids, "attention_mask": mask}
    answer = {"decoder_input_ids": ids[:, :7].flip(0)}
    others = [
        {"pixel_values": noise(channels, side, side)},
        {"pixel_values": noise(_option(config, ["num_frames"], 2), channels, side, side)},
        {"input_features": noise(bins, 32)},
        {"input_features": noise(64, bins)},
        {"input_values": noise(4000)},
        {},
    ]
    taken = inspect.signature(model.forward).parameters
    for other in others:
        if set(other) <= set(taken):
            both = text if "input_ids" in taken else {}
            yield {n: x for n, x in (both | other | answer).items() if n in taken and x is not None}
