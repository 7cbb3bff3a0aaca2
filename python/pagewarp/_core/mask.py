"""`pagewarp.Mask`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

# Of a pickled mask. Raise it when a field comes, goes or changes its meaning.
_FORMAT = 1
_TENSORS = "intervals", "blocks", "bitmaps", "seen"
# In the operators' schemas.
ARGUMENTS = "mask_intervals", "mask_keys", "mask_blocks", "mask_bitmaps", "mask_seen"


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Any attention mask, as data. `make_mask` makes one, and `attention` takes it as `mask`.

    A query sees a key that lies in one of its intervals, unless a bitmap hides it. Queries and keys
    count from their sequence's first, after any left pad. All tensors are int32 and are read on the
    device, so a CUDA graph can be replayed with other contents. A batch or head axis of size 1
    serves every sequence or head.

    It is a pytree whose leaves are its tensors. A pickled one records its format, and a release
    with another format refuses to load it.

    Attributes:
        intervals: [batch, heads, queries, 2 * count]: the begin and end of each of a row's 1 to 16
            intervals, which may be empty, overlap and come in any order. With packed queries it may
            instead be [heads, tokens, 2 * count], with a row for each token and no `blocks`.
        keys: How many keys it was made for. No sequence may have more.
        blocks: [batch, heads, queries / 128, keys / 128], rounded up: for each block the index of a
            bitmap, -2 where the intervals alone decide, or -1 to hide it.
        bitmaps: With `blocks`: contiguous [any, 128, 4]. Key k of a block is visible if bit k % 32
            of its query's word k // 32 is set.
        seen: [batch, keys / 32], rounded up, in the same order of bits: the keys that some query of
            some head sees. Whatever the others hold, NaN included, then reaches no result.
    """

    intervals: Tensor
    keys: int
    blocks: Tensor | None = None
    bitmaps: Tensor | None = None
    seen: Tensor | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """The same mask on `device`. Tensors that lie there already are not copied."""
        moved: dict[str, Any] = {
            name: tensor.to(device=device, non_blocking=non_blocking)
            for name, tensor in _tensors_of(self).items()
        }
        return replace(self, **moved)

    def __repr__(self) -> str:
        shapes = (f"{name}={[*tensor.shape]}" for name, tensor in _tensors_of(self).items())
        return f"Mask(keys={self.keys}, {', '.join(shapes)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (saved := fields.pop("format", None)) != _FORMAT:
            raise ValueError(
                f"a saved Mask has format {saved}; expected {_FORMAT}, so make it again with "
                "pagewarp.make_mask"
            )
        vars(self).update(fields)


def as_arguments(mask: object) -> tuple[Any, ...]:
    """The option `mask`, as the operators take it."""
    if mask is None:
        return None, 0, None, None, None
    if not isinstance(mask, Mask):
        raise ValueError(
            f"mask is a {type(mask).__name__}; expected a pagewarp.Mask, which pagewarp.make_mask "
            "makes from a mask_mod, a BlockMask or a boolean tensor"
        )
    if mask.intervals is None:  # An operator would take that for no mask.
        raise ValueError("mask.intervals is None; expected an int32 tensor")
    return mask.intervals, mask.keys, mask.blocks, mask.bitmaps, mask.seen


def _tensors_of(mask: Mask) -> dict[str, Tensor]:
    return {name: getattr(mask, name) for name in _TENSORS if getattr(mask, name) is not None}


# The context is a list, since `torch.export` saves it as JSON.
def _flatten(mask: Mask) -> tuple[list[Tensor], list[Any]]:
    tensors = _tensors_of(mask)
    return [*tensors.values()], [mask.keys, *tensors]


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    leaves = [(pytree.GetAttrKey(name), tensor) for name, tensor in _tensors_of(mask).items()]
    return leaves, _flatten(mask)[1]


def _unflatten(leaves: Any, context: list[Any]) -> Mask:
    keys, *names = context
    return Mask(keys=keys, **dict(zip(names, leaves, strict=True)))


pytree.register_pytree_node(
    Mask,
    _flatten,
    _unflatten,
    serialized_type_name="pagewarp.Mask",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Mask])
