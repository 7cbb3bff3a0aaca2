"""The gradients of the expert layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp._core.moe import ACTIVATIONS
from pagewarp._core.moe_composed import composed_layer
from pagewarp._core.packed_experts import FORMATS

_SCHEMA = ops.moe._schema.arguments
_PLACE = {argument.name: place for place, argument in enumerate(_SCHEMA)}
_DIFFERENTIABLE = [_PLACE[name] for name in ops.MOE_GRADIENTS]
_TENSORS = _PLACE["format"]  # All tensors come before it, and all options from it on.
_GRAD_OUT = len(_SCHEMA) + 1  # In `ops.moe_backward`, after the pre-activation.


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


class MoeGradients(autograd.Node):
    """`ops.moe_backward`. No kernel gives a second derivative, so a composed layer does."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> tuple[Tensor, ...]:
        ctx.options = [values[_PLACE[name]] for name in ("activation", "limit", "sm_margin")]
        ctx.wanted = values[_GRAD_OUT + 1 :]
        ctx.save_for_backward(*values[:_TENSORS], values[_GRAD_OUT])
        return (*autograd.run_below(ops.moe_backward, *values),)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, grad_out = ctx.saved_tensors
        activation, limit, sm_margin = ctx.options
        given = {name: x for name, x in zip(_PLACE, tensors, strict=False) if x is not None}
        leaves = {name: given[name] for name in ops.MOE_GRADIENTS if name in given}
        results = zip(ops.MOE_GRADIENTS, grads, ctx.wanted, strict=True)
        incoming = {name: grad for name, grad, wanted in results if wanted and name in given}

        def layer(changed: dict[str, Tensor]) -> Tensor:
            return composed_layer(given | changed, ACTIVATIONS[activation], limit, sm_margin)

        def first(changed: dict[str, Tensor], grad: Tensor) -> dict[str, Tensor]:
            (every,) = torch.func.vjp(layer, changed)[1](grad)
            return {name: every[name] for name in incoming}

        by_name, by_grad_out = torch.func.vjp(first, leaves, grad_out)[1](incoming)
        return *map(by_name.get, _PLACE), None, by_grad_out, *[None] * len(ctx.wanted)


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


autograd.register(ops.moe, _tracked)
autograd.register(ops.moe_out, _tracked_out)
autograd.register(ops.moe_for_backward, Moe.record)
autograd.register(ops.moe_backward, MoeGradients.record)
autograd.register(ops.pack_experts, partial(autograd.run_below, ops.pack_experts))  # Of integers.
