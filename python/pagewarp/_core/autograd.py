"""How an operator joins autograd.

Each has a kernel under the dispatcher's Autograd key. Only there is it known whether a call needs
gradients: `vmap` hides that from the caller, and an exported program learns it when it is run.

A call that has no backward pass still runs forward. Asking for its gradient must then fail, and not
give zeros. So must forward mode, which no operator has.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from pagewarp._core import ops


def register(operator: Any, tracked: Callable[..., Any]) -> None:
    """`tracked` takes the operator's arguments, and stands in for it if one requires a gradient."""
    name = operator._opname
    written = [n for n, argument in enumerate(operator._schema.arguments) if argument.is_write]

    def kernel(*values: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, values)
        if torch.is_grad_enabled() and _any_requires_grad(*values):
            results = tracked(*values)
        else:
            with _AutoDispatchBelowAutograd():
                results = operator._op(*values)
        if written:
            ops.mark_written(*ops.tensors_in(values[n] for n in written))
        return results

    ops.LIBRARY.impl(name, kernel, "Autograd")


def _refuse_tangents(name: str, values: Iterable[object]) -> None:
    if any(forward_ad.unpack_dual(x).tangent is not None for x in ops.tensors_in(values)):
        raise NotImplementedError(
            f"pagewarp's {name} has no forward mode (jvp, jacfwd or dual tensors); expected "
            "reverse mode, or inputs without tangents"
        )


class Node(_SingleLevelFunction):
    """An autograd function for use inside such a kernel.

    `torch.func` runs the kernel once for each of its nested transforms, and each run records on its
    own level, as PyTorch's own operators do. An ordinary function would be refused there.
    """

    @classmethod
    def record(cls, *inputs: Any) -> Any:
        function: Any = cls
        if not _are_functorch_transforms_active():
            return function.apply(*inputs)
        with enable_single_level_autograd_function():
            return function.apply(*inputs)


def run_below(operator: Any, *values: Any) -> Any:
    """Runs an operator past this level of autograd."""
    with _AutoDispatchBelowAutograd():
        if not _are_functorch_transforms_active():
            return operator._op(*values)
        # A node's `forward` turns both modes off, also for the transforms around this one.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return operator._op(*values)


class _ForwardOnly(Node):
    @staticmethod
    def forward(ctx: Any, reason: str, run: Callable[[], Sequence[Tensor]], *inputs: Tensor) -> Any:
        ctx.reason = reason
        ctx.shapes = [tensor.shape for tensor in inputs]
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        zero = torch.stack([ops.refuse_backward(x.detach(), ctx.reason) for x in grads]).sum()
        return None, None, *(zero.expand(shape) for shape in ctx.shapes)


def forward_only(
    reason: str, run: Callable[[], Sequence[Tensor]], arguments: Iterable[object]
) -> tuple[Tensor, ...]:
    """What `run` returns, made to refuse a gradient for any of `arguments`."""
    inputs = [tensor for tensor in ops.tensors_in(arguments) if tensor.requires_grad]
    results: tuple[Tensor, ...] = _ForwardOnly.record(reason, run, *inputs)
    return results


def is_wanted(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_deterministic(asked: bool) -> bool:
    """Whether a backward pass that runs now must sum in a fixed order."""
    return asked or torch.are_deterministic_algorithms_enabled()


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Autograd follows a copy into `out`, and the backward pass then does not depend on `out`."""
    if out is None:
        return result
    require_fit(result, out)
    return out.copy_(result)


def require_fit(result: Tensor, out: Tensor) -> None:
    """`copy_` would broadcast and convert, so what an operator would refuse is refused here."""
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


def _refuse_append(*_: object) -> None:
    raise NotImplementedError(
        "pagewarp.append_kv has no backward pass; detach its inputs or use torch.no_grad()"
    )


register(ops.append_kv, _refuse_append)
for _operator in (
    ops.plan,
    ops.find_prefixes,
    ops.quantise_queries,
    ops.describe_attention,
    ops.attention_backward_workspace_bytes,
    ops.flex_describe_attention,
    ops.flex_attention_backward_workspace_bytes,
):
    register(_operator, partial(run_below, _operator))  # Their results have no gradient.
