"""Turns the mask that a model describes into pagewarp's arguments, or refuses it."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import MODEL_MAPPING, AttentionMaskInterface

from pagewarp.integrations.transformers import _documents, _padding
from pagewarp.integrations.transformers._names import NAME, model_name, unsupported
from pagewarp.integrations.transformers._padding import Padding
from pagewarp.integrations.transformers._patterns import Pattern, pattern_of


class Mask:
    """A mask as pagewarp's arguments. It is made once a forward pass, for many layers.

    It has no elements, so it refuses a model that would read or change them.
    """

    # `generate` makes a static cache's masks itself, and then treats them as 4D tensors.
    ndim = 4

    def __init__(
        self,
        model: str,
        sizes: tuple[int, int],
        pattern: Pattern,
        padding: Padding,
        real: Tensor | None,
    ):
        self.model = model
        self.sizes = sizes  # Of the queries and the keys.
        self.pattern = pattern
        self.padding = padding
        self.real = real
        self.offsets: Tensor | None = None
        self.may_be_packed = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def find_documents(self, positions: object) -> None:
        """Synchronises with the host if there are positions, so it is done once for all layers."""
        self.may_be_packed = False
        tokens, used = self.sizes[0], self.padding.seqused_k
        assert used is not None  # The mask is causal.
        ends = _documents.restarts(positions, len(used), tokens)
        if ends is None:
            return
        # Tokens that follow others in a static cache continue their text.
        ends = ends.to(used.device) & (used == tokens)[:, None]
        if self.real is None or self.real[:, :tokens].all():
            self.offsets = _documents.offsets(ends)
        elif (ends & self.real[:, : tokens - 1] & self.real[:, 1:tokens]).any():
            warnings.warn(
                "position_ids restart within a row, but with padding in attention_mask pagewarp "
                "takes a row for one document, as transformers does. Drop the mask to pack.",
                stacklevel=1,
            )

    def contiguous(self) -> "Mask":
        return self

    def to(self, device: Any = None, *others: Any, non_blocking: bool = False, **more: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        if others or more or not isinstance(device, torch.device | str | int):
            self._refuse()
        moved = copy.copy(self)
        moved.padding = copy.copy(self.padding)
        for owner in moved, moved.padding:
            for name, value in vars(owner).items():
                if isinstance(value, Tensor):
                    setattr(owner, name, value.to(device, non_blocking=non_blocking))
        return moved

    def _refuse(self, *_: object) -> NoReturn:
        raise unsupported(f"{self.model}, which uses its attention mask as a tensor")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, _: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    # Python looks for operators on the class, past `__getattr__`.
    __getitem__ = __setitem__ = __neg__ = __invert__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | Tensor):
            self._refuse()
        return self is other

    __hash__ = object.__hash__


@cache
def _check_model(config_type: Any) -> None:
    """One that does not call pagewarp might drop a `Mask`, and run with none."""
    model: Any = MODEL_MAPPING.get(config_type, None)
    if hasattr(model, "_can_set_attn_implementation") and not model._can_set_attn_implementation():
        raise unsupported(f"{model.__name__}, which has attention code of its own")


def _mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | Mask | None,
    device: torch.device,
    config: Any = None,
    **_: object,
) -> Mask:
    _check_model(config.__class__)
    if isinstance(attention_mask, Mask):
        return attention_mask
    model, real = model_name(config), None
    pattern = pattern_of(mask_function, model, q_offset)
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise unsupported(f"an attention_mask of {attention_mask.ndim} dimensions; expected 2")
        real = _padding.real_keys(attention_mask, kv_offset, kv_length)
    may_start_text = kv_offset == 0 and (isinstance(q_offset, Tensor) or q_offset == 0)

    if pattern.causal:
        # A static cache has slots past the last query.
        used = torch.full((batch_size,), q_length - kv_offset, dtype=torch.int32, device=device)
        used += q_offset
        layout = _padding.under_causal_mask(pattern, real, used, q_length, kv_offset)
    elif pattern.is_local and (q_length != kv_length or not may_start_text or q_offset != 0):
        raise unsupported(f"a bidirectional window over a cache or another text, as in {model}")
    else:
        layout = _padding.under_bidirectional_mask(pattern, real)

    mask = Mask(model, (q_length, kv_length), *layout, real)
    if pattern.documents is not None:
        mask.offsets = _documents.offsets(pattern.documents.diff() != 0)
    elif pattern.causal and q_length > 1 and may_start_text:
        mask.may_be_packed = True
        if _documents.forward.running:
            mask.find_documents(_documents.forward.positions)
    return mask


def register() -> None:
    # A tracer can follow neither closure cells nor the checks that read the padding on the host.
    AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))
