"""Under autocast, the factors of a product are brought to one 16-bit type.

It is the type that one of them has already, and otherwise autocast's. So a call that needs no cast
gets none. A cache or an `out` is never cast, and the others follow it. FP8 stays as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import ops
from pagewarp._core.options import OPTIONS

_NARROW = torch.bfloat16, torch.float16
_FLOATS = *_NARROW, torch.float32
_ATTENTION_FACTORS = "v", "k", "q", *(option.name for option in OPTIONS if option.factor)
_MEAN_CACHE = [option for option in OPTIONS if option.means_cache]


def _cast(
    given: dict[str, Any], device: str, factors: tuple[str, ...], addend: str, fixed: list[str]
) -> bool:
    """`addend` may be float32, whatever the type of the factors. Returns whether any was cast."""

    def types(names: tuple[str, ...] | list[str], allowed: tuple[torch.dtype, ...]) -> list[Any]:
        return [x.dtype for x in ops.tensors_in(map(given.get, names)) if x.dtype in allowed]

    choices = types(fixed, _FLOATS) + types(("out", *factors), _NARROW)
    dtype = choices[0] if choices else torch.get_autocast_dtype(device)
    others = tuple(other for other in _FLOATS if other != dtype)
    changed = [name for name in factors if name not in fixed and types([name], others)]
    for name in changed:
        given[name] = given[name].to(dtype)
    if changed and isinstance(given.get(addend), Tensor) and given[addend].dtype != dtype:
        given[addend] = given[addend].float()
    return bool(changed)


def _attention(given: dict[str, Any], device: str) -> None:
    is_cache = any(option.is_given(given.get(option.name)) for option in _MEAN_CACHE)
    fixed = ["k", "v", "out"] if is_cache else ["out"]
    _cast(given, device, _ATTENTION_FACTORS, "sinks", fixed)
    if given.get("alibi_slopes") is not None and given["alibi_slopes"].dtype in _NARROW:
        given["alibi_slopes"] = given["alibi_slopes"].float()


def _sparse_attention(given: dict[str, Any], device: str) -> None:
    """It has no float16, so queries over records become bfloat16 whatever autocast's type is."""
    fixed = [x.dtype for x in (given["cache"], given.get("out")) if x is not None]
    dtype = next((x for x in fixed if x in _FLOATS), torch.bfloat16)
    for name in "q", "qv":
        if given[name] is not None and given[name].dtype in _FLOATS:
            given[name] = given[name].to(dtype)
    if given["sinks"] is not None and given["sinks"].dtype in {*_NARROW} - {dtype}:
        given["sinks"] = given["sinks"].float()


def _select_keys(given: dict[str, Any], device: str) -> None:
    if given["weights"].dtype in _NARROW:  # A projection under autocast gives autocast's type.
        given["weights"] = given["weights"].float()


def _grouped_mm(given: dict[str, Any], device: str) -> None:
    # Rows that took a multiple of 16 bytes may no longer.
    given["any_layout"] |= _cast(given, device, ("b", "a"), "bias", [])


def _grouped_mm_packed(given: dict[str, Any], device: str) -> None:
    if given["a"].dtype in _FLOATS:  # Quantised weights take only bfloat16 rows.
        given["a"] = given["a"].bfloat16()
    if given["bias"] is not None and given["bias"].dtype == torch.float16:
        given["bias"] = given["bias"].float()


def _moe(given: dict[str, Any], device: str) -> None:
    if not given["format"]:
        _cast(given, device, ("gate_up", "down", "x"), "weights", ["out"])
    elif given["x"].dtype in _FLOATS:  # Quantised weights take only bfloat16 tokens.
        given["x"] = given["x"].bfloat16()
    # A router under autocast gives autocast's type, whichever the experts have.
    for name in "weights", "gate_up_bias", "down_bias":
        if given[name] is not None and given[name].dtype in {*_NARROW} - {given["x"].dtype}:
            given[name] = given[name].float()


def _kernel(
    operator: Any, rule: Callable[[dict[str, Any], str], None], device: str, *values: Any
) -> Any:
    given = ops.by_name(operator, values)
    rule(given, device)
    with torch._C._DisableAutocast():
        return operator(*given.values())


def _register(operators: tuple[Any, ...], rule: Callable[[dict[str, Any], str], None]) -> None:
    for operator in operators:
        for device, key in ("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA"):
            ops.LIBRARY.impl(operator, partial(_kernel, operator, rule, device), key)


_register(ops.ATTENTION, _attention)
_register(ops.SPARSE_ATTENTION, _sparse_attention)
_register(ops.SELECT_KEYS, _select_keys)
_register(ops.GROUPED_MM, _grouped_mm)
_register(ops.GROUPED_MM_PACKED, _grouped_mm_packed)
_register(ops.MOE, _moe)
