"""What `pagewarp.grouped_mm` does with weights from `pack_experts`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp._core.grouped_backward import ACTIVATIONS, refuse_out
from pagewarp._core.packed_experts import FORMATS, PackedExperts

_NO_GRADIENT = (
    "pagewarp.grouped_mm has no backward pass where b is in an FP8 or 4-bit format; expected no "
    "gradient to be asked of it, or plain weights"
)


def as_tensor(plain: PackedExperts, activation: str | None) -> Tensor:
    """Plain weights are still in the checkpoint's order, which the ordinary product reads."""
    if plain.interleaved and activation == "swiglu":
        raise ValueError(
            "activation is 'swiglu'; expected 'swiglu_interleaved' or None, since b was packed as "
            "interleaved"
        )
    return plain.data.mT


def require_bfloat16_store(out_dtype: torch.dtype | None, accumulate: bool) -> None:
    """The product by quantised weights only writes bfloat16."""
    if accumulate:
        raise ValueError("accumulate is set; expected False with quantised weights")
    if out_dtype not in (None, torch.bfloat16):
        raise ValueError(
            f"out_dtype is {out_dtype}; expected None or torch.bfloat16 with quantised weights"
        )


def multiply(
    a: Tensor,
    b: PackedExperts,
    offs: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
    sm_margin: int,
    validate: bool,
) -> Tensor:
    """The product by quantised weights."""
    # The operator cannot check these against `b`, whose data need not show its shape.
    groups, features, depth = b.shape
    if a.dim() != 2 or a.shape[1] != depth:
        raise ValueError(
            f"a has shape {[*a.shape]}; expected [M, {depth}], since b is packed [G, N, K] = "
            f"{[*b.shape]}"
        )
    if offs is None or offs.shape != (groups,):
        given = "is absent" if offs is None else f"has shape {[*offs.shape]}"
        raise ValueError(f"offs {given}; expected shape [{groups}], the groups of b")

    arguments = (
        a, b.data, b.scale, FORMATS.index(b.format), b.interleaved, features, offs, bias,
        ACTIVATIONS.index(activation), sm_margin, validate,
    )  # fmt: skip
    if out is not None:
        ops.call(ops.grouped_mm_packed_out, (*arguments, out))
        ops.mark_written(out)
        return out
    result: Tensor = ops.call(ops.grouped_mm_packed, arguments)
    return result


def _tracked(*values: Any) -> Tensor:
    run = partial(autograd.run_below, ops.grouped_mm_packed, *values)
    return autograd.forward_only(_NO_GRADIENT, lambda: [run()], values)[0]


autograd.register(ops.grouped_mm_packed, _tracked)
autograd.register(ops.grouped_mm_packed_out, partial(refuse_out, ops.grouped_mm_packed_out))
