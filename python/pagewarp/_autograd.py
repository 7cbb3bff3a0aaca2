"""What the public functions do alike when an input requires a gradient.

A call that has no backward pass still runs forward. Asking for its gradient must then fail, and not
give zeros.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


# An operator, so that `torch.compile` can trace the backward pass and fail only if it is run. A
# compiled one is run with zeros for each result that the loss does not use, and those pass.
@torch.library.custom_op(
    "pagewarp::refuse_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _refuse_backward(grad: Tensor, reason: str) -> Tensor:
    if grad.any():
        raise NotImplementedError(reason)
    return grad.new_zeros(())


@_refuse_backward.register_fake
def _fake_refuse_backward(grad: Tensor, reason: str) -> Tensor:
    return grad.new_empty(())


class _DependsOn(torch.autograd.Function):
    """Gives a result the edges to its inputs that a backward pass would follow."""

    @staticmethod
    def forward(ctx: Any, reason: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reason = reason
        ctx.shapes = [tensor.shape for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zero = _refuse_backward(grad, ctx.reason)
        return None, None, *(zero.expand(shape) for shape in ctx.shapes)


def is_wanted(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # `any` over a generator would cost a microsecond more.
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_deterministic(asked: bool) -> bool:
    """Whether a backward pass that runs now must sum in a fixed order."""
    return asked or torch.are_deterministic_algorithms_enabled()


def forward_only(
    reason: str, run: Callable[[], tuple[Tensor, ...]], arguments: Iterable[object]
) -> tuple[Tensor, ...]:
    """What `run` returns, made to refuse a gradient for any of `arguments`."""
    with torch.no_grad():
        results = run()
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    return tuple(_DependsOn.apply(reason, x.detach(), *inputs) for x in results)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Autograd follows a copy into `out`, and the backward pass then does not depend on `out`.

    `copy_` would broadcast and convert, so what an operator would refuse is refused here.
    """
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out has shape {[*out.shape]}; expected {[*result.shape]}")
    if out.dtype != result.dtype:
        raise ValueError(f"out has dtype {out.dtype}; expected {result.dtype}")
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}; expected {result.device}")
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if size > 1 and stride == 0 and out.numel() > 0:
            raise ValueError(
                f"out has strides {[*out.stride()]}; expected axes that do not overlap"
            )
    return out.copy_(result)
