"""What the SGLang back end refuses once a model is built, when no other can take its place."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import get_parallel, get_spec

from pagewarp._core import ops
from pagewarp.integrations._engine_parts import present
from pagewarp.integrations.sglang import alibi, images, settings
from pagewarp.integrations.sglang.admission import LLAMA_4

# Options of a layer, and the one value of each that is supported.
_LAYER_DEFAULTS = {
    "is_cross_attention": False,
    "logit_capping_method": "tanh",
    "out_dtype": None,
    "pos_encoding_mode": "NONE",
    "window_anchor_at_start": False,
    "xai_temperature_len": -1,
}


def check(runner: Any) -> None:
    """Refuses, by name, every setting of the server or the model that pagewarp cannot run."""
    check_device(runner)
    found = dict.fromkeys([*_of_server(runner), *_of_speculation(runner), *_of_layers(runner)])
    if found:
        raise ValueError(
            f"pagewarp does not support {'; '.join(found)}. Choose another --attention-backend, "
            "or set PAGEWARP_ATTENTION=0 to keep pagewarp's experts."
        )


def check_device(runner: Any) -> None:
    """Refuses a GPU that pagewarp has no kernels for."""
    if runner.device == "cuda" and (reason := ops.why_no_gpu()):
        raise RuntimeError(f"pagewarp cannot run: {reason}")


def has_trees(runner: Any) -> bool:
    """Whether speculative decoding verifies trees of tokens, rather than chains."""
    return bool((get_spec().speculative_eagle_topk or 1) > 1 or runner.spec_algorithm.is_ngram())


def chunk_of(runner: Any) -> int:
    """The chunk of the layers that `use_irope`, or 0. Other models set that flag and have none."""
    config = runner.model_config
    is_chunked = config.is_local_attention_model or config.hf_config.architectures[0] in LLAMA_4
    return config.attention_chunk_size or 0 if is_chunked else 0


def _of_server(runner: Any) -> Iterator[str]:
    config, cache = runner.model_config, runner.kv_cache_dtype
    is_fp8 = cache == torch.float8_e4m3fn and runner.kv_cache_dtype_str != "mxfp8"
    refused = {
        f"a {config.dtype} model on a GPU": runner.device == "cuda" and config.dtype.itemsize != 2,
        f"--kv-cache-dtype {runner.kv_cache_dtype_str}": cache != config.dtype and not is_fp8,
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled,
        # Only a draft model comes here with it. See naming.py.
        "its name for a separate sparse draft model": is_deepseek_dsa(config.hf_config),
        "prefill-aware sliding windows": getattr(runner, "prefill_aware_swa", False),
        # One request's image would move its batch mates to the kernel for masks.
        "deterministic inference with image ranges": (
            images.has_ranges(runner) and settings.is_deterministic(runner.server_args)
        ),
    }
    yield from present(refused)
    yield from settings.obstacles(runner.server_args, config)  # It may be named for a draft alone.


def _of_speculation(runner: Any) -> Iterator[str]:
    spec, algorithm = get_spec(), runner.spec_algorithm
    if spec.speculative_adaptive and check_cuda_graph_backend(Phase.PREFILL, Backend.FULL):
        # It swaps back ends, while the graphs go on reading the first one's buffers.
        yield "--speculative-adaptive with --cuda-graph-backend-prefill full"
    if algorithm.name not in settings.ALGORITHMS:
        yield f"--speculative-algorithm {algorithm.name}"
    elif has_trees(runner):
        if settings.is_deterministic(runner.server_args):  # SGLang may have chosen the tree itself.
            yield settings.DETERMINISTIC_TREES
        if spec.speculative_num_draft_tokens > 64:
            yield "a tree of more than 64 drafts"
        if any(layer.sliding_window_size >= 0 for layer in _layers(runner)):
            yield "a tree of drafts with a sliding window"  # It would count places, not depths.
        if chunk_of(runner):
            yield "a tree of drafts with chunked local attention"
        if alibi.slopes_of(runner.model):
            yield "a tree of drafts with ALiBi"
        if runner.is_draft_worker and spec.speculative_eagle_topk * spec.speculative_num_steps > 64:
            yield "--speculative-eagle-topk times --speculative-num-steps over 64"
        if runner.is_draft_worker and runner.page_size > 1:
            yield "--speculative-eagle-topk over 1 with --page-size over 1"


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
