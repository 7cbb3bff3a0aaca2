"""Attention has no backward pass yet, and asking for one must fail and not give zeros.

An autograd kernel written in Python would run on every call. So the operators have none, and
a function comes here only when an input requires a gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


# An operator, so that `torch.compile` can trace the backward pass and fail only if it is run.
@torch.library.custom_op("pagewarp::refuse_backward", mutates_args=())
def _refuse_backward(grad: Tensor, function: str) -> Tensor:
    raise NotImplementedError(
        f"{function} has no backward pass yet; detach its inputs or use torch.no_grad()"
    )


@_refuse_backward.register_fake
def _fake_refuse_backward(grad: Tensor, function: str) -> Tensor:
    return grad.new_empty(())


class _DependsOn(torch.autograd.Function):
    """Gives a result the edges to its inputs that a backward pass would follow."""

    @staticmethod
    def forward(ctx: Any, function: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.shapes = [tensor.shape for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse_backward(grad, ctx.function)
        return None, None, *(never.expand(shape) for shape in ctx.shapes)


def is_wanted(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # `any` over a generator would cost a microsecond more.
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def forward_only(
    function: str,
    run: Callable[[], tuple[Tensor, Tensor]],
    arguments: Iterable[object],
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE that `run` returns, made to refuse a gradient for any of `arguments`."""
    with torch.no_grad():
        results = run()
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    result, lse = (_DependsOn.apply(function, x.detach(), *inputs) for x in results)
    return (result if out is None else out.copy_(result)), lse
