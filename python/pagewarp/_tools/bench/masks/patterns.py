"""The masks, each as FlexAttention's `mask_mod`. Every query sees some key.

They are closures over integers and flat tensors, which both of FlexAttention's back ends compile.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

SINK_KEYS = 4
NEAR_FRAMES, NEAR_ROWS = 2, 8  # On either side.


def _one_in(size: int, tokens: int, device: str) -> Tensor:
    """Drawn on the CPU, so that every device has the same mask."""
    draws = torch.rand(tokens, generator=torch.Generator().manual_seed(0))
    return (draws * size < 1).to(device)


def _documents(tokens: int, size: int, device: str) -> MaskMod:
    document = _one_in(size, tokens, device).cumsum(0, dtype=torch.int32)
    return lambda batch, head, query, key: (key <= query) & (document[key] == document[query])


def _images(tokens: int, size: int, device: str) -> MaskMod:
    part = _one_in(size, tokens, device).cumsum(0, dtype=torch.int32)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        own = part[query]
        return (key <= query) | ((own % 2 == 1) & (part[key] == own))

    return sees


def _streaming(tokens: int, size: int, device: str) -> MaskMod:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & ((query - key < size) | (key < SINK_KEYS))

    return sees


def _answers(tokens: int, size: int, device: str) -> MaskMod:
    prompt = tokens // 4

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same_answer = (key - prompt) // size == (query - prompt) // size
        return (key <= query) & (same_answer | (key < prompt))

    return sees


def _video(tokens: int, size: int, device: str) -> MaskMod:
    frame = size * size

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        frames_apart = (key // frame - query // frame).abs()
        rows_apart = (key // size % size - query // size % size).abs()
        return (frames_apart <= NEAR_FRAMES) & (rows_apart <= NEAR_ROWS)

    return sees


def _holes(tokens: int, size: int, device: str) -> MaskMod:
    shown = ~_one_in(size, tokens, device)
    shown[0] = True
    return lambda batch, head, query, key: (key <= query) & shown[key]


PATTERNS = {
    "documents": _documents,
    "images": _images,
    "streaming": _streaming,
    "answers": _answers,
    "video": _video,
    "holes": _holes,
}


def seen(mask: MaskMod, rows: Tensor, tokens: int) -> Tensor:
    """[rows, tokens]: which keys these queries see."""
    zero = rows.new_zeros(())
    return mask(zero, zero, rows[:, None], torch.arange(tokens, device=rows.device))
