"""Calls to FlashAttention-3's relatives: FlashAttention-4, vLLM's fork, and FlashMLA."""

from functools import partial
from types import ModuleType
from typing import Any

from pagewarp._tools.bench.batch import Batch, Forward, Layer, Variant
from pagewarp._tools.bench.flash_calls import mask_options
from pagewarp._tools.bench.flashinfer_calls import MOST_DECODED_TOKENS
from pagewarp._tools.bench.peers import Peers

FLASHMLA_PAGE = 64


def variants(peers: Peers, batch: Batch) -> dict[str, Variant]:
    load = batch.load
    found: dict[str, Variant] = {}
    if not load.backward and (fork := peers.get("vllm-fa3")):
        found["vllm-fa3"] = partial(_vllm, fork, batch)
        if load.page:
            found["vllm-fa3/plan"] = partial(_vllm, fork, batch, plan=True)
    prefill = not load.page or (load.page > 1 and min(batch.queries) > MOST_DECODED_TOKENS)
    if prefill and not load.fp8 and not load.latent and (fa4 := peers.get("fa4")):
        found["fa4"] = partial(_fa4, fa4, batch)
    decode = load.page == FLASHMLA_PAGE and min(batch.queries) == load.max_queries
    if load.latent and decode and not load.window and (flashmla := peers.get("flashmla")):
        found["flashmla"] = partial(_flashmla, flashmla, batch)
    return found


def _extents(batch: Batch, layer: Layer, table_key: str) -> dict[str, Any]:
    """What both `flash_attn_varlen_func`s take. They differ in their name for the page table."""
    extents = {
        "cu_seqlens_q": batch.query_offsets,
        "max_seqlen_q": batch.load.max_queries,
        "max_seqlen_k": batch.load.max_keys,
    }
    if layer.table is None:
        return extents | {"cu_seqlens_k": batch.key_offsets}
    return extents | {"seqused_k": batch.lengths, table_key: layer.table}


def _vllm(fork: ModuleType, batch: Batch, layer: Layer, *, plan: bool = False) -> Forward:
    load, (q, k, v, _) = batch.load, layer
    options = mask_options(batch) | _extents(batch, layer, "block_table")
    if load.latent:
        options["q_v"] = q[..., : load.value_dim]
        q, k = q[..., load.value_dim :], k[..., load.value_dim :]
    if plan:
        options["scheduler_metadata"] = fork.get_scheduler_metadata(
            *(load.batch, load.max_queries, load.max_keys, load.heads, load.kv_heads),
            headdim=k.shape[-1],
            headdim_v=load.value_dim,
            cache_seqlens=batch.lengths,
            cu_seqlens_q=batch.query_offsets,
            qkv_dtype=load.dtype,
            page_size=load.page,
            **mask_options(batch),
        )
    options |= {"softmax_scale": load.dim**-0.5, "fa_version": 3}
    return partial(fork.flash_attn_varlen_func, q, k, v, **options)


def _fa4(fa4: ModuleType, batch: Batch, layer: Layer) -> Forward:
    load = batch.load
    mask = mask_options(batch) if load.window else {"causal": load.causal}
    if load.uniform and not load.page:
        call = partial(fa4.flash_attn_func, *map(batch.dense, layer[:3]), **mask)
    else:
        extents = _extents(batch, layer, "page_table")
        call = partial(fa4.flash_attn_varlen_func, *layer[:3], **extents, **mask)
    return lambda: call()[0]


def _flashmla(flashmla: ModuleType, batch: Batch, layer: Layer) -> Forward:
    plan, _ = flashmla.get_mla_metadata()  # It is empty until the first call, which is not timed.
    inputs = batch.dense(layer.q), layer.k, layer.table, batch.lengths, batch.load.value_dim, plan
    return lambda: flashmla.flash_mla_with_kvcache(*inputs, causal=batch.load.causal)[0]
