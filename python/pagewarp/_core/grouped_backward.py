"""The gradients of the grouped product, each of which is another grouped product."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops

# In the order of the C++ enum.
ACTIVATIONS = (None, "swiglu", "swiglu_interleaved")


@dataclass(frozen=True)
class _Products:
    """Products over the groups of one forward call."""

    offs: Tensor | None
    sm_margin: int

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, float32_out: bool = False
    ) -> Tensor:
        offs = None if a.dim() == b.dim() == 3 else self.offs
        no_activation, validate, any_layout = 0, False, True
        options = no_activation, self.sm_margin, validate, any_layout, float32_out
        product: Tensor = ops.call(ops.grouped_mm, (a, b, offs, bias, *options))
        return product

    def in_order_of(self, model: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Autograd would copy a gradient whose major order is not that of its parameter."""
        return self(a, b) if model.stride(-1) == 1 else self(b.mT, a.mT).mT

    def row_sums(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """[G, N]: the sum of each group's rows, as a product with a row of ones."""
        ones = grad.new_ones(grad.shape[-2]).expand(*grad.shape[:-2], 1, -1)
        return self(ones, grad, float32_out=dtype == torch.float32).squeeze(1)


def _swiglu_backward(grad: Tensor, sums: Tensor, activation: int, axis: int) -> Tensor:
    """The gradient of `sums`, whose gates and ups lie along `axis`, which is negative."""
    interleaved = ACTIVATIONS[activation] == "swiglu_interleaved"
    half = grad.shape[axis]
    pair_axis = axis if interleaved else axis - 1
    gate, up = sums.unflatten(axis, (half, 2) if interleaved else (2, half)).unbind(pair_axis)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    parts = grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu
    return torch.stack(parts, pair_axis).flatten(axis - 1, axis)


class GroupedMm(autograd.Node):
    """Takes the arguments of `ops.grouped_mm`."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        a, b, offs, bias, ctx.activation, ctx.sm_margin, *_ = values
        ctx.save_for_backward(a, b, offs, bias)
        return autograd.run_below(ops.grouped_mm, *values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        a, b, offs, bias = ctx.saved_tensors
        needs_a, needs_b, _, needs_bias, *options = ctx.needs_input_grad
        products = _Products(offs, ctx.sm_margin)
        ragged_n = a.dim() > b.dim()
        if ctx.activation:
            # Saving these would take four times the memory of the result.
            sums = products(a, b, bias, float32_out=True)
            grad = _swiglu_backward(grad, sums, ctx.activation, -2 if ragged_n else -1)
        grad = grad.to(a.dtype)
        return (
            products.in_order_of(a, grad, b.mT) if needs_a else None,
            products.in_order_of(b, a.mT, grad) if needs_b else None,
            None,
            products.row_sums(grad.mT if ragged_n else grad, bias.dtype) if needs_bias else None,
            *(None for _ in options),
        )


def refuse_out(operator: Any, *values: Any) -> None:
    """Stands in for a product into `out` while gradients are recorded."""
    given = ops.by_name(operator, values)
    name = next(name for name, x in given.items() if isinstance(x, Tensor) and x.requires_grad)
    raise ValueError(
        f"out is given while {name} requires a gradient; expected a call without out, or one "
        "under torch.no_grad()"
    )


autograd.register(ops.grouped_mm, GroupedMm.record)
autograd.register(ops.grouped_mm_out, partial(refuse_out, ops.grouped_mm_out))
