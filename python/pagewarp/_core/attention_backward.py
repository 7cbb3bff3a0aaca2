"""The gradients of attention's operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp._core.options import OPTIONS

_SCHEMA = ops.flex_attention._schema.arguments  # That of `ops.attention` is its beginning.
_PLACE = {argument.name: place for place, argument in enumerate(_SCHEMA)}
_DIFFERENTIABLE = [_PLACE[name] for name in ("q", "k", "v", "sinks")]
# The backward pass has no use for these, and a plan may have been overwritten by then.
_HINTS = {_PLACE[option.name]: option.default for option in OPTIONS if option.hint}
_NO_BACKWARD = [(_PLACE[option.name], option) for option in OPTIONS if option.no_backward]
# What `common_attention` leaves out.
_UNCOMMON = ops.arguments()[len(ops.common_attention._schema.arguments) :]
_NO_DOUBLE_BACKWARD = "attention has no double backward; expected no gradient of its gradients"


def why_none(arguments: tuple[Any, ...], appends: bool = False) -> str | None:
    """Why the call with these arguments of `ops.attention` has no gradients, or None if it has."""
    k, v = arguments[_PLACE["k"]], arguments[_PLACE["v"]]
    barring = [option.name for place, option in _NO_BACKWARD if option.is_given(arguments[place])]
    if appends:
        call, expected = "that appends k and v to a cache", "a call that only reads its keys"
    elif barring:
        also = " (or block_table)" if barring[0] == "page_table" else ""  # FlashAttention's name
        call, expected = f"with a {barring[0]}{also}", f"no {barring[0]}"
    elif k.dtype == torch.float8_e4m3fn:
        call, expected = "with k and v in float8_e4m3fn", "bfloat16 or float16"
    elif k.dim() and v.dim() and (k.shape[-1] > ops.MAX_WIDTH or v.shape[-1] > ops.MAX_WIDTH):
        call, expected = f"with a head dimension over {ops.MAX_WIDTH}", "narrower k and v"
    else:
        return None
    return f"attention {call} has no backward pass; expected {expected}, or detached inputs"


def _is_flex(values: Sequence[Any]) -> bool:
    return len(values) == len(_SCHEMA)


def _forward_for(values: Sequence[Any]) -> Any:
    return ops.flex_attention if _is_flex(values) else ops.attention


class Attention(autograd.Node):
    """Takes the arguments of `ops.attention` or its twin, and again q, k, v and the sinks."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, Tensor]:
        values = [*arguments]
        values[_PLACE["return_lse"]] = True
        out, lse = autograd.run_below(_forward_for(values), *values)

        for place, value in _HINTS.items():
            values[place] = value
        ctx.places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        ctx.options = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*(values[place] for place in ctx.places), out, lse)
        ctx.set_materialize_grads(False)  # Zeros for an unused LSE would cost a launch.
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, out, lse = ctx.saved_tensors
        values = [*ctx.options]
        for place, tensor in zip(ctx.places, tensors, strict=True):
            values[place] = tensor
        order = _PLACE["deterministic"]
        values[order] = autograd.is_deterministic(values[order])
        wants_sinks = ctx.needs_input_grad[-1]
        operator = ops.flex_attention_backward if _is_flex(values) else ops.attention_backward
        *of_rows, of_sinks = ops.call(operator, (*values, out, lse, *grads, wants_sinks))
        return None, *of_rows, of_sinks if wants_sinks else None


def _forward_only(reason: str, operator: Any, *values: Any) -> tuple[Tensor, ...]:
    return autograd.forward_only(reason, partial(autograd.run_below, operator, *values), values)


def _with_lse(*values: Any) -> tuple[Tensor, ...]:
    slopes = values[_PLACE["alibi_slopes"]] if _is_flex(values) else None
    if slopes is not None and slopes.requires_grad:
        raise ValueError("alibi_slopes requires a gradient, and gets none; expected it detached")
    if reason := why_none(values):
        return _forward_only(reason, _forward_for(values), *values)
    results: tuple[Tensor, ...] = Attention.record(values, *(values[n] for n in _DIFFERENTIABLE))
    return results


def _common(*values: Any) -> Tensor:
    return _with_lse(*values, *_UNCOMMON)[0]


def _common_out(*values: Any) -> None:
    autograd.deliver(_common(*values[:-1]), values[-1])


def _attention(*values: Any) -> tuple[Tensor, Tensor]:
    out, lse = _with_lse(*values)
    return out, lse if values[_PLACE["return_lse"]] else lse.new_empty(0)


def _attention_out(*values: Any) -> Tensor:
    result, lse = _attention(*values[:-1])
    autograd.deliver(result, values[-1])
    return lse


def _appending(operator: Any, *values: Any) -> tuple[Tensor, ...]:
    return _forward_only(str(why_none(values, appends=True)), operator, *values)


def _appending_out(operator: Any, *values: Any) -> Tensor:
    *arguments, out = values
    # First, so that a refused call leaves the cache alone.
    autograd.require_fit(ops.empty_out(*(values[_PLACE[x]] for x in ("q", "v", "page_table"))), out)
    result, lse = _appending(operator, *arguments)
    out.copy_(result)
    return lse


def _refuse_double_backward(*_: object) -> None:
    raise NotImplementedError(_NO_DOUBLE_BACKWARD)


autograd.register(ops.common_attention, _common)
autograd.register(ops.common_attention_out, _common_out)
for _returning, _writing in (
    (ops.attention, ops.attention_out),
    (ops.flex_attention, ops.flex_attention_out),
):
    autograd.register(_returning, _attention)
    autograd.register(_writing, _attention_out)
for _returning, _writing in (
    (ops.append_and_attend, ops.append_and_attend_out),
    (ops.flex_append_and_attend, ops.flex_append_and_attend_out),
):
    autograd.register(_returning, partial(_appending, _returning))
    autograd.register(_writing, partial(_appending_out, _returning))
for _returning, _writing in (
    (ops.attention_backward, ops.attention_backward_out),
    (ops.flex_attention_backward, ops.flex_attention_backward_out),
):
    autograd.register(_returning, partial(_forward_only, _NO_DOUBLE_BACKWARD, _returning))
    autograd.register(_writing, _refuse_double_backward)
