"""`pagewarp.merge_states`."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from pagewarp import _autograd, _merge_backward, _ops


def merge_states(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merges results of attention over disjoint sets of keys into the result over all of them.

    The sum is in float32 and in the order of the parts. Where a part's LSE is -inf its output is
    not read, and a row that is empty in every part gives 0 and -inf. Gradients flow to every
    part's output and LSE, and are 0 where that LSE is -inf.

    Args:
        outs: Up to 256 outputs of one shape and type, or a tensor that stacks them on a first axis.
            Each is [batch, tokens, heads, dim] or [tokens, heads, dim], in float32, bfloat16 or
            float16, and has strides of its own.
        lses: Their LSE, in float32: each [batch, heads, tokens] or [heads, tokens].
        out: Where to write the result, in any of those types. It may be one of `outs`.

    Returns:
        `(out, lse)`, shaped as a part is.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    return merge(outs, lses, out, None)


def merge(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    out: Tensor | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """`merge_states`, with the type of the output that it allocates."""
    if isinstance(outs, Tensor) and isinstance(lses, Tensor):
        outs, lses, stacked = [outs], [lses], True
    else:
        outs, lses, stacked = list(outs), list(lses), False
    if not outs or not lses:
        raise ValueError(f"{'lses' if outs else 'outs'} has 0 entries; expected at least 1")

    if not _autograd.is_wanted(*outs, *lses, out):
        result, lse = _run(outs, lses, stacked, dtype, out)
        _ops.mark_written(result)
        return result, lse
    if out is not None:  # It may be one of the parts, which the backward pass reads.
        outs, dtype = [part.clone() for part in outs], out.dtype
    result, lse = _tracked_merge(outs, lses, stacked, dtype)
    return _autograd.deliver(result, out), lse


def _run(
    outs: list[Tensor],
    lses: list[Tensor],
    stacked: bool,
    dtype: torch.dtype | None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    first_axis = 1 if stacked else 0
    result = outs[0].new_empty(outs[0].shape[first_axis:], dtype=dtype) if out is None else out
    lse = lses[0].new_empty(lses[0].shape[first_axis:])
    try:
        _ops.call(_ops.merge_states, outs, lses, stacked, result, lse)
    except ValueError as refusal:
        raise ValueError(_respelled(str(refusal))) from None
    return result, lse


# Autograd takes no formula for an operator that writes to its arguments, as the C++ one does.
_tracked_merge = torch.library.custom_op(
    "pagewarp::tracked_merge_states",
    _run,
    mutates_args=(),
    schema="(Tensor[] outs, Tensor[] lses, bool stacked, ScalarType? dtype) -> (Tensor, Tensor)",
)
_tracked_merge.register_fake(_run)
_tracked_merge.register_autograd(_merge_backward.backward, setup_context=_merge_backward.save)


def _respelled(refusal: str) -> str:
    """C++ takes one list of pairs where Python takes two lists."""
    return re.sub(r"^parts\b", "outs", re.sub(r"parts(\[\d+\])\.(out|lse)", r"\2s\1", refusal))
