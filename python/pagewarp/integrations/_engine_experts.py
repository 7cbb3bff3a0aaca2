"""What vLLM and SGLang have in common when their routed experts (MoE) run on `pagewarp.moe`.

Both give each layer a *method*, which makes its parameters, prepares them and computes. Their
loaders and models go by that method's class and attributes, so the method stays, and a class of
pagewarp's is mixed in to prepare and compute.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagewarp._core.moe import MAX_EXPERTS
from pagewarp._core.packed_experts import Format
from pagewarp.integrations._engine_parts import Part, Roster

# How the names of the parameters start, for `gate_up` and for `down`.
MATRICES = "w13", "w2"


class Storage(NamedTuple):
    """A format, and the ends of the names of its parameters."""

    format: Format
    data: str = "weight"
    scale: str = "weight_scale"

    def parameters(self, layer: Any, matrix: str) -> tuple[Any, Any]:
        """The data, and the scale or None."""
        data = getattr(layer, f"{matrix}_{self.data}")
        return data, getattr(layer, f"{matrix}_{self.scale}", None)


PLAIN = Storage("plain")
FP8_BLOCK = Storage("fp8-block", scale="weight_scale_inv")
MXFP4 = Storage("mxfp4")
INT4 = Storage("int4", data="weight_packed")


def mix_in(
    roster: Roster, mixin: type, method: Any, storage: Storage | None, obstacles: Iterable[str]
) -> bool:
    """Mixes into `method` if nothing is in the way, and notes who runs the experts.

    `storage` is None for a method that pagewarp does not know. `obstacles` is then not read.
    """
    if storage is None:
        return roster.takes(Part.EXPERTS, [type(method).__name__])
    if not roster.takes(Part.EXPERTS, obstacles, kind=storage.format):
        return False
    method.__class__ = _mixed(mixin, method.__class__, storage)
    return True


@cache
def _mixed(mixin: type, method: type, storage: Storage) -> type:
    return type(method.__name__, (mixin, method), {"storage": storage})


def shard_width(format: Format, inner: int) -> int:
    """A rank's inner size, once it is padded to whole blocks or groups of scales."""
    return inner + -inner % {"fp8-block": 128, "mxfp4": 32}.get(format, 1)


def past_limits(
    format: Format, dtype: torch.dtype, experts: int, hidden: int, inner: int
) -> dict[str, bool]:
    """The obstacles that `pagewarp.moe` itself has, for one rank's share of a layer."""
    step = 32 if format == "int4" else 16
    return {
        f"{format} experts with {dtype} tokens": format != "plain" and dtype != torch.bfloat16,
        f"{experts} experts on a rank": not 0 < experts <= MAX_EXPERTS,
        f"a hidden size of {hidden}": hidden % 32 != 0,
        f"an inner size of {inner}": shard_width(format, inner) % step != 0,
    }


def weigh_input(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Moves each token's one routing weight from its result to itself, as Llama 4 has it."""
    return x * weights.to(x.dtype), torch.ones_like(weights)
