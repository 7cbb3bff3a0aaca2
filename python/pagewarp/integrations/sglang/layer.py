"""SGLang's layers and pools as pagewarp's arguments. Nothing here imports SGLang."""

from typing import Protocol

import torch
from torch import Tensor

import pagewarp
from pagewarp._core.packing import append_and_attend
from pagewarp.integrations.sglang.steps import Step


class Layer(Protocol):
    """What is read of a `RadixAttention`."""

    tp_q_head_num: int
    qk_head_dim: int
    v_head_dim: int
    scaling: float
    logit_cap: float | None
    sliding_window_size: int  # Keys before the query's own, or -1.
    k_scale: Tensor | None
    v_scale: Tensor | None


def paged(buffer: Tensor, page_size: int) -> Tensor:
    """A pool's buffer is [slots, kv_heads, width], or [pages, kv_heads, page_size, width]."""
    if buffer.dim() == 4:
        return buffer.transpose(1, 2)
    if page_size == 1:
        return buffer.unsqueeze(1)
    pages = len(buffer) // page_size
    return buffer[: pages * page_size].view(pages, page_size, *buffer.shape[1:])


def append(
    layer: Layer,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    is_latent: bool = False,
    k_rope: Tensor | None = None,
) -> None:
    """Writes a step's keys and values to their slots. A latent key is `v` and then `k_rope`."""
    k_descale, v_descale = _descales(layer, k_cache, is_latent)
    if k_rope is not None:
        k, k_cache = k_rope, k_cache[..., v.shape[-1] :]
    elif is_latent and k_descale is not None:  # With scales, the two caches must not overlap.
        k, k_cache = k[..., v.shape[-1] :], k_cache[..., v.shape[-1] :]
    pagewarp.append_kv(
        k, v, k_cache, v_cache, slot_mapping=slots, k_descale=k_descale, v_descale=v_descale
    )


def attend(
    layer: Layer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    step: Step,
    table: Tensor | None,
    *,
    causal: bool = True,
    chunk: int = 0,
    sinks: Tensor | None = None,
    is_latent: bool = False,
    q_rope: Tensor | None = None,
    out: Tensor | None = None,
    new: tuple[Tensor, Tensor, Tensor] | None = None,
    batch_invariant: bool = False,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """Attends over a cache by `table`, or without one over the step's own packed keys.

    With `q_rope`, a latent query is `q` and then `q_rope`. The same call first writes a plain
    layer's `new` keys and values, which come with their slots, to the cache.
    """
    new_k, new_v, slots = new or (None, None, None)
    k_descale, v_descale = _descales(layer, k, is_latent)
    heads, width = layer.tp_q_head_num, layer.v_head_dim
    if q_rope is None:
        q, qv = q.reshape(-1, heads, layer.qk_head_dim), None
    else:
        q, qv, k = q_rope, q.reshape(-1, heads, width), k[..., width:]
    prefixes, window = None, layer.sliding_window_size
    mask = step.images.mask(len(q)) if causal and step.images is not None else None
    may_share = not (is_latent or chunk or batch_invariant) and window < 0
    if may_share and mask is None and alibi_slopes is None and table is step.table:
        prefixes = step.prefixes.for_layer(
            layer,
            q,
            k,
            table=step.table,
            lengths=step.lengths,
            offsets=step.offsets,
            longest_query=step.longest_query,
            rows=step.rows,
        )
    result: Tensor = append_and_attend(
        q,
        k,
        v,
        new_k=new_k,
        new_v=new_v,
        slot_mapping=slots,
        qv=qv,
        out=None if out is None else out.view(-1, heads, width),
        causal=causal and step.causal and mask is None,
        window=(window, window if mask is None else -1),
        mask=mask,
        chunk=chunk,
        scale=layer.scaling,
        softcap=layer.logit_cap or 0.0,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=step.offsets,
        cu_seqlens_k=step.offsets if table is None else None,
        seqused_k=None if table is None else step.lengths,
        page_table=table,
        cache_batch_idx=None if table is None else step.rows,
        max_seqlen_q=step.longest_query,
        batch_invariant=batch_invariant,
        k_descale=k_descale,
        v_descale=v_descale,
        tree_mask=step.tree_mask,
        tree_keys=step.tree_keys,
        prefixes=prefixes,
    )
    return result.flatten(1)


def _descales(layer: Layer, k: Tensor, is_latent: bool) -> tuple[Tensor | None, Tensor | None]:
    if k.dtype != torch.float8_e4m3fn:
        return None, None
    return layer.k_scale, layer.k_scale if is_latent else layer.v_scale  # Its values are its keys.
