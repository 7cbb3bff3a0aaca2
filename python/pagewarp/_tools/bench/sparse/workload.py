"""A sparse workload: its line in a file, and the work that it takes."""

from dataclasses import dataclass

from pagewarp._tools.bench.json_fields import Fields, check_keys, expect
from pagewarp._tools.bench.line_fields import LABEL_KEYS, check_batch, choice, integer, sequences
from pagewarp._tools.bench.workloads import LATENT_WIDTHS, Ragged, copies_past_l2, listed

KEYS = "seqs", "top", "heads", "dim", "format", "window", "ratio"
PAGE = 64
VALUE_DIM = LATENT_WIDTHS[1]
PLAIN = "bfloat16"
WIDTHS = {PLAIN: LATENT_WIDTHS, "ds-v3.2": (576,), "ds-v4": (512,)}
RECORD_BYTES = {"ds-v3.2": 656, "ds-v4": 584}
MOST_LISTED = 2**15  # The library's limit.


@dataclass(frozen=True, kw_only=True)
class Sparse(Ragged):
    """With a window, a row sees a sink, its last keys, and `top` of those compressed by `ratio`."""

    top: int
    heads: int
    dim: int
    format: str
    window: int
    ratio: int

    @property
    def flops(self) -> int:
        """As if every row saw as many keys as its sequence's last."""
        pairs = sum(n * queries * self._listed(keys, 1) for n, queries, keys in self.seqs)
        return 2 * pairs * self.heads * (self.dim + VALUE_DIM)

    @property
    def bytes(self) -> int:
        """As if a sequence's rows shared as few keys as they can."""
        return self._bytes_with(sum(n * self._listed(keys, q) for n, q, keys in self.seqs))

    @property
    def layers(self) -> int:
        return copies_past_l2(self.bytes)

    @property
    def footprint(self) -> int:
        """With what it takes to draw a cache, to select the keys, and to check a row."""
        recent = self.total_queries + self.batch * (self.window + PAGE) if self.window else 0
        slots = self.total_keys // self.ratio + self.batch * PAGE + recent
        count = self.top + self.window
        selecting = 24 * self.total_queries * (self.max_keys // self.ratio + count)
        check = 24 * (self.dim + self.heads) * (count + self.dim)
        return self.layers * self._bytes_with(slots) + 4 * slots * self.dim + selecting + check

    def describe(self) -> str:
        parts = [self.describe_batch(), f"top {self.top}", f"heads {self.heads}", f"dim {self.dim}"]
        options = {f"window {self.window}": self.window, f"ratio {self.ratio}": self.ratio > 1}
        return listed(parts, options | {self.format: self.format != PLAIN})

    def _listed(self, keys: int, rows: int) -> int:
        recent = min(keys, self.window + rows - 1) if self.window else 0
        return min(keys // self.ratio, rows * self.top) + recent

    def _bytes_with(self, keys: int) -> int:
        row = 2 * self.heads * (self.dim + VALUE_DIM) + 4 * (self.top + self.window)
        return keys * RECORD_BYTES.get(self.format, 2 * self.dim) + self.total_queries * row


def parse(name: str, suite: str, fields: Fields) -> Sparse:
    check_keys(fields, "sparse attention", LABEL_KEYS + KEYS, required=KEYS[:3])
    format = choice("format", fields.get("format", PLAIN), WIDTHS)
    top = integer("top", fields["top"], most=MOST_LISTED)
    load = Sparse(
        sequences(fields["seqs"]),
        name,
        suite,
        top=top,
        heads=integer("heads", fields["heads"]),
        dim=integer("dim", fields.get("dim", WIDTHS[format][0])),
        format=format,
        window=integer("window", fields.get("window", 0), least=0, most=MOST_LISTED - top),
        ratio=integer("ratio", fields.get("ratio", 1)),
    )
    widths = " or ".join(map(str, WIDTHS[format]))
    expect(load.dim in WIDTHS[format], "dim", load.dim, f"{widths} in {format}")
    expect(load.window or load.ratio == 1, "ratio", load.ratio, "1 without a window")
    check_batch(load, load.heads)
    return load
