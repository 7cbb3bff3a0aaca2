"""Masks that reach a layer as tensors: a caller's own, and those that a model makes or changes."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import pagewarp
from pagewarp.integrations.transformers import _documents
from pagewarp.integrations.transformers._forward import forward
from pagewarp.integrations.transformers._lazy_mask import LazyMask
from pagewarp.integrations.transformers._names import unsupported
from pagewarp.integrations.transformers._selections import Selection

# Older models hide a key with -10000, and bfloat16 rounds that to this.
_HIDES = -9984.0

_Shape = tuple[int, int, int, int]
_Offsets = tuple[Tensor, Tensor] | None
# For layers that run outside a model's `forward`, as checkpointing reruns them.
_made_outside: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def made_from(
    mask: object, module: Any, shape: _Shape, selection: Selection | None, offsets: _Offsets
) -> pagewarp.Mask:
    """Layers that get the same tensor share the result, for as long as the tensor lives."""
    layer = type(module).__name__
    if isinstance(mask, LazyMask):
        mask = mask.tensor()
    if isinstance(mask, Tensor):
        if mask.requires_grad and torch.is_grad_enabled():
            raise _bias(layer, "needs a gradient")
        owner: Any = mask.untyped_storage()
        version = None if mask.is_inference() else mask._version
        key: Any = shape, mask.dtype, mask.shape, mask.stride(), mask.storage_offset()
    elif isinstance(mask, BlockMask):
        owner, version, key = mask, None, shape
    else:
        raise unsupported(f"an attention_mask of type {type(mask).__name__}, as {layer} got")

    if forward.running and forward.made is None:
        forward.made = WeakKeyDictionary()
    if selection is not None or not (forward.running or (version is not None and offsets is None)):
        return _make(mask, layer, shape, selection, offsets)
    made = (forward.made if forward.running else _made_outside).setdefault(owner, {})
    key = key, offsets is None
    if key not in made or made[key][0] != version:
        made[key] = version, _make(mask, layer, shape, None, offsets)
    result: pagewarp.Mask = made[key][1]
    return result


def _make(
    mask: Tensor | BlockMask,
    layer: str,
    shape: _Shape,
    selection: Selection | None,
    offsets: _Offsets,
) -> pagewarp.Mask:
    batch, heads, queries, keys = shape
    given = (1,) * (4 - len(mask.shape)) + tuple(mask.shape)
    if len(given) > 4 or any(own not in (1, size) for own, size in zip(given, shape, strict=True)):
        raise unsupported(
            f"an attention_mask of shape {list(mask.shape)} in {layer}; expected one that "
            f"broadcasts to {list(shape)}"
        )
    if isinstance(mask, BlockMask):
        if selection is not None or offsets is not None:
            raise unsupported(f"a BlockMask with cu_seq_lens_q or a selection, as {layer} got")
        return pagewarp.make_mask(mask, *shape)

    visible = _visible(mask[(None,) * (4 - mask.ndim)], layer)
    # Offsets say nothing of keys that a layer adds, or has in its cache.
    if offsets is not None and queries == keys:
        visible = visible & _documents.in_one_document(*offsets, batch, queries)
    if selection is None:
        return pagewarp.make_mask(visible, *shape)
    picked = selection.visible(keys)
    if visible.shape[1] > 1:
        picked = picked.repeat_interleave(heads // picked.shape[1], 1)
    made = pagewarp.make_mask(visible & picked, batch, None, queries, keys)
    return replace(
        made,
        intervals=_for_each_head(made.intervals, heads),
        blocks=None if made.blocks is None else _for_each_head(made.blocks, heads),
    )


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    groups = tensor.shape[1]
    return tensor if groups in (1, heads) else tensor.repeat_interleave(heads // groups, 1)


def _visible(mask: Tensor, layer: str) -> Tensor:
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    if not (visible | (mask.is_floating_point() and mask <= _HIDES)).all():
        raise _bias(layer, "has values between 0 and -10000, or above 0")
    return visible


def _bias(layer: str, reason: str) -> ValueError:
    return unsupported(f"an additive bias that is no mask: the attention_mask of {layer} {reason}")
