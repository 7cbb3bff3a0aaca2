"""A growing list of a mask's bitmaps, in which equal ones are stored once."""

import torch
from torch import Tensor

from pagewarp._core.mask_bits import WORD

BLOCK = 128  # The queries, and the keys, of a bitmap.
BLOCK_WORDS = BLOCK // WORD


class Bitmaps:
    """A hash finds the one stored bitmap that a new one may equal, and a comparison decides."""

    def __init__(self, device: torch.device) -> None:
        draw = torch.Generator().manual_seed(0)
        factors = torch.randint(2**62, (BLOCK * BLOCK_WORDS,), generator=draw, device="cpu")
        self._factors = (2 * factors + 1).to(device)
        self._hashes = self._factors.new_empty(0)
        self._room = torch.empty(0, BLOCK, BLOCK_WORDS, dtype=torch.int32, device=device)

    def add(self, bitmaps: Tensor) -> Tensor:
        """Returns the index of each."""
        stored = len(self._hashes)
        total = stored + len(bitmaps)
        if total > len(self._room):
            room = self._room.new_empty(total + stored // 2, BLOCK, BLOCK_WORDS)
            room[:stored] = self._room[:stored]
            self._room = room
        self._room[stored:total] = bitmaps

        hashes = (bitmaps.flatten(1) * self._factors).sum(1)
        groups = torch.cat([self._hashes, hashes]).unique(return_inverse=True)[1]
        places = torch.arange(total, device=bitmaps.device)
        firsts = torch.full_like(places, total).scatter_reduce_(0, groups, places, "amin")
        twins = firsts[groups[stored:]]
        twins = twins.where((self._room[twins] == bitmaps).flatten(1).all(1), places[stored:])

        is_new = twins == places[stored:]
        self._hashes = torch.cat([self._hashes, hashes[is_new]])
        self._room[stored : len(self._hashes)] = bitmaps[is_new]
        places[stored:] = stored - 1 + is_new.cumsum(0)
        indices: Tensor = places[twins].int()
        return indices

    def tensor(self) -> Tensor:
        """A copy, which does not keep the spare room alive."""
        return self._room[: len(self._hashes)].clone()
