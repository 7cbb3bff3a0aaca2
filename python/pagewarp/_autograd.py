"""There is no backward pass yet, and asking for one must fail and not give zeros.

An autograd kernel written in Python would run on every call. So the operators have none, and
`pagewarp.attention` comes here only when an input requires a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from pagewarp import _ops


# An operator, so that `torch.compile` can trace the backward pass and fail only if it is run.
@torch.library.custom_op("pagewarp::refuse_backward", mutates_args=())
def _refuse_backward(grad: Tensor) -> Tensor:
    raise NotImplementedError(
        "pagewarp.attention has no backward pass yet; detach its inputs or use torch.no_grad()"
    )


@_refuse_backward.register_fake
def _fake_refuse_backward(grad: Tensor) -> Tensor:
    return grad.new_empty(())


class _DependsOn(torch.autograd.Function):
    """Gives a result the edges to its inputs that a backward pass would follow."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse_backward(grad)
        return None, *(never.expand(shape) for shape in ctx.shapes)


def forward_only(arguments: tuple[Any, ...], out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs the operator on `arguments`, and returns results that refuse to be differentiated."""
    with torch.no_grad():
        if out is None:
            result, lse = _ops.attention(*arguments)
        else:
            result, lse = out.detach(), _ops.attention_out(*arguments, out)
    inputs = [tensor for tensor in arguments[:4] if tensor is not None]  # q, k, v and the sinks
    result, lse = (_DependsOn.apply(x, *inputs) for x in (result, lse))
    return (result if out is None else out.copy_(result)), lse
