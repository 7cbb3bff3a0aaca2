"""Who runs each of vLLM's attention layers under pagewarp's name.

A part's module is imported only once the part can be taken, so that it cannot keep a model that
stays with vLLM from starting.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from pagewarp.integrations._engine_parts import Part, present
from pagewarp.integrations.vllm.backend import HopperBackend, in_machine
from pagewarp.integrations.vllm.log import report, roster

# The obstacles among the options of the layer that is being built, which its description lacks.
_options: ContextVar[tuple[str, ...]] = ContextVar("options", default=())
_left_to: set[type] = set()  # vLLM's back ends for the layers that have a row saying why.


@contextmanager
def building_layer(arguments: Mapping[str, Any]) -> Iterator[None]:
    """`arguments` are those of vLLM's `Attention`, by name."""
    extras = arguments.get("extra_impl_args", {})
    has_slopes = arguments.get("alibi_slopes") is not None
    obstacles = present(
        {name: value is not None and name != "sinks" for name, value in extras.items()},
        {
            "use_alibi_sqrt": arguments.get("use_alibi_sqrt"),
            # A rank's keys skip positions, so their distances from a query are not their places'.
            "decode context parallelism with ALiBi": has_slopes and _has_divided_caches(),
        },
    )
    token = _options.set(tuple(obstacles))
    try:
        yield
    finally:
        _options.reset(token)


def plain_backend(name: Any, layer: Any, by_name: Callable[[Any], Any]) -> Any:
    """`layer` is vLLM's description of it. `by_name(None)` is the back end that vLLM would pick."""
    obstacles = _in_layer(name.get_class(), layer)
    return by_name(name) if roster.takes(Part.ATTENTION, obstacles) else _vllms_own(by_name)


def latent_backend(name: Any, layer: Any, by_name: Callable[[Any], Any]) -> Any:
    """As `plain_backend`, for MLA."""
    config, dense = get_current_vllm_config(), AttentionBackendEnum["PAGEWARP_MLA"]
    if not layer.use_sparse:
        if not roster.takes(Part.LATENT_ATTENTION, _in_layer(dense.get_class(), layer)):
            return _vllms_own(by_name)
        backend = by_name(dense)
    elif _knows(config, "deepseek_v32") and roster.takes(
        Part.SPARSE_ATTENTION, _in_v32(layer, config)
    ):
        from pagewarp.integrations.vllm.sparse import sparse_backend

        backend = sparse_backend()
    else:
        return _vllms_own(by_name)
    attention = config.attention_config
    if name.name == "PAGEWARP" and attention.mla_prefill_backend is None:
        attention.mla_prefill_backend = MLAPrefillBackendEnum["PAGEWARP"]
    return backend


def v4_layer(config: Any, choose: Callable[[Any], Any]) -> Any:
    """The class of DeepSeek-V4's attention layers, or of V4.1's."""
    if _knows(config, "deepseek_v4") and roster.takes(Part.SPARSE_ATTENTION, _in_v4(config)):
        from pagewarp.integrations.vllm.deepseek_v4 import PagewarpV4Attention

        return PagewarpV4Attention
    # V4.1 gets its fastest layer only if no back end is named.
    unnamed = copy(config)
    unnamed.attention_config = copy(config.attention_config)
    unnamed.attention_config.backend = None
    return choose(unnamed)


def offer_indexer(indexer: Any, config: Any) -> None:
    if roster.takes(Part.INDEXER, _in_indexer(indexer, config)):
        from pagewarp.integrations.vllm.indexer import adopt

        adopt(indexer)


def note_other_layers(model: Any) -> None:
    """Some layers, such as MiniMax M3's sparse ones, never ask for the back end that was named."""
    if type(model).__module__.startswith(("vllm.models.deepseek_v32.", "vllm.models.deepseek_v4.")):
        return  # Each of their parts has its row.
    for layer in model.modules():
        if isinstance(layer, AttentionLayerBase) and not _has_asked(layer):
            roster.leave(type(layer).__name__, "the layer brings its own kernels")


