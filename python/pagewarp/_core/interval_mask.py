"""`pagewarp.interval_mask`."""

import torch
from torch import Tensor

from pagewarp._core.mask import Mask
from pagewarp._core.mask_bits import WORD

MOST_INTERVALS = 16
_INDEX_TYPES = torch.int32, torch.int64


def interval_mask(
    *intervals: tuple[Tensor | int, Tensor | int], keys: int, cu_seqlens_q: Tensor | None = None
) -> Mask:
    """A mask in which each query sees the keys of a few known intervals.

    It reads nothing on the host, so it can be captured in a CUDA graph or compiled.

    Args:
        *intervals: 1 to 16 pairs `(begin, end)`, where `end` is past the last key. Each of the two
            is an integer, or an int32 or int64 tensor that is [queries] or broadcasts to
            [batch, heads, queries]. Intervals may be empty, overlap and reach outside the keys.
        keys: Of a sequence, or the most that one has if the lengths lie on the device.
        cu_seqlens_q: The offsets of packed queries, for a mask with a row for each of their tokens.
            The tensors are then [tokens] or [heads, tokens]. Keys still count from their
            sequence's first.

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    if isinstance(keys, bool) or not isinstance(keys, int | torch.SymInt) or not 0 <= keys < 2**31:
        raise ValueError(f"keys is {keys!r}; expected an integer from 0 to {2**31 - 1}")
    ends = _stacked(intervals, keys, is_packed=cu_seqlens_q is not None)
    if cu_seqlens_q is None:
        batch = len(ends)
        entries = torch.arange(batch, device=ends.device)[:, None, None]
    else:
        _check_offsets(cu_seqlens_q, ends.device)
        batch = len(cu_seqlens_q) - 1
        tokens = torch.arange(ends.shape[1], dtype=cu_seqlens_q.dtype, device=ends.device)
        entries = torch.searchsorted(cu_seqlens_q.contiguous(), tokens, right=True) - 1
    return Mask(ends, keys, seen=_seen(ends, entries, batch, keys))


def _stacked(
    intervals: tuple[tuple[Tensor | int, Tensor | int], ...], keys: int, *, is_packed: bool
) -> Tensor:
    """As `Mask.intervals`."""
    if not 1 <= len(intervals) <= MOST_INTERVALS:
        raise ValueError(f"intervals has {len(intervals)} pairs; expected 1 to {MOST_INTERVALS}")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in intervals):
        raise ValueError("intervals has something other than a pair; expected (begin, end)")
    ends = [end for pair in intervals for end in pair]
    rank, axes = (2, "[heads, tokens]") if is_packed else (3, "[batch, heads, queries]")
    tensors = [end for end in ends if isinstance(end, Tensor)]
    if not any(tensor.ndim for tensor in tensors):
        raise ValueError("intervals has no tensor with an axis; expected one, to count the queries")

    shape, device = [1] * rank, tensors[0].device
    for end in ends:
        if not isinstance(end, Tensor):
            if not isinstance(end, int | torch.SymInt):
                raise ValueError(f"intervals has {end!r}; expected integers or tensors")
            continue
        if end.dtype not in _INDEX_TYPES:
            raise ValueError(f"intervals has a tensor of {end.dtype}; expected int32 or int64")
        if end.device != device:
            raise ValueError(f"intervals lie on {device} and {end.device}; expected one device")
        if end.ndim not in (0, 1, rank):
            raise ValueError(f"intervals has shape {list(end.shape)}; expected {axes} or one axis")
        for axis in range(-end.ndim, 0):
            if shape[axis] == 1:
                shape[axis] = end.shape[axis]
            elif end.shape[axis] != 1 and end.shape[axis] != shape[axis]:
                shapes = [list(tensor.shape) for tensor in tensors]
                raise ValueError(f"intervals has shapes {shapes}; expected them to broadcast")

    def column(end: Tensor | int) -> Tensor:
        if isinstance(end, Tensor):
            return end.clamp(0, keys).int().expand(shape)
        return torch.full(shape, max(0, min(end, keys)), dtype=torch.int32, device=device)

    return torch.stack([column(end) for end in ends], -1)


def _check_offsets(offsets: Tensor, device: torch.device) -> None:
    if not isinstance(offsets, Tensor) or offsets.dtype not in _INDEX_TYPES:
        given = offsets.dtype if isinstance(offsets, Tensor) else type(offsets).__name__
        raise ValueError(f"cu_seqlens_q is {given}; expected an int32 or int64 tensor")
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"cu_seqlens_q has shape {list(offsets.shape)}; expected [batch + 1]")
    if offsets.device != device:
        raise ValueError(f"cu_seqlens_q lies on {offsets.device}; expected {device}, as intervals")


def _seen(ends: Tensor, entries: Tensor, batch: int, keys: int) -> Tensor:
    """Counts the intervals that are open at each key. `entries` has each row's sequence."""
    words = (keys + WORD - 1) // WORD
    slots = words * WORD + 1
    begin, end = ends[..., 0::2], ends[..., 1::2]
    # A packed token that lies in no sequence adds to a spare row, which is the last.
    firsts = (entries % (batch + 1) * slots)[..., None]
    opens = (begin < end).int().flatten()
    steps = ends.new_zeros((batch + 1) * slots)
    steps.index_add_(0, (firsts + begin).flatten(), opens)
    steps.index_add_(0, (firsts + end).flatten(), -opens)
    is_seen = steps.view(batch + 1, slots)[:-1, :-1].cumsum(1, dtype=torch.int32) > 0
    places = torch.arange(WORD, dtype=torch.int32, device=ends.device)
    return (is_seen.view(batch, words, WORD).int() << places).sum(2, dtype=torch.int32)
