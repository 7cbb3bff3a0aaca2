"""Turns attention's options, given by name, into the tuples that `dispatch.attend` takes.

This runs at every call, and a dictionary of thirty options would cost a microsecond. So the
functions are written out from the table when pagewarp is imported, as `dataclasses` writes an
`__init__`. They are plain Python, which refuses an unknown keyword and which Dynamo can trace:

    def uncommon(sinks=None, window=(-1, -1), chunk=0, ...):
        if sinks is None and window == (-1, -1) and not chunk and ...:
            uncommon = None
        else:
            window_left, window_right = ops.window_sides(window)
            uncommon = (sinks, window_left, window_right, chunk, ...)
        return uncommon

CPython passes up to 15 keywords without a dictionary, which is why callers pack a group at a time.
"""

import functools
import linecache
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pagewarp import _library
from pagewarp._core import dispatch, ops  # noqa: F401  (The written code uses these.)
from pagewarp._core.dropout import seed_for  # noqa: F401
from pagewarp._core.mask import ARGUMENTS, as_arguments  # noqa: F401
from pagewarp._core.options import Group, Option, arguments_in, in_groups

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _is_default(option: Option) -> str:
    if option.default is None:
        return f"{option.name} is None"
    return f"{option.name} == {option.default!r}" if option.default else f"not {option.name}"


def _packing(group: Group) -> list[str]:
    """Statements that leave the group's tuple in a variable of its name.

    Only the common group is always there. Another is None if it has nothing but defaults.
    """
    options, name = in_groups(group), group.name.lower()
    values = ["q", "k", "v"] * (group == Group.COMMON) + [*arguments_in(group)]
    pairs = [option for option in options if isinstance(option.default, tuple)]
    lines = [f"{', '.join(pair.arguments())} = ops.window_sides({pair.name})" for pair in pairs]
    if group == Group.FLEX:
        lines.append(f"{', '.join(ARGUMENTS)} = as_arguments(mask)")
        lines.append("dropout_seed = seed_for(q, dropout, dropout_seed)")
    lines.append(f"{name} = ({', '.join(values)},)")
    if group == Group.COMMON:
        return lines
    is_absent = " and ".join(map(_is_default, options))
    return [f"if {is_absent}:", f"    {name} = None", "else:", *(f"    {line}" for line in lines)]


def _define(name: str, required: str, defaults: dict[str, Any], body: list[str]) -> Any:
    parameters = required + ", ".join(f"{key}={value!r}" for key, value in defaults.items())
    lines = [f"def {name}({parameters}):\n", *(f"    {line}\n" for line in body)]
    file = f"<{__name__}.{name}>"
    linecache.cache[file] = 0, None, lines, file  # For tracebacks.
    scope: dict[str, Any] = {}
    exec(compile("".join(lines), file, "exec"), globals(), scope)
    return scope[name]


def _defaults(*groups: Group) -> dict[str, Any]:
    return {option.name: option.default for option in in_groups(*groups)}


def _packer(group: Group, required: str = "") -> Any:
    name = group.name.lower()
    return _define(name, required, _defaults(group), [*_packing(group), f"return {name}"])


common: Callable[..., dispatch.Packed] = _packer(Group.COMMON, "q, k, v, ")
uncommon: Callable[..., dispatch.Packed | None] = _packer(Group.UNCOMMON)
new_tokens: Callable[..., dispatch.Packed | None] = _packer(Group.NEW_TOKENS)
flex: Callable[..., dispatch.Packed | None] = _packer(Group.FLEX, "q, ")

# `pagewarp.attention` with the options of new tokens too. Without any, it is that function.
append_and_attend: Callable[..., Any] = _define(
    "append_and_attend",
    "q, k, v, *, ",
    _defaults(*Group) | {"out": None},
    [
        *(line for group in Group for line in _packing(group)),
        "return dispatch.attend(common, uncommon, new_tokens, out, flex)",
    ],
)


def attending(documented: _Function) -> _Function:
    """Gives the signature of `pagewarp.attention` its body, which packs the options and attends."""
    signature = documented.__kwdefaults__ or {}
    groups = Group.COMMON, Group.UNCOMMON, Group.FLEX
    table = _defaults(*groups) | {"out": None}
    if differing := {name for name, _ in signature.items() ^ table.items()}:
        raise _library.OutOfDate(
            f"differs from pagewarp.attention in {', '.join(sorted(differing))}"
        )
    body = [line for group in groups for line in _packing(group)]
    body.append("return dispatch.attend(common, uncommon, None, out, flex)")
    function = _define(documented.__name__, "q, k, v, *, ", signature, body)
    return cast(_Function, functools.update_wrapper(function, documented))
