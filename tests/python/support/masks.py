"""Custom masks made by hand, and what they mean, read straight from the format's description."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp import Mask

BLOCK = 128
HIDES, SHOWS = -1, -2
Runs = tuple[tuple[int, int], ...]


def pack_bits(flags: Tensor) -> Tensor:
    """32 of the last axis to a word, from the lowest bit on."""
    flags = pad(flags, (0, -flags.shape[-1] % 32))
    words = flags.unflatten(-1, (flags.shape[-1] // 32, 32)).long()
    return (words << torch.arange(32, device=flags.device)).sum(-1).to(torch.int32)


def unpack_bits(words: Tensor) -> Tensor:
    return (words[..., None] >> torch.arange(32, device=words.device) & 1).bool().flatten(-2)


def shown_by(mask: Mask, entry: int = 0) -> Tensor:
    """[heads or 1, rows, keys]: what the mask shows to one sequence. It ignores `seen`."""
    intervals = mask.intervals
    if intervals.dim() == 4:
        intervals = intervals[entry % len(intervals)]
    key = torch.arange(mask.keys, device=intervals.device, dtype=torch.int32)
    shown = torch.zeros(*intervals.shape[:2], mask.keys, dtype=torch.bool, device=key.device)
    for n in range(0, intervals.shape[-1], 2):
        shown |= (intervals[..., n, None] <= key) & (key < intervals[..., n + 1, None])
    if mask.blocks is None:
        return shown

    blocks, count = mask.blocks[entry % len(mask.blocks)].long(), len(mask.bitmaps)
    plain = torch.tensor([False, True], device=key.device)[:, None, None].expand(2, BLOCK, BLOCK)
    tiles = torch.cat([unpack_bits(mask.bitmaps), plain])
    index = torch.where((blocks >= 0) & (blocks < count), blocks, count + (blocks == SHOWS))
    by_bitmaps = tiles[index].transpose(2, 3).flatten(3).flatten(1, 2)
    return shown & by_bitmaps[:, : shown.shape[1], : mask.keys]


def with_seen(mask: Mask) -> Mask:
    """Adds the keys that some row sees."""
    parts = [x for x in (mask.intervals, mask.blocks) if x is not None and x.dim() == 4]
    entries = range(max(map(len, parts), default=1))
    seen = [shown_by(mask, entry).flatten(0, 1).any(0) for entry in entries]
    return replace(mask, seen=pack_bits(torch.stack(seen)))


def from_runs(runs: Runs, queries: int, keys: int, device: str) -> Mask:
    """Every query sees these runs of keys."""
    row = torch.tensor(runs, dtype=torch.int32, device=device).flatten()
    return Mask(row.repeat(1, 1, queries, 1), keys)


@dataclass(frozen=True)
class MaskSpec:
    """A recipe for a random mask.

    all        every key
    random     `count` intervals, which overlap, are empty or reversed, and pass the keys' ends
    stripes    `count` short intervals, evenly spread, which move on with the row
    tiles      `count` long intervals that 128 rows share: full, partial and empty blocks
    documents  about `count` documents on the diagonal
    runs       the keys of `runs`, less up to `fray` at either end of each
    """

    pattern: str = "random"
    count: int = 2
    runs: Runs = ()
    fray: int = 0
    empty_rows: Runs = ()
    varies: str = ""  # The intervals differ by "batch", by "head", by "batch head" or by "token".
    bitmaps: str | None = None  # If given, the same for the blocks.
    seen: bool = True  # A case then fills the keys that no row sees with NaN.
    longer: int = 0  # Keys that it has beyond those of the longest sequence.
    gaps: bool = False  # Its tensors are slices of larger ones.

    def draw(self, lengths: Runs, heads: int, queries: int, keys: int, seed: int) -> Mask:
        """For sequences of these lengths, within `queries` and `keys`. It lies on the CPU."""
        generator = torch.Generator().manual_seed(seed)
        own = self.varies == "token" or "batch" in self.varies
        sizes = lengths if own else [(queries, keys)]
        drawn = [
            [self._rows(queries, *size, generator) for _ in range(self._heads(self.varies, heads))]
            for size in sizes
        ]
        mask = Mask(torch.stack([*map(torch.stack, drawn)]).flatten(-2).int(), keys + self.longer)
        if self.bitmaps is not None:
            batch = len(lengths) if "batch" in self.bitmaps else 1
            mask = _with_bitmaps(mask, batch, self._heads(self.bitmaps, heads), generator)
        return with_seen(mask) if self.seen else mask

    def _heads(self, varies: str, heads: int) -> int:
        return heads if "head" in varies or varies == "token" else 1

    def _rows(self, rows: int, queries: int, keys: int, generator: torch.Generator) -> Tensor:
        """[rows, count, 2], for a sequence that may have fewer queries."""

        def below(high: int, *shape: int) -> Tensor:
            return torch.randint(max(high, 1), shape, generator=generator)

        row, count = torch.arange(rows)[:, None], self.count
        if self.pattern == "all":
            begins, ends = 0 * row, 0 * row + keys
        elif self.pattern == "random":
            begins, longest = below(keys + 8, rows, count) - 8, keys // count + 8
            ends = begins + below(longest, rows, count) - longest // 8
        elif self.pattern == "stripes":
            step = max(keys // count, 1)
            begins = step * torch.arange(count) + (row + below(step, 1)) % step
            ends = begins + max(step // 3, 1)
        elif self.pattern == "tiles":
            edges = below(keys + 1, rows // BLOCK + 1, 2 * count).sort().values
            edges[::2] -= edges[::2] % 64
            begins, ends = edges[row[:, 0] // BLOCK].unflatten(1, (count, 2)).unbind(-1)
        elif self.pattern == "documents":
            edges = pad(below(keys, count - 1).sort().values, (1, 0))
            edges = pad(edges, (0, 1), value=keys)
            position = (row + keys - queries).clamp(0, max(keys - 1, 0))
            document = torch.bucketize(position, edges[1:-1], right=True)
            begins, ends = edges[document], edges[document + 1]
        else:
            assert self.pattern == "runs", self.pattern
            begins, ends = torch.tensor(self.runs).unbind(-1)
            begins = begins + below(self.fray + 1, rows, len(self.runs))
            ends = ends - below(self.fray + 1, rows, len(self.runs))
        intervals = torch.stack([begins, ends], -1)
        for begin, end in self.empty_rows:
            intervals[begin:end, :, 1] = intervals[begin:end, :, 0]
        return intervals


def _with_bitmaps(mask: Mask, batch: int, heads: int, generator: torch.Generator) -> Mask:
    """Five bitmaps, from sparse to dense, which blocks share. Other blocks are shown or hidden."""
    density = torch.tensor([0.5, 0.05, 0.3, 0.7, 0.95])[:, None, None]
    bitmaps = pack_bits(torch.rand(5, BLOCK, BLOCK, generator=generator) < density)
    shape = batch, heads, -(-mask.intervals.shape[2] // BLOCK), -(-mask.keys // BLOCK)
    choices = torch.tensor([HIDES, HIDES, SHOWS, SHOWS, 0, 1, 2, 3, 4], dtype=torch.int32)
    blocks = choices[torch.randint(len(choices), shape, generator=generator)]
    blocks[..., :1, :1] = 0
    return replace(mask, blocks=blocks, bitmaps=bitmaps)


def with_gaps(mask: Mask) -> Mask:
    """The same mask, in slices of tensors that are otherwise full of entries that show keys."""

    def sliced(tensor: Tensor | None, filler: Tensor) -> Tensor | None:
        if tensor is None:
            return None
        shape = [size + 1 for size in tensor.shape[:-1]]
        larger = filler.to(tensor).repeat(*shape, tensor.shape[-1] + 2)
        view = larger[(*(slice(1, None) for _ in shape), slice(2, 2 + tensor.shape[-1]))]
        return view.copy_(tensor)

    return replace(
        mask,
        intervals=sliced(mask.intervals, torch.tensor([0, mask.keys])),
        blocks=sliced(mask.blocks, torch.tensor([SHOWS])),
        seen=sliced(mask.seen, torch.tensor([-1])),
    )
