"""The gradients of the expert layer."""

from functools import partial
from typing import Any

from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp._core.packed_experts import FORMATS

_SCHEMA = ops.moe._schema.arguments
_PLACE = {argument.name: place for place, argument in enumerate(_SCHEMA)}
_DIFFERENTIABLE = [_PLACE[name] for name in ops.MOE_GRADIENTS]
_TENSORS = _PLACE["format"]  # All tensors come before it, and all options from it on.
_NO_DOUBLE_BACKWARD = "pagewarp.moe has no double backward; expected no gradient of its gradients"


class Moe(autograd.Node):
    """Takes the arguments of `ops.moe`, and gives the results of `ops.moe_for_backward`."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> tuple[Tensor, Tensor]:
        out, preactivation = autograd.run_below(ops.moe_for_backward, *values)
        ctx.options = values[_TENSORS:]
        ctx.save_for_backward(*values[:_TENSORS], preactivation)
        ctx.mark_non_differentiable(preactivation)
        ctx.set_materialize_grads(False)  # Or the pre-activation would get a gradient of zeros.
        return out, preactivation

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(_SCHEMA)
        if grads[0] is not None:
            *tensors, preactivation = ctx.saved_tensors
            needs = ctx.needs_input_grad
            wanted = [needs[place] for place in _DIFFERENTIABLE]
            values = *tensors, *ctx.options, preactivation, grads[0], *wanted
            results = ops.call(ops.moe_backward, values)
            for place, result in zip(_DIFFERENTIABLE, results, strict=True):
                if needs[place]:
                    gradients[place] = result
        return (*gradients,)


def _tracked(*values: Any) -> Tensor:
    if format := values[_PLACE["format"]]:
        given = f"has format {FORMATS[format]!r}"
    elif values[_PLACE["interleaved"]]:
        given = "is interleaved"
    else:
        out: Tensor = Moe.record(*values)[0]
        return out
    reason = (
        f"gate_up {given}, for which pagewarp.moe has no backward pass; expected plain weights "
        "with the gates' rows first, or no gradient to be asked"
    )
    return autograd.forward_only(reason, lambda: [autograd.run_below(ops.moe, *values)], values)[0]


def _tracked_out(x: Tensor, *values: Any) -> None:
    *others, out = values
    # The backward pass needs the tokens that the result replaces.
    autograd.deliver(ops.moe(x.clone() if x is out else x, *others), out)


def _tracked_backward(*values: Any) -> tuple[Tensor, ...]:
    run = partial(autograd.run_below, ops.moe_backward, *values)
    return autograd.forward_only(_NO_DOUBLE_BACKWARD, run, values)


autograd.register(ops.moe, _tracked)
autograd.register(ops.moe_out, _tracked_out)
autograd.register(ops.moe_for_backward, Moe.record)
autograd.register(ops.moe_backward, _tracked_backward)
autograd.register(ops.pack_experts, partial(autograd.run_below, ops.pack_experts))  # Of integers.
