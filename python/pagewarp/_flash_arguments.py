"""What the functions of `pagewarp.flash_attn` do alike with their arguments."""

import re

from torch import Tensor

_SPELLINGS = {
    "window": "window_size",
    "chunk": "attention_chunk",
    "scale": "softmax_scale",
    "sinks": "s_aux",
}


def unsupported(**arguments: object) -> None:
    """Refuses the first of `arguments` that was given."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported yet; expected None")


def unit_stride(tensor: Tensor) -> Tensor:
    """Copies a tensor only if its last axis has gaps. Never for a cache."""
    return tensor if tensor.stride()[-1:] == (1,) else tensor.contiguous()


def respelled(refusal: ValueError, **spellings: str) -> ValueError:
    """A refusal of `pagewarp.attention`, with the arguments named as the caller knows them."""
    names = _SPELLINGS | spellings
    return ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(refusal)))
