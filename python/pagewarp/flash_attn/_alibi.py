"""The LSE as FlashAttention-2 has it under causal ALiBi.

It adds `slope * key` to a logit, where ALiBi subtracts `slope * (position - key)`. The weights are
the same, but a row's LSE is larger by `slope * position`.
"""

from typing import Any

import torch
from torch import Tensor

from pagewarp._core import ops
from pagewarp._core.dispatch import Packed, unpacked


def with_shifted_lse(
    results: Any,
    groups: tuple[Packed, Packed | None, Packed | None],
    slopes: Tensor,
    max_seqlen_k: object = None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE that `attend` gave for these groups of options."""
    out, lse = results
    shift = _lse_shift(unpacked(*groups), slopes, max_seqlen_k)
    return out, lse if shift is None else lse + shift


def shift_for(slopes: Tensor, max_seqlen_k: object, **options: Any) -> Tensor | float:
    """What the LSE gains for these arguments of `pagewarp.attention`, which are checked first."""
    ops.call_by_name(ops.describe_attention, alibi_slopes=slopes, **options)
    shift = _lse_shift(ops.by_name(ops.attention, ops.arguments(**options)), slopes, max_seqlen_k)
    return 0.0 if shift is None else shift


def _lse_shift(given: dict[str, Any], slopes: Tensor, max_seqlen_k: object) -> Tensor | None:
    """None for no shift. `given` has the arguments of an operator that has accepted them."""
    q: Tensor = given["q"]
    offsets, left = given["cu_seqlens_q"], given["window_left"]
    longest = max_seqlen_k if isinstance(max_seqlen_k, int) else _slots(given)
    # It takes a window that reaches every earlier key, and no later one, for a causal mask.
    if not (given["causal"] or given["window_right"] == 0) or 0 <= left < longest:
        return None

    batch = len(q) if offsets is None else len(offsets) - 1
    queries = _lengths(given["seqused_q"], offsets, q.shape[1])
    firsts = q.new_zeros(batch, dtype=torch.int32) + _key_counts(given) - queries
    slopes, tokens = slopes.expand(batch, -1), torch.arange(q.shape[-3], device=q.device)
    if offsets is None:
        return slopes[..., None] * (firsts[:, None, None] + tokens)
    if batch == 0:
        return None
    entries = torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)
    positions: Tensor = (firsts - offsets[:-1])[entries] + tokens
    return slopes[entries].T * positions


def _slots(given: dict[str, Any]) -> Any:
    """That a sequence's keys may fill."""
    table = given["page_table"]
    return given["k"].shape[-3] * (1 if table is None else table.shape[1])


def _lengths(used: Tensor | None, offsets: Tensor | None, otherwise: int) -> Tensor | int:
    if used is not None:
        return used
    return otherwise if offsets is None else offsets.diff()


def _key_counts(given: dict[str, Any]) -> Tensor | int:
    keys = _lengths(given["seqused_k"], given["cu_seqlens_k"], _slots(given))
    if given.get("new_k") is not None:
        keys = keys + _lengths(None, given["cu_seqlens_k_new"], given["new_k"].shape[1])
    return keys if given["cache_leftpad"] is None else keys - given["cache_leftpad"]
