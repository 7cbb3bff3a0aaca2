"""What a workload is, and the work that attention and a grouped product take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "e4m3": torch.float8_e4m3fn}
LATENT_WIDTHS = 576, 512

ROTATED_BYTES = 300_000_000  # Six times an H100's L2.
MOST_LAYERS = 32


class Workload(Protocol):
    """One line of a workload file. It holds no tensor, so it can be judged before it is run."""

    @property
    def name(self) -> str: ...

    @property
    def suite(self) -> str: ...

    @property
    def flops(self) -> int: ...

    @property
    def bytes(self) -> int: ...

    @property
    def footprint(self) -> int: ...

    def describe(self) -> str: ...


def copies_past_l2(size: int) -> int:
    """How many sets of inputs the calls rotate through, so that no cache holds them."""
    return min(MOST_LAYERS, math.ceil(ROTATED_BYTES / size))


def listed(parts: list[str], options: Mapping[str, object]) -> str:
    """A description: the parts, and then the options that apply."""
    return ", ".join([*parts, *(text for text, applies in options.items() if applies)])


class Sequences(NamedTuple):
    """A run of sequences of one shape."""

    repeats: int
    queries: int
    keys: int


@dataclass(frozen=True)
class Ragged:
    """A workload over a batch of sequences."""

    seqs: tuple[Sequences, ...]
    name: str = ""
    suite: str = "custom"

    @property
    def uniform(self) -> bool:
        return len({(run.queries, run.keys) for run in self.seqs}) == 1

    @property
    def batch(self) -> int:
        return sum(run.repeats for run in self.seqs)

    @property
    def total_queries(self) -> int:
        return sum(run.repeats * run.queries for run in self.seqs)

    @property
    def total_keys(self) -> int:
        return sum(run.repeats * run.keys for run in self.seqs)

    @property
    def max_queries(self) -> int:
        return max(run.queries for run in self.seqs)

    @property
    def max_keys(self) -> int:
        return max(run.keys for run in self.seqs)

    def describe_batch(self) -> str:
        if self.uniform:
            return f"{self.batch} x {self.max_queries} over {self.max_keys} keys"
        return f"{self.batch} sequences, {self.total_queries} over {self.total_keys} keys"


@dataclass(frozen=True)
class Attention(Ragged):
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    value_dim: int = 128
    page: int = 0  # 0 is no paging.
    causal: bool = True
    window: int = 0  # How many keys a query sees, its own included. 0 is all.
    shared: int = 0  # How many keys at the start of every sequence lie in the same pages.
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False
    wide_queries: bool = False  # pagewarp must take bfloat16 queries over the FP8 cache.
    apart: bool = False  # Another kernel runs before each call.

    @property
    def latent(self) -> bool:
        return (self.dim, self.value_dim) == LATENT_WIDTHS

    @property
    def fp8(self) -> bool:
        return self.dtype == torch.float8_e4m3fn

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.fp8 else self.dtype

    @property
    def flops(self) -> int:
        """Over the pairs that the mask leaves. A backward pass has five products for two."""
        pairs = sum(run.repeats * self._pairs(run) for run in self.seqs)
        return (5 if self.backward else 2) * pairs * self.heads * (self.dim + self.value_dim)

    @property
    def bytes(self) -> int:
        """What a forward pass must read and write."""
        if self.window:
            keys = sum(n * min(keys, self.window + queries - 1) for n, queries, keys in self.seqs)
        else:
            keys = self.total_keys - self.shared * (self.batch - 1)
        return self._bytes_with(keys)

    @property
    def layers(self) -> int:
        return 1 if self.backward else copies_past_l2(self.bytes)

    @property
    def footprint(self) -> int:
        """The least memory that a run needs, in bytes."""
        slots, table = self.total_keys, 0
        if self.page:
            slots = self.page * sum(run.repeats * self.pages(run.keys) for run in self.seqs)
            table = 4 * self.batch * self.pages(self.max_keys)
        return (2 if self.backward else self.layers) * (self._bytes_with(slots) + table)

    def pages(self, keys: int) -> int:
        return -(-keys // self.page)

    def describe(self) -> str:
        widths = self.dim if self.dim == self.value_dim else f"{self.dim}/{self.value_dim}"
        options = {
            f"page {self.page}": self.page,
            f"window {self.window}": self.window,
            f"{self.shared} shared": self.shared,
            "not causal": not self.causal,
            "float16": self.dtype == torch.float16,
            "e4m3": self.fp8,
            "bfloat16 queries": self.wide_queries,
            "backward": self.backward,
            "after another kernel": self.apart,
        }
        heads = f"heads {self.heads}/{self.kv_heads}"
        return listed([self.describe_batch(), heads, f"dim {widths}"], options)

    def _pairs(self, run: Sequences) -> int:
        if not self.causal:
            return run.queries * run.keys

        def among_first(positions: int) -> int:
            rising = min(positions, self.window or positions)
            return rising * (rising + 1) // 2 + (positions - rising) * rising

        return among_first(run.keys) - among_first(run.keys - run.queries)

    def _bytes_with(self, keys: int) -> int:
        rows = self.total_queries * self.heads
        cached = keys * self.kv_heads * (self.dim + (0 if self.latent else self.value_dim))
        written = self.out_dtype.itemsize * rows * self.value_dim
        return self.dtype.itemsize * (cached + rows * self.dim) + written


@dataclass(frozen=True)
class Product:
    """`rows` tokens meet `groups` weights of [n, k]: forward if ragged in "m", and in "k" as the
    gradient of the weights."""

    name: str
    suite: str
    groups: int
    rows: int
    n: int
    k: int
    ragged: str

    @property
    def sizes(self) -> list[int]:
        """Shuffled, and falling off as one over the square root of their rank."""
        unit = 8 if self.ragged == "k" else 1  # PyTorch needs aligned groups on the reduced axis.
        shares = [1 / math.sqrt(1 + 37 * group % self.groups) for group in range(self.groups)]
        whole = sum(shares)
        sizes = [unit * int(self.rows // unit * share / whole) for share in shares]
        sizes[0] += self.rows - sum(sizes)
        return sizes

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def bytes(self) -> int:
        return self._bytes_with(sum(size > 0 for size in self.sizes))

    @property
    def footprint(self) -> int:
        return self._bytes_with(self.groups)

    def describe(self) -> str:
        weights = f"{self.groups} groups of {self.n} x {self.k}"
        return f"{self.rows} rows, {weights}, ragged {self.ragged}"

    def _bytes_with(self, weights: int) -> int:
        return 2 * (self.rows * (self.n + self.k) + weights * self.n * self.k)
