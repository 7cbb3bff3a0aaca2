"""FlashAttention-3's functions, with its argument names, order, defaults and returns.

`pagewarp.attention` documents the layouts and the options. Beyond FlashAttention-3, each function
takes `s_aux` (attention sinks) and `out`.

`num_splits`, `pack_gqa` and the maximum lengths are hints that pagewarp does not need, and its
results are deterministic whatever `deterministic` says. An option that is not implemented raises
NotImplementedError, and a call that is refused raises ValueError. Both name the argument.
"""

from typing import Any

import torch
from torch import Tensor

from pagewarp._attention import attention as _attention
from pagewarp._flash_arguments import respelled as _respelled
from pagewarp._flash_arguments import unit_stride as _unit_stride
from pagewarp._flash_arguments import unsupported as _unsupported

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a dense batch. Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    _unsupported(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    try:
        return _attention(
            _unit_stride(q),
            _unit_stride(k),
            _unit_stride(v),
            causal=causal,
            window=window_size,
            chunk=attention_chunk,
            scale=softmax_scale,
            softcap=softcap,
            sinks=s_aux,
            out=out,
            return_lse=return_attn_probs,
            sm_margin=sm_margin,
        )
    except ValueError as refusal:
        raise _respelled(refusal) from None


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a packed batch. Returns `out`, or `(out, lse)` with `return_attn_probs`.

    With `block_table`, `k` and `v` are a paged cache, and `seqused_k` or `cu_seqlens_k` gives the
    lengths.
    """
    _unsupported(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if block_table is None:
        k, v = _unit_stride(k), _unit_stride(v)
    try:
        return _attention(
            _unit_stride(q),
            k,
            v,
            causal=causal,
            window=window_size,
            chunk=attention_chunk,
            scale=softmax_scale,
            softcap=softcap,
            sinks=s_aux,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_q=seqused_q,
            seqused_k=seqused_k,
            page_table=block_table,
            out=out,
            return_lse=return_attn_probs,
            sm_margin=sm_margin,
        )
    except ValueError as refusal:
        raise _respelled(refusal, page_table="block_table") from None


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a dense or paged cache, which is read in place.

    Returns `out`, or four tensors with `return_softmax_lse`: `out`, `lse`, and two empty ones
    where FlashAttention-3 returns the partial results of its splits.
    """
    _unsupported(
        k=k,
        v=v,
        qv=qv,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        scheduler_metadata=scheduler_metadata,
    )
    if isinstance(cache_seqlens, int):
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    try:
        result = _attention(
            _unit_stride(q),
            k_cache,
            v_cache,
            causal=causal,
            window=window_size,
            chunk=attention_chunk,
            scale=softmax_scale,
            softcap=softcap,
            sinks=s_aux,
            cu_seqlens_q=cu_seqlens_q,
            seqused_k=cache_seqlens,
            cache_leftpad=cache_leftpad,
            cache_batch_idx=cache_batch_idx,
            page_table=page_table,
            out=out,
            return_lse=return_softmax_lse,
            sm_margin=sm_margin,
        )
    except ValueError as refusal:
        raise _respelled(refusal, k="k_cache", v="v_cache", seqused_k="cache_seqlens") from None
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)
