"""What a model holds in place of its mask, and passes to its layers."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pagewarp.integrations.transformers import _documents
from pagewarp.integrations.transformers._description import Description
from pagewarp.integrations.transformers._forward import forward
from pagewarp.integrations.transformers._layouts import layout_of


def _of_tensor(name: str) -> Callable[..., Any]:
    def method(mask: "LazyMask", *args: Any) -> Any:
        return getattr(mask.tensor(), name)(*tree_map_only(LazyMask, LazyMask.tensor, args))

    return method


class LazyMask:
    """A mask as pagewarp's arguments. It is made once a forward pass, for many layers.

    To a model that reads or changes its elements it is eager attention's tensor, made only then.
    """

    ndim = 4

    def __init__(self, description: Description, may_be_packed: bool = False) -> None:
        self.description = description
        self.may_be_packed = may_be_packed and not forward.running
        if may_be_packed and forward.running:
            self.description = _with_documents(description, forward.positions)
        self.layout = layout_of(self.description)
        self.shape = torch.Size([description.batch, 1, description.queries, description.keys])
        self.dtype, self.device = description.dtype, description.device
        self._tensor: Tensor | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def find_documents(self, positions: object) -> None:
        """Synchronises with the host if there are positions, so it is done once for all layers."""
        self.may_be_packed = False
        if (divided := _with_documents(self.description, positions)) is not self.description:
            self.description, self.layout = divided, layout_of(divided)

    def serves(self, batch: int, queries: int, keys: int) -> bool:
        """Whether `layout` says all of the mask, for a layer of these sizes."""
        if self._tensor is not None and self._is_changed():
            return False
        layout, made = self.layout, self.description
        if layout.suits_any_queries:
            return made.real is None or (batch, keys) == (made.batch, made.keys)
        return (batch, queries, keys) == (made.batch, made.queries, made.keys)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _is_changed(self) -> bool:
        return self._tensor is not None and self._tensor._version > 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tensor(self) -> Tensor:
        if self._tensor is None:
            if self.may_be_packed and forward.running:
                self.find_documents(forward.positions)
            with torch.inference_mode(False):  # So that it counts its changes.
                self._tensor = self.description.additive().to(self.device)
        return self._tensor

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, device: Any = None, *others: Any, non_blocking: bool = False, **more: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        if others or more or self._tensor is not None or not isinstance(device, _DEVICES):
            return self.tensor().to(device, *others, non_blocking=non_blocking, **more)
        moved = copy.copy(self)
        moved.device, moved.layout = torch.device(device), self.layout.to(device, non_blocking)
        return moved

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps only a prompt's last queries, which must not cost it the whole tensor."""
        parts = index if isinstance(index, tuple) else (index,)
        if self._tensor is None and len(parts) <= 4 and all(type(part) is slice for part in parts):
            whole = [range(size) for size in self.shape]
            parts += (slice(None),) * (4 - len(parts))
            kept = [axis[part] for axis, part in zip(whole, parts, strict=True)]
            if kept == whole:
                return self
            if kept[2] and kept == [*whole[:2], whole[2][-len(kept[2]) :], whole[3]]:
                if self.may_be_packed and forward.running:
                    self.find_documents(forward.positions)
                return LazyMask(self.description.of_last(len(kept[2]))).to(self.device)
        return self.tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __len__(self) -> int:
        return self.shape[0]

    def __eq__(self, other: object) -> Any:
        return self.tensor() == other if isinstance(other, int | float | Tensor) else self is other

    def __ne__(self, other: object) -> Any:
        is_value = isinstance(other, int | float | Tensor)
        return self.tensor() != other if is_value else self is not other

    __hash__ = object.__hash__


_DEVICES = torch.device, str, int

# Python looks for operators on the class, past `__getattr__`.
for _operator in (
    *("setitem", "neg", "abs", "lt", "le", "gt", "ge"),
    *(side + name for name in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")),
):
    setattr(LazyMask, f"__{_operator}__", _of_tensor(f"__{_operator}__"))


def _with_documents(mask: Description, positions: object) -> Description:
    """The same object, unless the positions restart within a row."""
    tokens, real = mask.queries, mask.real
    if (ends := _documents.restarts(positions, mask.batch, tokens)) is None:
        return mask
    # Tokens that follow others in a static cache continue their text.
    ends = ends.to(mask.device) & (mask.first_query == 0)
    if real is None or real[:, :tokens].all():
        return mask if _documents.offsets(ends) is None else mask.divided(ends)
    if (ends & real[:, : tokens - 1] & real[:, 1:tokens]).any():
        warnings.warn(
            "position_ids restart within a row, but with padding in attention_mask pagewarp "
            "takes a row for one document, as transformers does. Drop the mask to pack.",
            stacklevel=1,
        )
    return mask
