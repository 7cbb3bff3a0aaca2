"""Picks the operator for an attention call. This runs at every call, so it is written for speed.

The checks and the work are left to C++. The arguments come as a tuple for each group of options,
from the functions in `packing`.
"""

from typing import Any

from torch import Tensor

from pagewarp._core import ops
from pagewarp._core.options import Group, arguments_in

Packed = tuple[Any, ...]

_NAMES = "q", "k", "v", *arguments_in(Group.COMMON, Group.UNCOMMON, Group.NEW_TOKENS)
_NOTHING_UNCOMMON = (*arguments_in(Group.UNCOMMON).values(),)
_COMMON, _ALL = (len(x._schema.arguments) for x in (ops.common_attention, ops.attention))
_RETURN_LSE = _NAMES.index("return_lse")
# For a call that allocates its result, and for one that is given `out`.
_READING = ops.attention, ops.attention_out
_APPENDING = ops.append_and_attend, ops.append_and_attend_out
_FLEX_READING = ops.flex_attention, ops.flex_attention_out
_FLEX_APPENDING = ops.flex_append_and_attend, ops.flex_append_and_attend_out


def attend(
    common: Packed,
    uncommon: Packed | None,
    new_tokens: Packed | None,
    out: Tensor | None,
    flex: Packed | None = None,
) -> Any:
    """Runs the shortest operator that takes these groups. Returns as `pagewarp.attention` does."""
    if uncommon is None and new_tokens is None and flex is None:
        if out is None:
            return ops.call(ops.common_attention, common)
        ops.call(ops.common_attention_out, (*common, out))
        ops.mark_written(out)
        return out

    arguments = common + (uncommon or _NOTHING_UNCOMMON)
    if new_tokens is None:
        operators, written = _READING, arguments[:0]
    else:
        operators = _APPENDING
        arguments, written = arguments + new_tokens, arguments[1:3]  # k and v
    if flex is not None:
        operators = _FLEX_READING if new_tokens is None else _FLEX_APPENDING
        arguments += flex

    if out is None:
        out, lse = ops.call(operators[0], arguments)
    else:
        lse, written = ops.call(operators[1], (*arguments, out)), (*written, out)
    if written:
        ops.mark_written(*written)
    return (out, lse) if arguments[_RETURN_LSE] else out


def unpacked(common: Packed, uncommon: Packed | None, new_tokens: Packed | None) -> dict[str, Any]:
    """The arguments by name, for a caller that changes some."""
    values = common + (uncommon or _NOTHING_UNCOMMON) + (new_tokens or ())
    return dict(zip(_NAMES[: len(values)], values, strict=True))


def attend_unpacked(given: dict[str, Any], flex: Packed | None) -> Any:
    """`attend` without `out`, for what `unpacked` returned."""
    values = (*given.values(),)
    return attend(values[:_COMMON], values[_COMMON:_ALL], values[_ALL:] or None, None, flex)
