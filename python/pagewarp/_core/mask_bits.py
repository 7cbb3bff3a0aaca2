"""Rows of bits in int32 words, in the order of a `Mask`: bit k % 32 of word k / 32 is key k."""

import torch
from torch import Tensor
from torch.nn.functional import pad

WORD = 32
# Times eight bytes of 0 or 1, it has them as the bits of its top byte.
_GATHERS_BYTES = 0x0102040810204080


def packed(visible: Tensor, words: int) -> Tensor:
    """Booleans as this many words, which end in clear bits."""
    flags = visible.new_empty(*visible.shape[:-1], words * WORD)
    flags[..., : visible.shape[-1]] = visible
    flags[..., visible.shape[-1] :] = False
    octets = flags.view(torch.int64).mul_(_GATHERS_BYTES).bitwise_right_shift_(56)
    return octets.to(torch.uint8).view(torch.int32)


def unpacked(words: Tensor) -> Tensor:
    """Each word's bits, as 0 or 1 along a new last axis."""
    return words[..., None] >> torch.arange(WORD, dtype=torch.int32, device=words.device) & 1


def edges(words: Tensor) -> Tensor:
    """The bits that differ from the one before, with one more word for a run that ends the row."""
    return pad(words ^ words << 1, (0, 1)) ^ pad((words < 0).int(), (1, 0))


def count(words: Tensor) -> Tensor:
    """Of each row's set bits."""
    words = words - (words >> 1 & 0x55555555)
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    words = words + (words >> 4) & 0x0F0F0F0F
    return (words * 0x01010101 >> 24).sum(-1, dtype=torch.int32)


def hull(words: Tensor) -> Tensor:
    """[..., 2]: the least interval that has all of a row's set bits, and (0, 0) if it has none."""

    def first_and_last(flags: Tensor) -> Tensor:
        last = flags.shape[-1] - 1 - flags.flip(-1).argmax(-1)
        return torch.stack([flags.argmax(-1), last], -1)

    outer = first_and_last((words != 0).byte())
    outer_words = words.gather(-1, outer)
    ends = outer * WORD + first_and_last(unpacked(outer_words)).diagonal(0, -2, -1)
    ends[..., 1] += 1
    return ends.int() * (outer_words != 0)


def spanning(intervals: Tensor, words: int) -> Tensor:
    """The bits of each row's one interval, which is [..., 2]."""
    firsts = torch.arange(0, words * WORD, WORD, dtype=torch.int32, device=intervals.device)
    below = (1 << (intervals[..., None] - firsts).clamp_(0, WORD).long()) - 1
    return (below[..., 1, :] & ~below[..., 0, :]).int()


def union(words: Tensor) -> Tensor:
    """Of the rows along the last axis but one."""
    while (rows := words.shape[-2]) > 1:
        half = (rows + 1) // 2
        words = words[..., :half, :] | words[..., -half:, :]
    return words[..., 0, :]
