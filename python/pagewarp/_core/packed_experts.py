"""`pagewarp.pack_experts`: from a checkpoint's tensors to what the expert layer reads."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from pagewarp._core import ops

Format = Literal["plain", "fp8-block", "mxfp4", "int4"]
# In the order of the C++ enum.
FORMATS = ("plain", "fp8-block", "mxfp4", "int4")

_BLOCK = 128  # The side of the FP8 weights under one scale.
_GROUP = 32  # The 4-bit weights under one scale.


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """A matrix for each expert, as `pack_experts` returns it.

    It is for this process alone, since the order of 4-bit weights may change with each release.
    Keep the checkpoint's tensors, and pack them at each load.

    Attributes:
        format: As given to `pack_experts`.
        shape: [E, N, K], counted in weights.
        interleaved: As given to `pack_experts`.
        data: The weights. In a 4-bit format they are opaque, and include their scales.
        scale: The float32 scales of "fp8-block", and otherwise None.
    """

    format: Format
    shape: tuple[int, int, int]
    interleaved: bool
    data: Tensor = field(repr=False)
    scale: Tensor | None = field(repr=False)

    @property
    def mT(self) -> "TransposedExperts":
        """The same weights as [E, K, N], which is how `grouped_mm` takes a tensor."""
        return TransposedExperts(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "pagewarp's PackedExperts cannot be pickled or saved, since their order may change "
            "with each release; save the checkpoint's tensors, and call pack_experts at each load"
        )

    # Copies stay in the process, but would otherwise go through `__reduce__`.
    def __copy__(self) -> "PackedExperts":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedExperts":
        data, scale = copy.deepcopy((self.data, self.scale), memo)
        return replace(self, data=data, scale=scale)


@dataclass(frozen=True, eq=False)
class TransposedExperts:
    """`PackedExperts.mT`. `grouped_mm` multiplies by it as by the packed weights themselves."""

    mT: PackedExperts

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.mT.shape
        return experts, columns, rows


def pack_experts(
    data: Tensor, scale: Tensor | None = None, *, format: Format, interleaved: bool = False
) -> PackedExperts:
    """Prepares one of a mixture-of-experts (MoE) layer's two stacks of matrices, at load time.

    It takes a checkpoint's [N, K] matrices, stacked over the E experts, on the device of the layer:

        format       data                           scale
        "fp8-block"  float8_e4m3fn [E, N, K]        [E, ceil(N / 128), ceil(K / 128)]
        "mxfp4"      uint8 [E, N, K / 2]            uint8 [E, N, K / 32]
        "int4"       int32 [E, N, K / 8]            bfloat16 [E, N, K / 32]
        "plain"      [E, N, K], as the tokens are   none

    4-bit weights are copied into the kernels' order, so the originals can be freed. The others are
    kept without a copy if K is contiguous. `moe` takes plain weights directly, unless they are
    interleaved.

    Args:
        data: For "mxfp4" also int8 or float4_e2m1fn_x2, and gpt-oss's [E, N, K / 32, 16].
        scale: For "fp8-block", float32, a 16-bit float or float8_e8m0fnu, which multiplies the
            data. For "mxfp4" also float8_e8m0fnu.
        format: One of those above.
        interleaved: The gates are the even rows, as in gpt-oss, and not the first half. The same
            then holds for `gate_up_bias`. It is not for "fp8-block".

    Returns:
        What `moe` takes as `gate_up` or `down`, and `grouped_mm` as `b`. It cannot be saved.

    Raises:
        ValueError: The weights are refused. The message names the argument.
    """
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {FORMATS}")
    if format == "mxfp4" and data.dim() == 4 and data.shape[-1] == _GROUP // 2:
        data = data.flatten(2)
    if data.dim() != 3:
        raise ValueError(f"data has shape {[*data.shape]}; expected a matrix for each expert")
    experts, rows, columns = data.shape
    data = _with_contiguous_rows(data)

    if format == "plain":
        if scale is not None:
            raise ValueError("scale is given; expected none in the format 'plain'")
        _require_dtype("data", data, torch.bfloat16, torch.float16, torch.float32)
    elif scale is None:
        raise ValueError(f"scale is absent; expected the checkpoint's, in the format {format!r}")
    elif format == "fp8-block":
        if interleaved:
            raise ValueError("interleaved is set; expected the gates first in 'fp8-block'")
        scale = _block_scales(data, scale)
    else:
        if format == "mxfp4":
            _require_dtype("data", data, torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
            _require_dtype("scale", scale, torch.uint8, torch.float8_e8m0fnu)
            data, scale = data.view(torch.uint8), scale.view(torch.uint8)
        columns *= 2 * data.element_size()
        options = FORMATS.index(format), interleaved
        data, scale = ops.call(ops.pack_experts, (data, scale.contiguous(), *options)), None
    return PackedExperts(format, (experts, rows, columns), bool(interleaved), data, scale)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _require_dtype(name: str, tensor: Tensor, *accepted: torch.dtype) -> None:
    if tensor.dtype not in accepted:
        choices = " or ".join(map(str, accepted))
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {choices}")


def _block_scales(data: Tensor, scale: Tensor) -> Tensor:
    """In float32, which holds each of the other types exactly."""
    _require_dtype("data", data, torch.float8_e4m3fn)
    narrow = torch.bfloat16, torch.float16, torch.float8_e8m0fnu
    _require_dtype("scale", scale, torch.float32, *narrow)
    expected = [data.shape[0], *(-(-size // _BLOCK) for size in data.shape[1:])]
    if [*scale.shape] != expected:
        raise ValueError(
            f"scale has shape {[*scale.shape]}; expected {expected}: "
            "[E, ceil(N / 128), ceil(K / 128)]"
        )
    if scale.device != data.device:
        raise ValueError(f"scale is on {scale.device}; expected {data.device}, where data is")
    return _with_contiguous_rows(scale.float())
