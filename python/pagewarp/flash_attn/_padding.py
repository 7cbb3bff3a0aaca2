"""Head dimensions that the kernels do not take, by way of copies padded with zeros.

A paged cache is read where it lies, so only what goes with it is padded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp._core.dispatch import Packed, attend, attend_unpacked, unpacked
from pagewarp.flash_attn._arguments import unit_stride


def attend_for(k: Tensor, v: Tensor) -> Callable[..., Any]:
    """`attend` for these keys and values, or its twin that pads them."""
    step = _step(k)
    try:
        return _attend_padded if k.shape[-1] % step or v.shape[-1] % step else attend
    except IndexError:  # `attend` refuses the rank by name.
        return attend


def _step(k: Tensor) -> int:
    return 16 if k.dtype == torch.float8_e4m3fn else 8


def _attend_padded(
    common: Packed,
    uncommon: Packed | None,
    new_tokens: Packed | None,
    out: Tensor | None,
    flex: Packed | None = None,
) -> Any:
    given = unpacked(common, uncommon, new_tokens)
    k, v, cos = given["k"], given["v"], given.get("rotary_cos")
    width, value_width = k.shape[-1], v.shape[-1]
    if cos is not None and cos.dim() == 2 and 2 * cos.shape[1] > width:
        raise ValueError(f"rotary_cos has {cos.shape[1]} pairs; expected at most {width // 2}")
    if given["scale"] is None:
        given["scale"] = max(width + (0 if given["qv"] is None else value_width), 1) ** -0.5
    in_place = () if given["page_table"] is None else ("k", "v")
    for names, columns in (("q", "k", "new_k"), width), (("qv", "v", "new_v"), value_width):
        for name in names:
            if given.get(name) is not None and name not in in_place:
                given[name] = _padded(name, given[name], columns, _step(k))
    if in_place and (_step(k) != 8 or given["qv"] is not None or given["tree_mask"] is not None):
        raise ValueError(
            f"k has head dimension {width}, and v has {value_width}; expected multiples of "
            f"{_step(k)} in a paged cache with FP8, qv or a tree_mask"
        )
    if out is not None and in_place:  # Before the cache is written.
        autograd.require_fit(ops.empty_out(given["q"], v), out)

    results = attend_unpacked(given, flex)
    result = (results[0] if given["return_lse"] else results)[..., :value_width]
    result = result.contiguous() if out is None else autograd.deliver(result, out)
    if new_tokens is not None and not in_place:  # Last, so that a refusal leaves the cache alone.
        with torch.no_grad():
            k.copy_(given["k"][..., :width])
            v.copy_(given["v"][..., :value_width])
    return (result, results[1]) if given["return_lse"] else result


def _padded(name: str, tensor: Tensor, columns: int, step: int) -> Tensor:
    if tensor.shape[-1:] != (columns,):  # Padding could hide the difference.
        raise ValueError(
            f"{name} has shape {[*tensor.shape]}; expected a head dimension of {columns}"
        )
    return unit_stride(torch.nn.functional.pad(tensor, (0, -columns % step)))
