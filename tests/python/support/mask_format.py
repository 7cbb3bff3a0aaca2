"""Reads a `Mask` as docs/masks.md describes it, with none of the code that makes one."""

import torch
from torch import Tensor

from pagewarp import Mask

HIDES, SHOWS = -1, -2


def _bit(words: Tensor, keys: Tensor) -> Tensor:
    return (words.long() % 2**32 // 2 ** (keys % 32)) % 2 == 1


def covered(mask: Mask) -> Tensor:
    """[..., queries, keys]: what the intervals alone show."""
    keys, ends = torch.arange(mask.keys), mask.intervals.cpu()[..., None]
    return ((ends[..., 0::2, :] <= keys) & (keys < ends[..., 1::2, :])).any(-2)


def decoded(mask: Mask) -> Tensor:
    """The dense mask, on the CPU."""
    if mask.blocks is None:
        return covered(mask)
    rows, keys = torch.arange(mask.intervals.shape[2])[:, None], torch.arange(mask.keys)
    entries = mask.blocks.cpu()[:, :, rows // 128, keys // 128]
    bitmaps = torch.cat([mask.bitmaps.cpu(), torch.zeros(1, 128, 4, dtype=torch.int32)])
    words = bitmaps[entries.clamp(min=-1), rows % 128, keys % 128 // 32]
    return covered(mask) & ((entries == SHOWS) | _bit(words, keys))


def seen(mask: Mask) -> Tensor:
    """[batch, keys], on the CPU."""
    keys = torch.arange(mask.keys)
    assert mask.seen.shape[1] == -(-mask.keys // 32)
    return _bit(mask.seen.cpu()[:, keys // 32], keys)


def assert_holds(mask: Mask, dense: Tensor) -> None:
    """`dense` is [batch, heads, queries, keys]."""
    dense = dense.cpu()
    tensors = mask.intervals, mask.blocks, mask.bitmaps, mask.seen
    assert {tensor.dtype for tensor in tensors if tensor is not None} == {torch.int32}
    assert (mask.intervals.shape[2], mask.keys) == dense.shape[2:]
    assert torch.equal(decoded(mask).expand_as(dense), dense)
    assert torch.equal(seen(mask).expand(len(dense), -1), dense.any(2).any(1))
