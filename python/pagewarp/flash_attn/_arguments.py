"""What the functions of `pagewarp.flash_attn` do alike with their arguments."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Window = Sequence[int | None] | Tensor | None

_SPELLINGS = {
    "window": "window_size",
    "chunk": "attention_chunk",
    "scale": "softmax_scale",
    "sinks": "s_aux",
    "plan": "scheduler_metadata",
    "dropout": "dropout_p",
}


def unit_stride(tensor: Tensor) -> Tensor:
    """Copies a tensor only if its last axis has gaps. Never for a cache."""
    # The first test is the quicker one.
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """Copies a tensor, if there is one, only if its last axis has gaps."""
    return x if x is None else unit_stride(x)


def window(size: Any) -> Any:
    """The native `window`, from a `Window`. None is unbounded, as a whole or for a side."""
    if size is None or size == (-1, -1):
        return -1, -1
    try:
        left, right = size.tolist() if isinstance(size, Tensor) else size
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {size!r}; expected a pair (left, right)") from None
    return -1 if left is None else left, -1 if right is None else right


def either(spellings: dict[str, str], native: str, **names: Tensor | None) -> Tensor | None:
    """The argument that has two `names`. Notes in `spellings` which one the caller used."""
    (first, tensor), (second, other) = names.items()
    if other is None:
        return tensor
    if tensor is not None:
        raise ValueError(f"{second} is given with {first}; expected only one of the two names")
    spellings[native] = second
    return other


def length_hint(length: object) -> int:
    """0 for None, and for a tensor, which the host would have to wait for."""
    return length if isinstance(length, int) else 0


def respelled(refusal: ValueError, **spellings: str) -> ValueError:
    """A refusal of a native function, with the arguments named as the caller knows them."""
    names = _SPELLINGS | spellings
    return ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(refusal)))
