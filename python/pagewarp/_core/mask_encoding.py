"""Turns a dense mask into intervals and bitmaps, a slab of rows at a time.

A slab is packed into bits as it is read, so all later steps work on a 32nd of its elements. A tile
is the 128 queries of one head that share a row of the block table.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp._core import mask_bits as bits
from pagewarp._core.mask import Mask
from pagewarp._core.mask_bitmaps import BLOCK, BLOCK_WORDS, Bitmaps
from pagewarp._core.mask_sources import Sizes, Source

MOST_RUNS = 8  # Of keys in a row that needs no bitmap.
HIDES_BLOCK, SHOWS_BLOCK = -1, -2

_SLAB_ELEMENTS = 2**25
# A mask_mod may hold several int64 for each element that is read at once. A CPU is fastest if those
# stay in its cache, and a GPU with few launches.
_CPU_READ_ELEMENTS, _GPU_READ_ELEMENTS = 2**21, 2**24


def _blocks_in(length: int) -> int:
    return -(-length // BLOCK)


def _boxes(sizes: Sizes, elements: int, least_rows: int) -> Iterator[tuple[slice, ...]]:
    """Slices of the first three axes, with about so many elements and a multiple of the rows."""
    if 0 in sizes:
        return iter(())
    rows = max(1, elements // (_blocks_in(sizes.keys) * BLOCK * least_rows)) * least_rows
    planes = max(1, rows // max(sizes.queries, least_rows))
    steps = max(1, planes // sizes.heads), planes, rows
    return product(
        *(
            [slice(first, min(first + step, size)) for first in range(0, size, step)]
            for size, step in zip(sizes, steps, strict=False)
        )
    )


def _read_slab(source: Source, slab: tuple[slice, ...], device: torch.device) -> Tensor:
    """[entries, heads, queries, words], with whole blocks of keys."""
    entries, heads, queries = (part.stop - part.start for part in slab)
    keys = source.sizes.keys
    row_words = _blocks_in(keys) * BLOCK_WORDS
    words = torch.empty(entries, heads, queries, row_words, dtype=torch.int32, device=device)
    elements = _CPU_READ_ELEMENTS if device.type == "cpu" else _GPU_READ_ELEMENTS
    for box in _boxes(Sizes(entries, heads, queries, keys), elements, 1):
        visible = source.read(
            *(slice(a.start + b.start, a.start + b.stop) for a, b in zip(slab, box, strict=True))
        )
        words[box] = bits.packed(visible.expand(-1, -1, -1, keys), row_words)
    return words


def _runs(edges: Tensor, counts: Tensor) -> Tensor:
    """[rows, ends]: the places of each row's edges, in order, and then zeros."""
    rows, words = edges.nonzero(as_tuple=True)
    found, places = bits.unpacked(edges[rows, words]).nonzero(as_tuple=True)
    rows = rows[found]
    ranks = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    ends = edges.new_zeros(len(edges), max(2, int(counts.max())))
    ends[rows, ranks] = (words[found] * bits.WORD + places).int()
    return ends


def _without_repeats(tensor: Tensor, axes: int) -> Tensor:
    """Each of its first axes has size 1 if it is equal all along."""
    for axis in range(axes):
        if tensor.size(axis) > 1:
            first = tensor.narrow(axis, 0, 1)
            if torch.equal(first.expand_as(tensor), tensor):
                tensor = first.clone(memory_format=torch.contiguous_format)
    return tensor


