"""`pagewarp.merge_states`."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from pagewarp._core import ops


def merge_states(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merges results of attention over disjoint sets of keys into the result over all of them.

    This is the second half of split-KV, ring or cascade attention. The sum is in float32 and in a
    fixed order. Where a part's LSE is -inf its output is not read, and a row that is empty
    in every part gives 0 and -inf. Gradients flow to every part's output and LSE, and are 0 where
    that LSE is -inf.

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

    try:
        if out is None:
            out, lse = ops.call(ops.merge_states, (outs, lses, stacked, dtype))
        else:
            lse = ops.call(ops.merge_states_out, (outs, lses, stacked, out))
            ops.mark_written(out)
    except ValueError as refusal:
        raise ValueError(_respelled(str(refusal))) from None
    return out, lse


def _respelled(refusal: str) -> str:
    """C++ takes one list of pairs where Python takes two lists."""
    return re.sub(r"^parts\b", "outs", re.sub(r"parts(\[\d+\])\.(out|lse)", r"\2s\1", refusal))
