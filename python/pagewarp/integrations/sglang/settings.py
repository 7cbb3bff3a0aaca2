"""What keeps dense attention with SGLang, as far as its arguments show before it builds a model."""

from typing import Any

from pagewarp.integrations._engine_parts import present

ALGORITHMS = "NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"
# A draft in a tree has its ancestors' keys at other places than decoding will.
DETERMINISTIC_TREES = "deterministic inference with a tree of drafts"
_CACHES = "auto", "bf16", "bfloat16", "fp8_e4m3"


def obstacles(arguments: Any, model: Any = None) -> list[str]:
    """`arguments` are as the user gave them. A draft passes its own `model` configuration."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of

    model = model or model_config_of(arguments)
    cache, algorithm = arguments.kv_cache_dtype, (arguments.speculative_algorithm or "NONE").upper()
    is_divided = arguments.attn_cp_size > 1 or arguments.dcp_size > 1 or arguments.enable_prefill_cp
    has_trees = algorithm == "NGRAM" or (arguments.speculative_eagle_topk or 1) > 1
    is_split = len(set(attention_backends_of(arguments))) > 1
    deterministic = is_deterministic(arguments)
    return present(
        {
            f"--kv-cache-dtype {cache}": cache not in _CACHES,
            "--quantization-param-path": cache == "fp8_e4m3" and arguments.quantization_param_path,
            "--enable-unified-memory": arguments.enable_unified_memory,
            "--prefill-only-disable-kv-cache": arguments.prefill_only_disable_kv_cache,
            DETERMINISTIC_TREES: deterministic and algorithm != "NONE" and has_trees,
            "deterministic inference with two back ends": deterministic and is_split,
            "context parallelism": is_divided,
            "diffusion language models": arguments.dllm_algorithm is not None,
            "cross-attention": model.is_encoder_decoder,
            # NEXTN is another name of EAGLE.
            f"--speculative-algorithm {algorithm}": algorithm not in (*ALGORITHMS, "NEXTN"),
        }
    )


def is_deterministic(arguments: Any) -> bool:
    """Whether a token must have the same bits in any batch, and in prefill and decode."""
    return bool(arguments.enable_deterministic_inference or arguments.rl_on_policy_target)
