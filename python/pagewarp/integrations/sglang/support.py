"""What the SGLang back end cannot run of a built model."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel, get_spec

from pagewarp._core import ops
from pagewarp.integrations._engine_parts import present
from pagewarp.integrations.sglang import alibi, settings

# Options of a layer, and the one value of each that is supported.
_LAYER_DEFAULTS = {
    "is_cross_attention": False,
    "logit_capping_method": "tanh",
    "out_dtype": None,
    "pos_encoding_mode": "NONE",
    "window_anchor_at_start": False,
    "xai_temperature_len": -1,
}


def obstacles(runner: Any) -> list[str]:
    """Every setting of the server or the model for which SGLang must run attention, by name."""
    known = settings.obstacles(runner.server_args, runner.model_config)
    return list(dict.fromkeys([*known, *_of_runner(runner), *_of_layers(runner)]))


def check(runner: Any) -> None:
    """Guards a back end that is built without a scheduler, which would have handed it back."""
    check_refusals(runner)
    if found := obstacles(runner):
        raise ValueError(
            f"pagewarp does not support {'; '.join(found)}. Choose another --attention-backend, "
            "or set PAGEWARP_ATTENTION=0 to keep pagewarp's experts."
        )


def check_refusals(runner: Any) -> None:
    """Refuses, by name, what SGLang's own back end would not mend."""
    check_device(runner)
    if is_deepseek_dsa(runner.model_config.hf_config):  # Only a draft comes here. See naming.py.
        raise ValueError(
            "pagewarp does not support its name for a separate sparse draft model. "
            "Pass --speculative-draft-attention-backend dsa."
        )
    if has_trees(runner) and alibi.slopes_of(runner.model):
        raise ValueError(
            "pagewarp does not support a tree of drafts with ALiBi, and SGLang's own back ends "
            "leave ALiBi out. Draft a chain with a model and --speculative-eagle-topk 1."
        )


def check_device(runner: Any) -> None:
    """Refuses a GPU that pagewarp has no kernels for."""
    if runner.device == "cuda" and (reason := ops.why_no_gpu()):
        raise RuntimeError(f"pagewarp cannot run: {reason}")


def has_trees(runner: Any) -> bool:
    """Whether speculative decoding verifies trees of tokens, rather than chains."""
    return bool((get_spec().speculative_eagle_topk or 1) > 1 or runner.spec_algorithm.is_ngram())


def _of_runner(runner: Any) -> list[str]:
    dtype, cache = runner.model_config.dtype, runner.kv_cache_dtype
    is_fp8 = cache == torch.float8_e4m3fn and runner.kv_cache_dtype_str != "mxfp8"
    has_windows = any(layer.sliding_window_size >= 0 for layer in _layers(runner))
    return present(
        {
            f"--kv-cache-dtype {runner.kv_cache_dtype_str}": cache != dtype and not is_fp8,
            "--enable-unified-memory": runner.runner_ids.is_translating,
            "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled,
            "prefill-aware sliding windows": getattr(runner, "prefill_aware_swa", False),
            settings.WINDOWED_TREES: has_windows and has_trees(runner),
        }
    )


def _of_layers(runner: Any) -> Iterator[str]:
    is_fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
    for layer in _layers(runner):
        for name, default in _LAYER_DEFAULTS.items():
            if getattr(layer, name) != default:
                yield f"a layer with {name}={getattr(layer, name)!r}"
        if is_fp8 and isinstance(layer.k_scale, float):
            yield "--quantization-param-path"
        k, v = layer.qk_head_dim, layer.v_head_dim
        is_latent = runner.use_mla_backend and 0 < k - v <= 64
        step, limit = 16 if is_fp8 else 8, 256 if is_fp8 and not is_latent else 512
        if k % step or v % step or v > limit or (k > limit and not is_latent):
            yield f"heads of width {k}/{v}" + (" in an FP8 cache" if is_fp8 else "")


def _layers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
