"""Relative errors against float64, on a sample that is cheap to compute."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp._tools.bench.batch import Batch
from pagewarp._tools.bench.timing import Call
from pagewarp._tools.bench.workloads import Attention

TOLERANCE = 0.01
FP8_TOLERANCE = 0.05  # With FP8 queries, a library may round the softmax's weights to FP8 too.
SCORES_AT_ONCE = 2**24


class Trial(NamedTuple):
    """A variant that has run once. Its calls may be timed if the error is within the tolerance."""

    calls: Sequence[Call]
    error: float
    tolerance: float = TOLERANCE
    eager: bool = False  # They go through autograd, and so are not captured in a graph.


Trials = dict[str, Callable[[], Trial]]


def relative_error(result: Tensor, exact: Tensor) -> float:
    """Infinite for a NaN. Against all zeros it is the root mean square."""
    size = float(exact.norm()) or math.sqrt(max(exact.numel(), 1))
    error = float((result.detach().double() - exact).norm()) / size
    return math.inf if math.isnan(error) else error


def all_finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` indices, evenly from the first to the last."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most)})


def visible(load: Attention, rows: Tensor, queries: int, keys: int) -> Tensor:
    """[rows, keys]: the causal mask and the window, for these rows of a sequence."""
    positions = rows[:, None] + (keys - queries)
    columns = torch.arange(keys, device=rows.device)
    return (columns <= positions) & (columns > positions - (load.window or keys))


def _attend(load: Attention, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, queries: int) -> Tensor:
    """`q` is [heads, rows, dim]; `k` and `v` are [keys, dim], of the one KV head."""
    scores = q @ k.T / math.sqrt(load.dim)
    if load.causal:
        scores = scores.masked_fill(~visible(load, rows, queries, len(k)), -math.inf)
    return scores.softmax(-1) @ v


class Outputs:
    """The first, the last and a random row of the first, the last and a random sequence."""

    def __init__(self, batch: Batch) -> None:
        self._load = batch.load
        self._exact: dict[int, Tensor] = {}
        chooser = random.Random(0)

        def sample(count: int) -> list[int]:
            return sorted({0, count - 1, chooser.randrange(count)})

        with torch.no_grad():
            for sequence in sample(batch.load.batch):
                rows = sample(batch.queries[sequence])
                start = int(batch.query_offsets[sequence])
                for row, exact in zip(rows, self._rows(batch, sequence, rows), strict=True):
                    self._exact[start + row] = exact

    def error(self, out: Tensor) -> float:
        """Of the first layer's output: the worst row's, or infinite if any value is not finite."""
        load = self._load
        out = out.detach().reshape(load.total_queries, load.heads, load.value_dim)
        if not out.isfinite().all():
            return math.inf
        return max(relative_error(out[row], exact) for row, exact in self._exact.items())

    @staticmethod
    def _rows(batch: Batch, sequence: int, rows: list[int]) -> Tensor:
        load, layer = batch.load, batch.layers[0]
        start, queries = int(batch.query_offsets[sequence]), batch.queries[sequence]
        q = torch.stack([layer.q[start + row].double() for row in rows], dim=1)
        indices, groups = batch.integers(rows), []
        for head, group in enumerate(q.chunk(load.kv_heads)):
            caches = (cache[..., head : head + 1, :] for cache in (layer.k, layer.v))
            k, v = (batch.read(cache, layer.table, sequence)[0, :, 0].double() for cache in caches)
            groups.append(_attend(load, group, k, v, indices, queries))
        return torch.cat(groups).transpose(0, 1)


class Gradients:
    """All of the longest sequence, on the first KV head and its query heads."""

    def __init__(self, batch: Batch) -> None:
        load = batch.load
        self.grad_out = batch.normal(load.total_queries, load.heads, load.value_dim)
        sequence = batch.keys.index(load.max_keys)
        queries, keys = (
            slice(*offsets[sequence : sequence + 2].tolist())
            for offsets in (batch.query_offsets, batch.key_offsets)
        )
        group = slice(load.heads // load.kv_heads)
        self._parts: list[tuple[slice, slice | int]] = [(queries, group), (keys, 0), (keys, 0)]

        q, k, v = (x.double().requires_grad_() for x in self._sample(batch.layers[0][:3]))
        grad_out = self.grad_out[queries, group].double()
        step = max(1, SCORES_AT_ONCE // (len(k) * group.stop))
        for rows in torch.arange(len(q), device=batch.device).split(step):
            out = _attend(load, q[rows].transpose(0, 1), k, v, rows, len(q))
            out.backward(grad_out[rows].transpose(0, 1))
        self._exact = [x.grad for x in (q, k, v) if x.grad is not None]

    def error(self, gradients: Sequence[Tensor]) -> float:
        """The worst of those of `q`, `k` and `v`, or infinite if any value is not finite."""
        if not all_finite(*gradients):
            return math.inf
        pairs = zip(self._sample(gradients), self._exact, strict=True)
        return max(relative_error(result, exact) for result, exact in pairs)

    def _sample(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.detach()[part] for x, part in zip(tensors, self._parts, strict=True)]
