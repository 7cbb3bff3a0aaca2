"""Who runs each of vLLM's attention layers under pagewarp's name.

A part's module is imported only once the part can be taken, so that it cannot keep a model that
stays with vLLM from starting.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from pagewarp.integrations._engine_parts import Part, present
from pagewarp.integrations.vllm import log
from pagewarp.integrations.vllm.backend import HopperBackend, in_machine


def latent_backend(name: Any, layer: Any, by_name: Callable[[Any], Any]) -> Any:
    """`layer` is vLLM's description of it. `by_name(None)` is the back end that vLLM would pick."""
    config = get_current_vllm_config()
    if not layer.use_sparse:
        backend = by_name(AttentionBackendEnum["PAGEWARP_MLA"])
    elif _knows(config, "deepseek_v32") and _takes(Part.SPARSE_ATTENTION, _in_v32(layer, config)):
        from pagewarp.integrations.vllm.sparse import sparse_backend

        backend = sparse_backend()
    else:
        return by_name(None)
    attention = config.attention_config
    if name.name == "PAGEWARP" and attention.mla_prefill_backend is None:
        attention.mla_prefill_backend = MLAPrefillBackendEnum["PAGEWARP"]
    return backend


def v4_layer(config: Any, choose: Callable[[Any], Any]) -> Any:
    """The class of DeepSeek-V4's attention layers, or of V4.1's."""
    if _knows(config, "deepseek_v4") and _takes(Part.SPARSE_ATTENTION, _in_v4(config)):
        from pagewarp.integrations.vllm.deepseek_v4 import PagewarpV4Attention

        return PagewarpV4Attention
    # V4.1 gets its fastest layer only if no back end is named.
    unnamed = copy(config)
    unnamed.attention_config = copy(config.attention_config)
    unnamed.attention_config.backend = None
    return choose(unnamed)


def offer_indexer(indexer: Any, config: Any) -> None:
    if _takes(Part.INDEXER, _in_indexer(indexer, config)):
        from pagewarp.integrations.vllm.indexer import adopt

        adopt(indexer)


def report_other_layers(model: Any) -> None:
    """Some layers, such as MiniMax M3's sparse ones, never ask for the back end that was named."""
    if type(model).__module__.startswith(("vllm.models.deepseek_v32.", "vllm.models.deepseek_v4.")):
        return  # Each of their parts has had its line.
    layers = (module for module in model.modules() if isinstance(module, AttentionLayerBase))
    if others := sorted({type(layer).__name__ for layer in layers if not _is_ours(layer)}):
        log.logger.warning_once(f"These layers stay with vLLM's own kernels: {', '.join(others)}.")


def _is_ours(layer: Any) -> bool:
    backend = getattr(layer, "attn_backend", None)
    return isinstance(backend, type) and issubclass(backend, HopperBackend)


def _knows(config: Any, package: str) -> bool:
    """Other sparse models ask more of a back end, or read its metadata with their own kernels."""
    model = get_model_cls(config.model_config)
    if model.__module__.startswith(f"vllm.models.{package}."):
        return True
    log.logger.warning_once(
        "The sparse attention and the indexer stay with vLLM: "
        f"pagewarp does not take those of {model.__name__}."
    )
    return False


def _takes(part: Part, obstacles: Iterable[str]) -> bool:
    return log.engine().hands_over(part, obstacles)


def _in_v32(layer: Any, config: Any) -> Iterator[str]:
    from pagewarp.integrations.vllm.sparse import PagewarpSparseBackend

    capability = current_platform.get_device_capability()
    reasons = PagewarpSparseBackend.validate_configuration(
        device_capability=capability, **layer._asdict()
    )
    rank = config.model_config.hf_text_config.kv_lora_rank
    yield from present(
        {f"this layer ({'; '.join(reasons)})": reasons, f"a kv_lora_rank of {rank}": rank != 512}
    )


def _in_v4(config: Any) -> Iterator[str]:
    from pagewarp.integrations.vllm.sparse import PagewarpSparseBackend

    model, dtype = config.model_config.hf_text_config, config.model_config.dtype
    widths = model.head_dim, model.qk_rope_head_dim
    yield from present(
        _in_deployment(config),
        {
            f"{dtype} queries": not PagewarpSparseBackend.supports_dtype(dtype),
            f"a head_dim and qk_rope_head_dim of {widths}": widths != (512, 64),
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
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
