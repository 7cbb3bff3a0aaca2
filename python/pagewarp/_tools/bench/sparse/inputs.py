"""The tensors of a sparse workload: caches in each format, and the rows' lists of slots."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp._tools.bench.draws import E4M3_DEVIATION, Draws
from pagewarp._tools.bench.sparse.rows import Rows, shuffled_pages
from pagewarp._tools.bench.sparse.workload import PAGE, PLAIN, RECORD_BYTES, Sparse

ROTARY = 64
V4_KEY_BYTES = 576  # A page's scales follow its keys. FlashMLA wants pages at multiples of this.
# An indexer favours some keys in every row, and the latest. With these weights, in deviations of a
# row's own taste, neighbouring rows share about half of their keys.
COMMON_TASTE, RECENCY, RECENT_KEYS = 1.5, 4, 256
SINK_LOGIT = 6  # It takes a good share of the softmax, so leaving it out shows.


class Keys(NamedTuple):
    cache: Tensor  # [pages, PAGE, a record]
    slots: Tensor  # [rows, top], with the -1s last
    counts: Tensor


class Layer(NamedTuple):
    q: Tensor
    parts: list[Keys]  # One, or in an FP8 format the window's and then the selected.
    sinks: Tensor | None


def layers(load: Sparse, device: str) -> list[Layer]:
    draws, rows = Draws(device), Rows(load, device)
    lists = [_placed(_selected(load, rows, draws), rows.keys // load.ratio, rows, draws)]
    if load.window:
        lists.insert(0, _placed(*_recent(load, rows), rows, draws))
        if load.format == PLAIN:  # An engine's prefill gathers both into one buffer.
            (recent, before), (selected, after) = lists
            both = torch.cat([selected, torch.where(recent < 0, -1, recent + after * PAGE)], dim=1)
            order = (both < 0).int().argsort(dim=1, stable=True)
            lists = [(both.gather(1, order), before + after)]
    sinks = SINK_LOGIT + draws.normal(load.heads, dtype=torch.float32) if load.window else None

    def part(slots: Tensor, pages: int) -> Keys:
        return Keys(_cache(load, pages, draws), slots.clone(), (slots >= 0).sum(1).int())

    shape = load.total_queries, load.heads, load.dim
    return [
        Layer(draws.normal(*shape), [part(*x) for x in lists], sinks) for _ in range(load.layers)
    ]


def exact_keys(format: str, part: Keys, row: int) -> Tensor:
    """[keys, dim] in float64, of one row's list."""
    slots = part.slots[row, : int(part.counts[row])].long()
    at = slots // PAGE, slots % PAGE
    if format == PLAIN:
        return part.cache[at].double()
    if format == "ds-v3.2":
        codes, scales, rotary = part.cache[at].tensor_split([512, 528], dim=1)
        scales = scales.view(torch.float32).double()
    else:
        areas = part.cache.flatten(1).tensor_split([PAGE * V4_KEY_BYTES], dim=1)
        records, exponents = (torch.unflatten(area, 1, (PAGE, -1))[at] for area in areas)
        codes, rotary = records.tensor_split([448], dim=1)
        scales = (exponents[:, :7].double() - 127).exp2()
    values = codes.view(torch.float8_e4m3fn).float().double()
    values *= scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)
    return torch.cat([values, rotary.view(torch.bfloat16).double()], dim=1)


def _selected(load: Sparse, rows: Rows, draws: Draws) -> Tensor:
    """[rows, top] positions, and -1 where a row sees fewer keys."""
    width, visible = max(load.top, load.max_keys // load.ratio), rows.visible[:, None] // load.ratio
    columns = torch.arange(width, device=draws.device)
    scores = draws.normal(load.total_queries, width, dtype=torch.float32)
    scores.add_(draws.normal(load.batch, width)[rows.owners], alpha=COMMON_TASTE)
    scores.add_(columns >= visible - RECENT_KEYS, alpha=RECENCY)
    positions = scores.masked_fill_(columns >= visible, -math.inf).topk(load.top).indices
    return torch.where(positions < visible, positions, -1)


def _recent(load: Sparse, rows: Rows) -> tuple[Tensor, Tensor]:
    """Each row's window, as positions in what is kept of its sequence, and how much that is."""
    kept = torch.minimum(rows.keys, rows.queries + load.window - 1)
    ends = (rows.visible - (rows.keys - kept)[rows.owners])[:, None]
    positions = (ends - load.window).clamp(min=0) + torch.arange(load.window, device=ends.device)
    return torch.where(positions < ends, positions, -1), kept


def _placed(positions: Tensor, keys: Tensor, rows: Rows, draws: Draws) -> tuple[Tensor, int]:
    """The positions as slots of a cache, and its pages."""
    table, pages = shuffled_pages(keys, draws)
    slots = table[rows.owners[:, None], positions // PAGE] * PAGE + positions % PAGE
    return torch.where(positions < 0, -1, slots).int(), pages


def _cache(load: Sparse, pages: int, draws: Draws) -> Tensor:
    """The scales are powers of two, as vLLM's are. They vary, so that a wrong one shows."""
    if load.format == PLAIN:
        return draws.normal(pages, PAGE, load.dim)
    codes = draws.e4m3(pages, PAGE, load.dim - ROTARY).view(torch.uint8)
    rotary = draws.normal(pages, PAGE, ROTARY).view(torch.uint8)
    unit = 127 - round(math.log2(E4M3_DEVIATION))
    exponents = draws.bytes(pages, PAGE, 8, low=unit - 2, high=unit + 1)
    if load.format == "ds-v3.2":
        scales = (exponents[..., :4].float() - 127).exp2()
        return torch.cat([codes, scales.view(torch.uint8), rotary], dim=2)
    packed = torch.cat([torch.cat([codes, rotary], dim=2).flatten(1), exponents.flatten(1)], dim=1)
    spaced = pad(packed, (0, -packed.shape[1] % V4_KEY_BYTES))
    record = RECORD_BYTES[load.format]
    return spaced.as_strided((pages, PAGE, record), (spaced.shape[1], record, 1))
