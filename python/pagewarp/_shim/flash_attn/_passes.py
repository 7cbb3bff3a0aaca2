"""FlashAttention-2's forward and backward passes, which ring attention calls one by one."""

from typing import Any

import torch
from torch import Tensor

from pagewarp._core.dropout import draw_seed
from pagewarp.flash_attn import flash_attn_func, flash_attn_varlen_func
from pagewarp.flash_attn._alibi import shift_for
from pagewarp.flash_attn._arguments import respelled, unit_stride, window
from pagewarp.flash_attn._passes import backward_into

from ._dropout_mask import Logits, Padded, dropout_mask


def _rng_state(q: Tensor, dropout_p: float) -> Tensor:
    """FlashAttention-2 keeps a seed and an offset. Here the first is `dropout_seed`."""
    return draw_seed(q).repeat(2) if dropout_p else q.new_empty(2, dtype=torch.int64)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool, **keywords: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns `out`, the LSE, `S_dmask` or an empty tensor, and the generator's state."""
    sides = window((window_size_left, window_size_right))
    logits = Logits(softmax_scale, causal, sides, softcap, alibi_slopes)
    state = _rng_state(q, dropout_p)
    out, lse = flash_attn_func(
        q, k, v, **logits._asdict(), return_attn_probs=True, dropout_p=dropout_p,
        dropout_seed=state[:1], **keywords,
    )  # fmt: skip
    if not (return_softmax and dropout_p):
        return out, lse, out.new_empty(0), state
    padded = Padded.of_dense(q), Padded.of_dense(k)
    return out, lse, dropout_mask(*padded, logits, dropout_p, state[:1]), state


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False, num_splits: int = 0,
    **keywords: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`zero_tensors` has nothing to do, since every row is written."""
    if leftpad_k is not None:
        raise ValueError("leftpad_k is given; expected None, or flash_attn_with_kvcache")
    if return_softmax and dropout_p and block_table is not None:
        raise ValueError("block_table is given; expected None for returning dropout's mask")
    sides = window((window_size_left, window_size_right))
    logits = Logits(softmax_scale, causal, sides, softcap, alibi_slopes)
    state = _rng_state(q, dropout_p)
    out, lse = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, seqused_k,
        **logits._asdict(), return_attn_probs=True, block_table=block_table, dropout_p=dropout_p,
        dropout_seed=state[:1], **keywords,
    )  # fmt: skip
    if not (return_softmax and dropout_p):
        return out, lse, out.new_empty(0), state
    queries = Padded.of_packed(q, cu_seqlens_q, int(max_seqlen_q))
    keys = Padded.of_packed(k, cu_seqlens_k, int(max_seqlen_k), seqused_k)
    return out, lse, dropout_mask(queries, keys, logits, dropout_p, state[:1]), state


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, 0, None, dropout_p, softmax_scale,
        causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state,
    )  # fmt: skip


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None, max_seqlen_q: int, max_seqlen_k: int | None, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    options: dict[str, Any] = {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "scale": softmax_scale,
        "causal": causal, "window": (window_size_left, window_size_right), "softcap": softcap,
    }  # fmt: skip
    if alibi_slopes is not None:
        inputs = {"q": unit_stride(q), "k": unit_stride(k), "v": unit_stride(v)}
        try:
            softmax_lse = softmax_lse - shift_for(alibi_slopes, max_seqlen_k, **inputs, **options)
        except ValueError as refusal:
            raise respelled(refusal) from None
    if dropout_p:
        if rng_state is None:
            raise ValueError("rng_state is None with dropout_p; expected the forward pass's")
        options |= {"dropout": dropout_p, "dropout_seed": rng_state[:1]}
    return backward_into(
        (dq, dk, dv), dout, q, k, v, out, softmax_lse, deterministic, alibi_slopes=alibi_slopes,
        **options,
    )  # fmt: skip
