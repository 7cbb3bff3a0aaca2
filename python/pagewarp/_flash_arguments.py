"""What the functions of `pagewarp.flash_attn` do alike with their arguments."""

import re

from torch import Tensor

_SPELLINGS = {
    "window": "window_size",
    "chunk": "attention_chunk",
    "scale": "softmax_scale",
    "sinks": "s_aux",
    "plan": "scheduler_metadata",
}


def refuse_unsupported(qv: object, q_descale: object, k_descale: object, v_descale: object) -> None:
    if qv is None and q_descale is None and k_descale is None and v_descale is None:
        return
    given = {"qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    name = next(name for name, value in given.items() if value is not None)
    raise NotImplementedError(f"{name} is not supported yet; expected None")


def unit_stride(tensor: Tensor) -> Tensor:
    """Copies a tensor only if its last axis has gaps. Never for a cache."""
    # The first test is the quicker one.
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def length_hint(length: object) -> int:
    """0 for None, and for a tensor, which the host would have to wait for."""
    return length if isinstance(length, int) else 0


def respelled(refusal: ValueError, **spellings: str) -> ValueError:
    """A refusal of a native function, with the arguments named as the caller knows them."""
    names = _SPELLINGS | spellings
    return ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(refusal)))
