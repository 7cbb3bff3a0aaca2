"""Loads the C++ operators, and tells PyTorch's tracers the shapes of their results."""

from pathlib import Path

import torch
from torch import Tensor

torch.ops.load_library(Path(__file__).with_name("libpagewarp_torch.so"))

# Naming the overload here saves resolving it at every call.
attention = torch.ops.pagewarp.attention.default
attention_out = torch.ops.pagewarp.attention_out.default
describe_attention = torch.ops.pagewarp.describe_attention.default

VERSION: str = torch.ops.pagewarp.version()


def why_no_gpu() -> str | None:
    """Why the kernels cannot run on the current GPU, or None if they can."""
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"{torch.cuda.get_device_name()} is not a Hopper GPU"
    return None if torch.ops.pagewarp.built_with_cuda() else "pagewarp was built without CUDA"


def arguments(window: tuple[int, int] = (-1, -1), **given: object) -> tuple[object, ...]:
    """Keywords of `pagewarp.attention` in the operators' order. Too slow for the hot path."""
    given["window_left"], given["window_right"] = window
    flags = dict.fromkeys(("causal", "validate", "return_lse"), False)
    given = flags | {"chunk": 0, "softcap": 0.0, "sm_margin": 0} | given
    return tuple(given.get(argument.name) for argument in attention._schema.arguments)


def _check_devices(q: Tensor, *others: object) -> None:
    """One meta tensor sends a real call to the fake kernel, which would leave garbage in `out`."""
    for argument, value in zip(attention_out._schema.arguments[1:], others, strict=False):
        if isinstance(value, Tensor) and value.device != q.device:
            raise ValueError(f"{argument.name} is on {value.device}; expected {q.device}, as q")


def _fake_lse(q: Tensor, return_lse: object) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if return_lse else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    _check_devices(q, k, v, *options)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), _fake_lse(q, return_lse=options[-1])


def _fake_attention_out(q: Tensor, *others: object) -> Tensor:
    _check_devices(q, *others)
    return _fake_lse(q, return_lse=others[-2])


torch.library.register_fake(attention, _fake_attention)
torch.library.register_fake(attention_out, _fake_attention_out)
