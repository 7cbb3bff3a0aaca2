"""`pagewarp.grouped_mm`."""

from typing import Literal

import torch
from torch import Tensor

from pagewarp._core import grouped_packed, ops
from pagewarp._core.grouped_backward import ACTIVATIONS
from pagewarp._core.packed_experts import PackedExperts, TransposedExperts


def grouped_mm(
    a: Tensor,
    b: Tensor | PackedExperts | TransposedExperts,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Literal["swiglu", "swiglu_interleaved"] | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    sm_margin: int = 0,
    validate: bool = False,
) -> Tensor:
    """Computes activation(a @ b + bias) for each group, summed in float32 and rounded once.

    This is the grouped GEMM of a mixture-of-experts (MoE) layer, with a group for each expert. The
    ranks of `a` and `b` choose the form, as in `torch._grouped_mm`:

        form       a          b          result     `offs` cuts
        ragged M   [M, K]     [G, K, N]  [M, N]     the rows of `a` and of the result
        ragged K   [M, K]     [K, N]     [G, M, N]  the columns of `a` and the rows of `b`
        ragged N   [G, M, K]  [K, N]     [M, N]     the columns of `b` and of the result
        batched    [G, M, K]  [G, K, N]  [G, M, N]  nothing, and is absent

    Each matrix is row- or column-major, and its address and other strides are multiples of 16
    bytes. Gradients flow to `a`, `b` and `bias`.

    For ragged M, `b` may be what `pack_experts` made of weights w, [G, N, K], or its `mT`. Both
    stand for `w.mT`. With FP8 or 4-bit weights, `a` and the result are row-major bfloat16, and
    there is no `accumulate` and no gradient. If those were packed as interleaved, the activation
    must be "swiglu_interleaved", and otherwise it must not.

    Args:
        a: bfloat16 or float16, or float32 on the CPU.
        b: As `a`, or from `pack_experts`.
        offs: [G] int32, where each group ends. Groups may have any size, 0 included. A GPU call
            does not read them on the host, so a CUDA graph can replay it with other contents.
        bias: [G, N], float32 or as `a`. For ragged N it is [G, M].
        activation: silu(gate) * up, which halves N (for ragged N, M). The gates are the first half
            with "swiglu", and the even ones with "swiglu_interleaved".
        out_dtype: That of `a`, which is the default, or float32.
        out: Where to write the result, in either of those types. It rules out gradients.
        accumulate: Adds the result to what `out` holds.
        sm_margin: SMs to leave free for other kernels.
        validate: Synchronises, and refuses a bad offset. The CPU always does.

    Returns:
        `out`, or a new tensor whose rows are padded to 16 bytes. What lies past the last offset
        is 0.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {ACTIVATIONS}")
    if not isinstance(b, Tensor) and isinstance(b, (PackedExperts, TransposedExperts)):
        packed = b if isinstance(b, PackedExperts) else b.mT
        if packed.format != "plain":
            grouped_packed.require_bfloat16_store(out_dtype, accumulate)
            return grouped_packed.multiply(
                a, packed, offs, bias, activation, out, sm_margin, validate
            )
        b = grouped_packed.as_tensor(packed, activation)

    any_layout = False
    number = ACTIVATIONS.index(activation) if activation else 0
    arguments = (a, b, offs, bias, number, sm_margin, validate, any_layout)
    if out is not None:
        if out_dtype is not None and out_dtype != out.dtype:
            raise ValueError(f"out_dtype is {out_dtype}; expected None or {out.dtype}, as out has")
        ops.call(ops.grouped_mm_out, (*arguments, out, accumulate))
        ops.mark_written(out)
        return out

    if accumulate:
        raise ValueError("accumulate is set without out; expected a tensor to add to")
    float32_out = out_dtype == torch.float32
    if not (out_dtype is None or float32_out or out_dtype == a.dtype):
        raise ValueError(f"out_dtype is {out_dtype}; expected torch.float32 or {a.dtype}, as a has")
    result: Tensor = ops.call(ops.grouped_mm, (*arguments, float32_out))
    return result
