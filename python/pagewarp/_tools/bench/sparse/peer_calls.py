"""Calls to FlashMLA's sparse kernels and to FlashAttention-3, as vLLM 0.35 makes them."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp._tools.bench.batch import Forward
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.sparse.inputs import ROTARY, Layer
from pagewarp._tools.bench.sparse.workload import PLAIN, VALUE_DIM, Sparse

Variant = Callable[[Layer], Forward]

FLASHMLA_HEADS = 64  # Its kernels take them in such multiples, or fewer in bfloat16.
MOST_PLANNED_ROWS = 512


def variants(load: Sparse, peers: Peers) -> dict[str, Variant]:
    found: dict[str, Variant] = {}
    rows, padded = load.total_queries, load.heads + -load.heads % FLASHMLA_HEADS
    if flashmla := peers.get("flashmla"):
        if load.format == PLAIN:
            for heads in load.heads, padded:
                found[f"flashmla/heads{heads}"] = partial(_plain, flashmla, load, heads)
        elif load.format == "ds-v4":
            found["flashmla"] = partial(_v4, flashmla, load, padded)
        elif not load.window:
            # It splits the keys by how the rows are folded into sequences.
            for batch in 1, load.batch if load.uniform else 1, rows:
                found[f"flashmla/batch{batch}"] = partial(_v32, flashmla, load, padded, batch)
    fits_fa3 = load.format == PLAIN and load.dim == VALUE_DIM + ROTARY and not load.window
    if fits_fa3 and (fork := peers.get("vllm-fa3")):
        found["vllm-fa3"] = partial(_fa3, fork, load, plan=False)
        if rows <= MOST_PLANNED_ROWS:
            found["vllm-fa3/plan"] = partial(_fa3, fork, load, plan=True)
    return found


def _with_heads(layer: Layer, heads: int) -> tuple[Tensor, Tensor | None]:
    """The queries and the sinks, padded."""
    more = heads - layer.q.shape[1]
    if not more:
        return layer.q, layer.sinks
    sinks = None if layer.sinks is None else pad(layer.sinks, (0, more), value=-math.inf)
    return pad(layer.q, (0, 0, 0, more)), sinks


def _plain(flashmla: ModuleType, load: Sparse, heads: int, layer: Layer) -> Forward:
    (q, sinks), [(cache, slots, counts)] = _with_heads(layer, heads), layer.parts
    inputs = q, cache.view(-1, 1, load.dim), slots.unsqueeze(1), load.dim**-0.5
    call = partial(flashmla.flash_mla_sparse_fwd, *inputs, attn_sink=sinks, topk_length=counts)
    return lambda: call()[0][:, : load.heads]


def _decoder(
    flashmla: ModuleType, load: Sparse, cache: Tensor, **options: Any
) -> Callable[[Tensor], Tensor]:
    """Takes [batch, queries, heads, dim], and gives the real heads of each row."""
    plan, _ = flashmla.get_mla_metadata()
    options |= {"softmax_scale": load.dim**-0.5, "is_fp8_kvcache": True}
    inputs = cache.unsqueeze(2), None, None, VALUE_DIM, plan

    def attend(q: Tensor) -> Tensor:
        out: Tensor = flashmla.flash_mla_with_kvcache(q, *inputs, **options)[0]
        return out.flatten(0, 1)[:, : load.heads]

    return attend


def _v32(flashmla: ModuleType, load: Sparse, heads: int, batch: int, layer: Layer) -> Forward:
    """Here alone vLLM pads the heads in each call, so that is timed."""
    [(cache, slots, _)] = layer.parts
    attend = _decoder(flashmla, load, cache, indices=slots.view(batch, -1, load.top))
    return lambda: attend(_with_heads(layer, heads)[0].view(batch, -1, heads, load.dim))


def _v4(flashmla: ModuleType, load: Sparse, heads: int, layer: Layer) -> Forward:
    (q, sinks), (first, *others) = _with_heads(layer, heads), layer.parts
    options = {"indices": first.slots.unsqueeze(1), "topk_length": first.counts, "attn_sink": sinks}
    for cache, slots, counts in others:
        options["extra_k_cache"] = cache.unsqueeze(2)
        options["extra_indices_in_kvcache"] = slots.unsqueeze(1)
        options["extra_topk_length"] = counts
    return partial(_decoder(flashmla, load, first.cache, **options), q.unsqueeze(1))


def _fa3(fork: ModuleType, load: Sparse, layer: Layer, *, plan: bool) -> Forward:
    """Each row is a sequence, and its list is a table of pages of one key."""
    [(cache, slots, counts)] = layer.parts
    q_v, q = layer.q.tensor_split([VALUE_DIM], dim=-1)
    v, k = cache.view(-1, 1, 1, load.dim).tensor_split([VALUE_DIM], dim=-1)
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    options = {"cu_seqlens_q": offsets, "max_seqlen_q": 1, "max_seqlen_k": load.top, "causal": True}
    if plan:
        options["scheduler_metadata"] = fork.get_scheduler_metadata(
            len(q),
            num_heads_q=load.heads,
            num_heads_kv=1,
            headdim=ROTARY,
            headdim_v=VALUE_DIM,
            cache_seqlens=counts,
            page_size=1,
            **options,
        )
    options |= {"seqused_k": counts, "block_table": slots, "softmax_scale": load.dim**-0.5}
    return partial(fork.flash_attn_varlen_func, q, k, v, q_v=q_v, fa_version=3, **options)
