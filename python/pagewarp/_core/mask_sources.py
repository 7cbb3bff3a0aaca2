"""What `make_mask` takes, each as a way to read any few rows of the dense mask."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


@dataclass(frozen=True)
class Source:
    """`read` takes slices of the first three axes, and its result broadcasts to those rows."""

    sizes: Sizes
    varies: tuple[bool, ...]  # Along each of those axes, as far as is known without reading.
    read: Callable[[slice, slice, slice], Tensor]


def _varies(tensor: Tensor) -> tuple[bool, ...]:
    return tuple(tensor.size(axis) > 1 and tensor.stride(axis) != 0 for axis in range(3))


def _part(tensor: Tensor, *slices: slice) -> Tensor:
    """An axis of size 1 serves every index."""
    sizes = zip(slices, tensor.shape, strict=False)
    return tensor[tuple(part if size > 1 else slice(None) for part, size in sizes)]


def of_tensor(visible: Tensor, sizes: Sizes) -> Source:
    """`visible` has four axes."""
    return Source(sizes, _varies(visible), lambda *slices: _part(visible, *slices))


def of_function(mask_mod: Callable[..., Tensor], sizes: Sizes, device: torch.device) -> Source:
    # FlexAttention is slow to import.
    from torch.nn.attention.flex_attention import create_mask

    try:
        inspect.signature(mask_mod).bind(*sizes)
    except TypeError:
        raise ValueError(
            f"mask takes {inspect.signature(mask_mod)}; expected a mask_mod, which takes "
            "(batch, head, query, key)"
        ) from None

    def read(entries: slice, heads: slice, rows: slice, keys: int = sizes.keys) -> Tensor:
        def shifted(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = mask_mod(entry + entries.start, head + heads.start, query + rows.start, key)
            if not isinstance(visible, Tensor):
                raise ValueError(f"mask returns {type(visible).__name__}; expected a tensor")
            if visible.dtype != torch.bool or visible.ndim:
                raise ValueError(
                    f"mask returns {visible.dtype} of shape {list(visible.shape)} for one query "
                    "and key; expected one torch.bool"
                )
            return visible

        batch, head_count, queries = (part.stop - part.start for part in (entries, heads, rows))
        return create_mask(shifted, batch, head_count, queries, keys, device)

    if 0 in sizes:
        return Source(sizes, (False,) * 3, read)
    # vmap gives a stride of 0 to the axis of an index that the function does not use.
    entries, heads, rows = (slice(0, min(size, 2)) for size in sizes[:3])
    return Source(sizes, _varies(read(entries, heads, rows, 1)), read)


def of_block_mask(block_mask: Any, sizes: Sizes) -> Source:
    """A full block shows all of its keys, and a partial one those that the `mask_mod` shows."""
    device = block_mask.kv_indices.device
    function = of_function(block_mask.mask_mod, sizes, device)
    block_queries, block_keys = block_mask.BLOCK_SIZE
    columns = -(-sizes.keys // block_keys)
    column_of_key = torch.arange(sizes.keys, device=device) // block_keys

    def listed(
        counts: Tensor, indices: Tensor, entries: slice, heads: slice, rows: slice
    ) -> Tensor:
        lists = torch.arange(rows.start, rows.stop, device=device) // block_queries
        counts, indices = (
            _part(tensor[(None,) * (4 - tensor.ndim)], entries, heads)[:, :, lists]
            for tensor in (counts[..., None], indices)
        )
        is_used = torch.arange(indices.shape[-1], device=device) < counts
        is_used = is_used & (indices >= 0) & (indices < columns)
        table: Tensor = is_used.new_zeros(*is_used.shape[:3], columns + 1)
        return table.scatter_(3, indices.where(is_used, columns).long(), True)[..., column_of_key]

    def read(*slices: slice) -> Tensor:
        visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices, *slices)
        visible = visible & function.read(*slices)
        if block_mask.full_kv_indices is None:
            return visible
        return visible | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *slices)

    batch, heads = (1, 1, *block_mask.kv_indices.shape[:-2])[-2:]
    return Source(
        sizes, (function.varies[0] or batch > 1, function.varies[1] or heads > 1, True), read
    )
