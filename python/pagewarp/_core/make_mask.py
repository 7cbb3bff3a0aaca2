"""`pagewarp.make_mask`."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pagewarp._core import mask_sources
from pagewarp._core.mask import Mask
from pagewarp._core.mask_encoding import encode
from pagewarp._core.mask_sources import Sizes, Source

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_Given = dict[str, int | None]


def make_mask(
    mask: "Callable[..., Tensor] | BlockMask | Tensor",
    batch: int | None = None,
    heads: int | None = None,
    queries: int | None = None,
    keys: int | None = None,
    device: torch.device | str | int | None = None,
) -> Mask:
    """Turns any mask into the data that `attention(mask=)` takes, with nothing compiled.

    It reads the mask in slabs, so its memory does not grow with queries x keys. It synchronises
    with the host: make a mask once, and use it in every layer. `interval_mask` does not.

    Args:
        mask: One of three, with True for a key that a query sees. FlexAttention's
            `mask_mod(batch, head, query, key)`. Its `BlockMask`, whose full blocks show all keys
            and whose partial blocks those that its `mask_mod` shows. Or a boolean tensor that
            broadcasts to [batch, heads, queries, keys].
        batch: How many sequences have masks of their own. None is one mask for all of them, or as
            many as the tensor or the `BlockMask` has.
        heads: The same for the query heads.
        queries: Of a sequence. A tensor or a `BlockMask` gives it, unless the tensor has one row
            for all queries.
        keys: The same for the keys.
        device: Of the result, and of the indices that a `mask_mod` gets. The default is that of the
            tensor or the `BlockMask`. For a `mask_mod` it is the GPU, if there is one.

    Returns:
        The mask, with an axis of size 1 if it is equal for all sequences or for all heads.

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    given = dict(zip(Sizes._fields, (batch, heads, queries, keys), strict=True))
    given = {name: None if size is None else _size(name, size) for name, size in given.items()}
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "make_mask is called while a CUDA graph is captured; expected a mask that was made "
            "before, or interval_mask"
        )
    if isinstance(mask, Tensor):
        source, home = _tensor_source(mask, given), mask.device
    elif callable(mask):
        home = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        source = _function_source(mask, given, home if device is None else torch.device(device))
    else:
        source, home = _block_mask_source(mask, given), mask.kv_indices.device
    return encode(source, home if device is None else torch.device(device))


def _size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or not 0 <= size < 2**31:
        raise ValueError(f"{name} is {size!r}; expected an integer from 0 to {2**31 - 1}")
    return operator.index(size)


def _broadcast(shape: tuple[int, ...], given: _Given) -> Sizes:
    for own, (name, size) in zip(shape, given.items(), strict=True):
        if size is not None and own not in (1, size):
            raise ValueError(f"{name} is {size}; expected {own}, as mask has, or None")
    pairs = zip(shape, given.values(), strict=True)
    return Sizes(*(own if size is None else size for own, size in pairs))


def _tensor_source(mask: Tensor, given: _Given) -> Source:
    if mask.dtype != torch.bool:
        raise ValueError(f"mask is {mask.dtype}; expected torch.bool, with True for a visible key")
    if not 2 <= mask.ndim <= 4:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; expected [batch, heads, queries, keys], "
            "or its last two or three axes"
        )
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask_sources.of_tensor(mask, _broadcast(mask.shape, given))


def _function_source(mask: Callable[..., Tensor], given: _Given, device: torch.device) -> Source:
    for name in "queries", "keys":
        if given[name] is None:
            raise ValueError(f"{name} is None with a mask_mod; expected their number")
    return mask_sources.of_function(mask, _broadcast((1, 1, 1, 1), given), device)


def _block_mask_source(mask: object, given: _Given) -> Source:
    from torch.nn.attention.flex_attention import BlockMask  # It is slow to import.

    if not isinstance(mask, BlockMask):
        raise ValueError(
            f"mask is {type(mask).__name__}; expected a mask_mod, a BlockMask or a boolean tensor"
        )
    shape = (1, 1, *mask.shape)[-4:]
    for name, own in zip(("queries", "keys"), shape[2:], strict=True):
        if given[name] not in (None, own):
            raise ValueError(f"{name} is {given[name]}; expected {own}, as mask has, or None")
    return mask_sources.of_block_mask(mask, _broadcast(shape, given))