def _has_asked(layer: Any) -> bool:
    """A layer may get a subclass of the back end that was picked for it."""
    backend = getattr(layer, "attn_backend", None)
    return isinstance(backend, type) and issubclass(backend, (HopperBackend, *_left_to))


def _knows(config: Any, package: str) -> bool:
    """Other sparse models ask more of a back end, or read its metadata with their own kernels."""
    model = get_model_cls(config.model_config)
    if model.__module__.startswith(f"vllm.models.{package}."):
        return True
    for part in Part.SPARSE_ATTENTION, Part.INDEXER:
        roster.takes(part, [model.__name__])
    return False


def _vllms_own(by_name: Callable[[Any], Any]) -> Any:
    try:
        backend = by_name(None)
    except ValueError:  # vLLM has none either, and names only its own reasons.
        report()
        raise
    _left_to.add(backend)
    return backend


def _in_layer(backend: Any, layer: Any) -> Iterator[str]:
    capability = current_platform.get_device_capability()
    if reasons := backend.validate_configuration(device_capability=capability, **layer._asdict()):
        yield f"these layers ({'; '.join(reasons)})"
    # A prompt's own keys and its context are merged where decoding has no seam.
    if layer.use_batch_invariant and _has_divided_caches():
        yield "decode context parallelism under VLLM_BATCH_INVARIANT"
    if layer.use_mm_prefix and _has_divided_caches():
        yield "decode context parallelism with image ranges"
    # One request's image would move its batch mates to the kernel for masks.
    if layer.use_mm_prefix and layer.use_batch_invariant:
        yield "image ranges under VLLM_BATCH_INVARIANT"
    yield from _options.get()


def _has_divided_caches() -> bool:
    return bool(get_dcp_world_size_and_rank()[0] > 1)


def _in_v32(layer: Any, config: Any) -> Iterator[str]:
    from pagewarp.integrations.vllm.sparse import PagewarpSparseBackend

    yield from _in_layer(PagewarpSparseBackend, layer)
    model = config.model_config.hf_text_config
    if model.kv_lora_rank != 512:
        yield f"a kv_lora_rank of {model.kv_lora_rank}"
    # vLLM turns such a list into slots with atomics, which leave them in any order.
    if layer.use_batch_invariant and model.index_topk > 4096 and model.index_topk.bit_count() > 1:
        yield f"an index_topk of {model.index_topk} under VLLM_BATCH_INVARIANT"


def _in_v4(config: Any) -> Iterator[str]:
    from pagewarp.integrations.vllm.sparse import PagewarpSparseBackend

    model, dtype = config.model_config.hf_text_config, config.model_config.dtype
    widths = model.head_dim, model.qk_rope_head_dim
    yield from present(
        _in_deployment(config),
        {
            f"{dtype} queries": not PagewarpSparseBackend.supports_dtype(dtype),
            f"a head_dim and qk_rope_head_dim of {widths}": widths != (512, 64),
            # The back ends of its caches are vLLM's, and they refuse the mode.
            "DeepSeek-V4 under VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        },
    )


def _in_indexer(indexer: Any, config: Any) -> Iterator[str]:
    op = indexer.indexer_op
    yield from present(
        _in_deployment(config),
        {
            f"an index_head_dim of {op.head_dim}": op.head_dim != 128,
            f"an index_topk of {op.topk_tokens}": op.topk_tokens > 8192,
            "an MXFP4 indexer cache": op.use_fp4_cache,
            f"indexer_logits_dtype {op.logits_dtype}": op.logits_dtype != torch.float32,
            f"sparse_indexer_topk_backend {op.topk_backend}": op.topk_backend != "auto",
            # vLLM's own attention then reads only the lists of this rank's share of the tokens.
            "sparse_mla_shard_q": getattr(op.k_cache, "use_shardq", False),
        },
    )


def _in_deployment(config: Any) -> dict[str, bool]:
    parallel = config.parallel_config
    return in_machine() | {
        "context parallelism": (
            max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
        ),
        "HiSparse": config.attention_config.hisparse_config is not None,
    }
