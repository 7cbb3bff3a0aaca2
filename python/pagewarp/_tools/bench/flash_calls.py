"""Calls through FlashAttention-3's interface, which that library and pagewarp both have."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from pagewarp import flash_attn
from pagewarp._tools.bench.batch import Batch, Forward, Layer, Variant

WIDENED_QUERIES = "ours/bf16-q"


def pagewarp_variants(batch: Batch) -> dict[str, Variant]:
    if not batch.load.page:
        return {"ours": partial(_unpaged, flash_attn, batch)}
    paged = partial(_paged, flash_attn, batch)
    variants: dict[str, Variant] = {"ours": paged, "ours/plan": partial(paged, plan=True)}

    def widened(layer: Layer, plan: bool = True) -> Forward:
        return paged(layer._replace(q=layer.q.to(torch.bfloat16)), plan=plan)

    if batch.load.wide_queries:
        return {
            WIDENED_QUERIES: widened,
            f"{WIDENED_QUERIES}-no-plan": partial(widened, plan=False),
        }
    if batch.load.fp8:
        variants[WIDENED_QUERIES] = widened
    return variants


def fa3_variants(fa3: ModuleType, batch: Batch) -> dict[str, Variant]:
    if not batch.load.page:
        return {"fa3": partial(_unpaged, fa3, batch)}
    paged = partial(_paged, fa3, batch)
    return {
        "fa3": paged,
        "fa3/plan": partial(paged, plan=True),
        "fa3/nosplit": partial(paged, plan=True, num_splits=1),
    }


def mask_options(batch: Batch) -> dict[str, Any]:
    window = batch.load.window
    return {"causal": batch.load.causal, "window_size": (window - 1, 0) if window else (-1, -1)}


def _unpaged(library: ModuleType, batch: Batch, layer: Layer) -> Forward:
    load, inputs = batch.load, layer[:3]
    if load.uniform:
        return partial(library.flash_attn_func, *map(batch.dense, inputs), **mask_options(batch))
    extents = batch.query_offsets, batch.key_offsets, load.max_queries, load.max_keys
    return partial(library.flash_attn_varlen_func, *inputs, *extents, **mask_options(batch))


def _paged(
    library: ModuleType, batch: Batch, layer: Layer, *, plan: bool = False, **options: Any
) -> Forward:
    """A plan lies outside the timed call, since an engine makes one for all the layers."""
    load = batch.load
    q, k, v, table = layer
    options |= mask_options(batch) | {
        "cache_seqlens": batch.lengths,
        "max_seqlen_q": load.max_queries,
    }
    if load.uniform:
        q = batch.dense(q)
    else:
        options["cu_seqlens_q"] = batch.query_offsets
    if load.latent:
        q, k, qv = q[..., load.value_dim :], k[..., load.value_dim :], q[..., : load.value_dim]
    else:
        qv = None
    if plan:
        options["scheduler_metadata"] = library.get_scheduler_metadata(
            batch_size=load.batch,
            max_seqlen_k=load.pages(load.max_keys) * load.page,
            num_heads_q=load.heads,
            num_heads_kv=load.kv_heads,
            headdim=k.shape[-1],
            headdim_v=load.value_dim,
            qkv_dtype=load.dtype,
            page_size=load.page,
            **options,
        )
    if load.shared and library is flash_attn:
        options["shared_prefix_len"] = load.shared
    options |= {"qv": qv, "page_table": table, "softmax_scale": load.dim**-0.5}
    return partial(library.flash_attn_with_kvcache, q, k, v, **options)
