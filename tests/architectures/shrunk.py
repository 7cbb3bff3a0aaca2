"""Any architecture of transformers, made small."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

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
    r"^(num_kv_shared_layers|word_timestamp_layer)$": 0,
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
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
IMAGE_TOKEN = 3
QUERIES = {"image_token_index": IMAGE_TOKEN, "num_query_tokens": 2}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": IMAGE_TOKEN}}
# What no rule gives, by the type of a model or of one of its parts.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blip-2": QUERIES,
    "chameleon": VOCABULARY_MAP,
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
        "index_topk": 2,
        "num_key_value_heads": 1,
        "o_groups": 2,
    },
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    "emu3": VOCABULARY_MAP,
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_hidden_layers": 4},
    "hunyuan_vl_text": {"rope_parameters": ROTARY},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64, "head_dim": 64},
    "instructblip": QUERIES,
    "instructblipvideo": QUERIES | {"video_token_index": IMAGE_TOKEN},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_pool_size": 8}
    | {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]}
    | {"num_key_value_heads": 2, "index_n_heads": 2, "rotary_dim": 8},
    "mistral4": {"head_dim": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    "qwen3_asr_encoder": {"n_window": 8, "n_window_infer": 16, "num_mel_bins": 64},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "step3p5": {"sliding_window": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"hybrid_layer_ids": [1], "mamba_headdim": 16, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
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
    return small | SPECIAL.get(options.get("model_type", ""), {})


def built(config: PreTrainedConfig, attention: str) -> PreTrainedModel:
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention)
    return model.float().eval()


def small_models(model_type: str, failures: list[Exception]) -> Iterator[PreTrainedModel]:
    """With eager attention, in each shape that transformers can build. The last has its widths."""
    for sizes in (*(DEPTH | _widths(*shape) for shape in SHAPES), DEPTH):
        try:
            default = transformers.AutoConfig.for_model(model_type)
            config = type(default).from_dict(_shrunk(default.to_dict(), sizes))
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
