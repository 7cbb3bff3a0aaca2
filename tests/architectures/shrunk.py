"""Any architecture of transformers, made small."""

import copy
import importlib
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from overrides import GEMMA3N_VISION, overridden

VOCABULARY = 160
LAYERS = 2
MOST_PARAMETERS = 45_000_000
# A width and its heads. Multimodal rotary embeddings need the later ones, for their sections.
SHAPES = (64, 4), (256, 2), (128, 2)
# They follow from the sizes, or name layers that are gone.
DERIVED = "stage_names", "per_layer_config", "qk_head_dim"

# By the end of an option's name.
DEPTH = {
    r"(hidden_layers|coder_layers|n_layers?|^num_layers|^depth|_per_stack)$": LAYERS,
    r"(num_experts|num_local_experts|n_routed_experts)$": 4,
    r"(experts_per_tok(en)?|top_k_experts|moe_topk|moe_k)$": 2,
    r"^(n_groups?|num_expert_group|topk_group|first_k_dense_replace|n_shared_experts)$": 1,
    r"^(sliding_window|attention_chunk_size|local_attention|attention_window_size)$": 4,
    # The sparse models then leave keys out.
    r"^(index_topk|indexer_budget|index_pool_size)$": 4,
    r"^(index_(block_size|topk_blocks|kpool|compression)|indexer_compress_ratio)$": 2,
    r"^(index_num_(local|sink)_tokens|indexer_kv_heads|attn_layer_offset)$": 1,
    r"^(num_kv_shared_layers|word_(timestamp|boundary)_layer)$": 0,
    r"^(attn_layer_period|num_frames|indexer_n_heads)$": 2,
    r"^(prediction_length|num_queries|mamba_chunk_size|canvas_length)$": 8,
    r"(vocab_size(_per_layer_input)?|hash_byte_group_vocab)$": VOCABULARY,
    r"(dropout|pdrop|dropout_prob|dropout_rate|drop_path_rate|layerdrop|mask_time_prob)$": 0.0,
}
# Options that a default configuration may leave empty, though its model needs them.
NEEDED = re.compile(
    r"^(head_dim|num_key_value_heads|num_experts(_per_tok)?|top_k_experts|n_(routed|shared)_experts"
    r"|moe_intermediate_size|vocab_size|prediction_length|indexer_.*)$"
)
# Classes that `AutoModel` does not find, or finds without the head that holds their attention.
CLASSES = {
    "evolla": "evolla.EvollaModel",
    "musicgen_decoder": "musicgen.MusicgenModel",
    "musicgen_melody_decoder": "musicgen_melody.MusicgenMelodyModel",
    "pp_ocrv5_mobile_rec": "pp_ocrv5_mobile_rec.PPOCRV5MobileRecForTextRecognition",
    "pp_ocrv5_server_rec": "pp_ocrv5_server_rec.PPOCRV5ServerRecForTextRecognition",
    "pp_ocrv6_small_rec": "pp_ocrv6_small_rec.PPOCRV6SmallRecForTextRecognition",
    "voxtral_realtime_text": "voxtral_realtime.VoxtralRealtimeTextModel",
}


def _widths(width: int, heads: int) -> dict[str, float]:
    return {
        r"(hidden_(size|dim)|d_model|n_embd|embed_dim|embedding_size|^dim)$": width,
        r"^(projection_(dim|size)|upsample_groups|condition_dim|adapter_(in|out)_dim)$": width,
        r"(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|n_inner)$": 48,
        r"(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)$": heads,
        r"(head_dim|d_kv|kv_channels|_lora_rank)$": width // heads,
        r"^image_size$": 32,
        r"^patch_size$": 8,
        r"^max_source_positions$": 16,
        # Attention is then far from uniform, so that a wrong mask shows.
        r"^(initializer_range|init_std)$": 0.8 / width**0.5,
    }


def _shrunk(options: dict[str, Any], sizes: dict[str, float]) -> dict[str, Any]:
    layers, small = options.get("num_hidden_layers"), {}
    for name, value in options.items():
        size = next((size for rule, size in sizes.items() if re.search(rule, name)), None)
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, sizes)
        elif size is not None and type(value) in (int, float):
            value = type(value)(size)
        elif value is None and NEEDED.match(name):
            value = size
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            value = VOCABULARY - 1 if name.startswith("eos") else 1 + value % 7
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            other = next((each for each in value if each != value[0]), value[0])
            value = [value[0], other]  # A layer of each kind.
        elif name == "vision_feature_layer" and isinstance(value, list):
            value = [min(each, LAYERS - 1) for each in value]
        names_layers = name in ("out_features", "out_indices") and layers is not None
        if name not in DERIVED and not names_layers:
            small[name] = value
    return overridden(small)


def built(config: PreTrainedConfig, attention: str) -> PreTrainedModel:
    make = transformers.AutoModel.from_config
    if config.model_type in CLASSES:
        folder, name = CLASSES[config.model_type].split(".")
        module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        make = getattr(module, name)._from_config
    model = make(copy.deepcopy(config), attn_implementation=attention)
    if config.model_type == "pe_audio_video":  # Its constructor resets the choice of its parts.
        model.set_attn_implementation(attention)
    return model.float().eval()


def default_config(model_type: str) -> PreTrainedConfig:
    config = transformers.AutoConfig.for_model(model_type)
    # MusicGen's base model is its decoder, without the T5 that encodes its prompt.
    return config.decoder if model_type.startswith("musicgen") else config


def small_models(model_type: str, failures: list[Exception]) -> Iterator[PreTrainedModel]:
    """With eager attention, in each shape that transformers can build. The last has its widths."""
    for sizes in (*(DEPTH | _widths(*shape) for shape in SHAPES), DEPTH):
        try:
            default = default_config(model_type)
            config = type(default).from_dict(_shrunk(default.to_dict(), sizes))
            if model_type == "gemma3n":  # Its constructor takes only a tower of timm's.
                vars(config)["vision_config"] = GEMMA3N_VISION
            with torch.device("meta"):
                if built(config, "eager").num_parameters() > MOST_PARAMETERS:
                    raise MemoryError("it stays too large")
            torch.manual_seed(0)
            model = built(config, "eager")
        except Exception as error:
            failures.append(error)
            continue
        for weight in model.parameters():
            # A gate of 0 would hide its attention, and some models leave a weight unset.
            if weight.is_floating_point() and not 1e-20 < weight.norm() < 1e10:
                torch.nn.init.normal_(weight, std=0.1)
        yield model
