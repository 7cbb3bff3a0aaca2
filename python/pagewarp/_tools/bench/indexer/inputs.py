"""The tensors of an indexer's workload, and a row's exact scores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp._tools.bench.draws import E4M3_DEVIATION, Draws
from pagewarp._tools.bench.indexer.workload import DIM, RECORD_BYTES, Indexer
from pagewarp._tools.bench.sparse.rows import Rows, shuffled_pages
from pagewarp._tools.bench.sparse.workload import PAGE


class Layer(NamedTuple):
    q: Tensor  # [rows, heads, DIM]
    cache: Tensor  # [pages, PAGE, RECORD_BYTES]. A page has its codes, and then its scales.
    weights: Tensor  # [rows, heads]
    table: Tensor


def draw_layer(load: Indexer, rows: Rows, draws: Draws) -> Layer:
    table, pages = shuffled_pages(rows.keys, draws)
    codes = draws.e4m3(pages, PAGE * DIM)
    scales = draws.uniform(pages, PAGE, low=0.75, high=1.25) / E4M3_DEVIATION
    cache = torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], dim=1)
    q = draws.e4m3(load.total_queries, load.heads, DIM)
    weights = draws.normal(load.total_queries, load.heads, dtype=torch.float32)
    weights /= E4M3_DEVIATION * math.sqrt(DIM * load.heads)
    return Layer(q, cache.view(pages, PAGE, RECORD_BYTES), weights, table)


def exact_scores(layer: Layer, rows: Rows, row: int) -> tuple[Tensor, Tensor]:
    """Of the keys that a row sees, in their order: the float64 scores, and the slots."""
    count = int(rows.visible[row])
    pages = layer.table[int(rows.owners[row]), : math.ceil(count / PAGE)]
    codes, scales = layer.cache.flatten(1)[pages].tensor_split([PAGE * DIM], dim=1)
    keys = codes.view(torch.float8_e4m3fn).float().double().reshape(-1, DIM)
    sums = (keys @ layer.q[row].float().double().T).relu() @ layer.weights[row].double()
    slots = pages[:, None] * PAGE + torch.arange(PAGE, device=pages.device)
    return (sums * scales.view(torch.float32).flatten())[:count], slots.flatten()[:count]
