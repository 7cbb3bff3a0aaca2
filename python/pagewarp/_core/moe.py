"""`pagewarp.moe`."""

from typing import Literal

from torch import Tensor

from pagewarp._core import ops
from pagewarp._core.packed_experts import FORMATS, PackedExperts

# In the order of the C++ enum.
ACTIVATIONS = ("swiglu", "swiglu_oai", "geglu")
MAX_EXPERTS = 1024  # On one rank.


def moe(
    x: Tensor,
    gate_up: Tensor | PackedExperts,
    down: Tensor | PackedExperts,
    ids: Tensor,
    weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Literal["swiglu", "swiglu_oai", "geglu"] = "swiglu",
    limit: float | None = None,
    expert_map: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """A whole layer of routed experts (MoE), from the router's choices to the combined output.

    Token t gets the sum over its choices j, with e = ids[t, j], of

        weights[t, j] * (down[e] @ activation(gate_up[e] @ x[t] + gate_up_bias[e]) + down_bias[e])

    A GPU call reads nothing on the host, so a CUDA graph can replay it with another routing.
    Autograd gives gradients for `x`, both matrices, both biases and `weights`, if the matrices are
    plain and not interleaved.

    Args:
        x: [tokens, H], where H is a multiple of 32. It is bfloat16, or with plain weights also
            float16, or float32 on the CPU.
        gate_up: [E, 2 I, H] with the gates' rows first, as `x` or from `pack_experts`. I is a
            multiple of 16, and of 32 in a 4-bit format.
        down: [E, H, I], in the format of `gate_up`.
        ids: [tokens, k], int32 or int64. One that names no expert here, such as -1, adds nothing.
        weights: [tokens, k], float32 or as `x`.
        gate_up_bias: [E, 2 I], float32 or as `x`, in the order of the checkpoint's rows.
        down_bias: [E, H], float32 or as `x`.
        activation: Of the gate g and the other half u. "swiglu" is silu(g) * u, "swiglu_oai" is
            gpt-oss's g * sigmoid(1.702 g) * (u + 1), and "geglu" is gelu(g) * u in the tanh form.
        limit: Clamps g from above, and u on both sides. The default is 7 for "swiglu_oai", and
            none for the others.
        expert_map: [all experts] int32, for expert parallelism: each id's index here, or -1.
        batch_invariant: Gives a token the same bits whatever else is in the batch.
        out: Where to write the result. It may be `x`.
        sm_margin: SMs that the products leave free for other kernels.

    Returns:
        `out`, or a new tensor with the shape and type of `x`.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {ACTIVATIONS}")
    first, first_scale, format, interleaved = _parts("gate_up", gate_up)
    second, second_scale, down_format, down_is_interleaved = _parts("down", down)
    if down_format != format:
        raise ValueError(f"down has format {down_format!r}; expected {format!r}, as gate_up has")
    if down_is_interleaved:
        raise ValueError("down is interleaved; expected that only of gate_up, which has the gates")
    if format != "plain":
        _require_fit(x, gate_up.shape, down.shape)

    arguments = (
        x, first, first_scale, second, second_scale, ids, weights, gate_up_bias, down_bias,
        expert_map, FORMATS.index(format), interleaved, ACTIVATIONS.index(activation), limit,
        batch_invariant, sm_margin,
    )  # fmt: skip
    if out is None:
        result: Tensor = ops.call(ops.moe, arguments)
        return result
    ops.call(ops.moe_out, (*arguments, out))
    ops.mark_written(out)
    return out


def _parts(name: str, experts: object) -> tuple[Tensor, Tensor | None, str, bool]:
    """The data, the scale, the format, and whether the rows are interleaved."""
    if isinstance(experts, PackedExperts):
        return experts.data, experts.scale, experts.format, experts.interleaved
    if isinstance(experts, Tensor):
        return experts, None, "plain", False
    raise ValueError(
        f"{name} is a {type(experts).__name__}; expected a tensor, or what pack_experts returns"
    )


def _require_fit(x: Tensor, gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
    """The operator cannot see all of this, since packing rounds K up."""
    experts, rows, hidden = gate_up
    if x.dim() == 2 and x.shape[1] != hidden:
        raise ValueError(f"x has {x.shape[1]} features (H); expected {hidden}, as gate_up has")
    if down != (experts, hidden, rows // 2):
        raise ValueError(
            f"down has shape {[*down]}; expected {[experts, hidden, rows // 2]}: [E, H, I], where "
            "gate_up is [E, 2 I, H]"
        )