class _Encoding:
    """A tile with a row of more than `most_runs` runs gets one interval a row, and bitmaps."""

    def __init__(self, source: Source, sizes: Sizes, device: torch.device, most_runs: int) -> None:
        self._sizes, self._most_runs = sizes, most_runs
        self.intervals = torch.zeros(*sizes[:3], 2, dtype=torch.int32, device=device)
        self.seen = self.intervals.new_zeros(sizes.batch, _blocks_in(sizes.keys) * BLOCK_WORDS)
        self.table: tuple[Tensor, Bitmaps] | None = None
        self.tiles = self.tiles_with_bitmaps = 0
        for slab in _boxes(sizes, _SLAB_ELEMENTS, BLOCK):
            self._add(slab, _read_slab(source, slab, device))

    def _add(self, slab: tuple[slice, ...], words: Tensor) -> None:
        self.seen[slab[0]] |= bits.union(words.flatten(1, 2))
        queries = words.shape[2]
        edges = bits.edges(words)
        counts = bits.count(edges)
        is_rough = _as_tiles(counts[..., None] > 2 * self._most_runs).flatten(3).any(3)
        is_smooth = ~is_rough.repeat_interleave(BLOCK, 2)[:, :, :queries]
        ends = _runs((edges * is_smooth[..., None]).flatten(0, 2), (counts * is_smooth).flatten())
        ends = ends.unflatten(0, counts.shape)

        self.tiles += is_rough.numel()
        if rough := int(is_rough.sum()):
            self.tiles_with_bitmaps += rough
            hulls = bits.hull(words)
            ends[..., :2] += hulls * ~is_smooth[..., None]
            self._add_bitmaps(
                slab, is_rough, _as_tiles(words)[is_rough], _as_tiles(hulls)[is_rough]
            )

        if (missing := ends.shape[3] - self.intervals.shape[3]) > 0:
            self.intervals = pad(self.intervals, (0, missing))
        self.intervals[slab][..., : ends.shape[3]] = ends

    def _add_bitmaps(
        self, slab: tuple[slice, ...], is_rough: Tensor, words: Tensor, hulls: Tensor
    ) -> None:
        """`words` and `hulls` are [tiles, 128, any], for those that are rough."""
        if self.table is None:
            batch, heads, queries, keys = self._sizes
            shape = batch, heads, _blocks_in(queries), _blocks_in(keys)
            self.table = words.new_full(shape, SHOWS_BLOCK), Bitmaps(words.device)
        table, bitmaps = self.table
        blocks, covered = (
            each.unflatten(2, (-1, BLOCK_WORDS)).transpose(1, 2)
            for each in (words, bits.spanning(hulls, words.shape[2]))
        )
        has_keys = (blocks != 0).flatten(2).any(2)
        needs_bitmap = has_keys & (blocks != covered).flatten(2).any(2)
        entries = torch.where(has_keys, SHOWS_BLOCK, HIDES_BLOCK).int()
        entries[needs_bitmap] = bitmaps.add(blocks[needs_bitmap])
        tiles = slice(slab[2].start // BLOCK, _blocks_in(slab[2].stop))
        table[slab[0], slab[1], tiles][is_rough] = entries


def _as_tiles(rows: Tensor) -> Tensor:
    """[entries, heads, tiles, 128, any], with zeros after the last query."""
    tiles: Tensor = pad(rows, (0, 0, 0, -rows.shape[2] % BLOCK)).unflatten(2, (-1, BLOCK))
    return tiles


def encode(source: Source, device: torch.device) -> Mask:
    """Reads only the first of the entries, heads or tiles that are known to be equal."""
    batch, heads, queries, keys = source.sizes
    by_entry, by_head, by_query = source.varies
    sizes = Sizes(
        batch if by_entry else min(batch, 1),
        heads if by_head else min(heads, 1),
        queries if by_query else min(queries, BLOCK),
        keys,
    )
    encoding = _Encoding(source, sizes, device, MOST_RUNS)
    # A causal mask with holes starts with some rows of few runs, whose columns would slow all rows.
    if encoding.intervals.shape[3] > 2 and 2 * encoding.tiles_with_bitmaps > encoding.tiles:
        del encoding
        encoding = _Encoding(source, sizes, device, 1)

    def for_all(tensor: Tensor, rows: int) -> Tensor:
        tensor = _without_repeats(tensor, 2)
        return tensor if by_query else tensor[:, :, :1].expand(-1, -1, rows, -1)

    intervals = for_all(encoding.intervals, queries)
    seen = _without_repeats(encoding.seen[:, : -(-keys // bits.WORD)].contiguous(), 1)
    if encoding.table is None:
        return Mask(intervals, keys, seen=seen)
    table, bitmaps = encoding.table
    return Mask(intervals, keys, for_all(table, _blocks_in(queries)), bitmaps.tensor(), seen)
