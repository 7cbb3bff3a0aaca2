"""An indexer's workload: its line in a file, and the work that it takes."""

from dataclasses import dataclass

from pagewarp._tools.bench.json_fields import Fields, check_keys
from pagewarp._tools.bench.line_fields import LABEL_KEYS, check_batch, integer, sequences
from pagewarp._tools.bench.sparse.workload import PAGE
from pagewarp._tools.bench.workloads import Ragged, copies_past_l2

KEYS = "seqs", "top", "heads"
DIM = 128
RECORD_BYTES = DIM + 4  # The codes, and a scale.
MOST_TOP, MOST_HEADS = 8192, 256  # The library's limits.


@dataclass(frozen=True, kw_only=True)
class Indexer(Ragged):
    top: int
    heads: int

    @property
    def flops(self) -> int:
        twice_the_pairs = sum(n * q * (2 * keys - q + 1) for n, q, keys in self.seqs)
        return twice_the_pairs * self.heads * DIM

    @property
    def bytes(self) -> int:
        records = self.total_keys + self.total_queries * self.heads
        return records * RECORD_BYTES + 4 * self.total_queries * self.top

    @property
    def layers(self) -> int:
        return copies_past_l2(self.bytes)

    @property
    def footprint(self) -> int:
        """With what it takes to draw a layer, and to check a row."""
        layer = self.bytes + self.batch * (PAGE * RECORD_BYTES + 8 * self.max_keys // PAGE)
        return (self.layers + 3) * layer + 16 * self.max_keys * (DIM + self.heads)

    def describe(self) -> str:
        return f"{self.describe_batch()}, top {self.top}, heads {self.heads}"


def parse(name: str, suite: str, fields: Fields) -> Indexer:
    check_keys(fields, "an indexer", LABEL_KEYS + KEYS, required=KEYS)
    top = integer("top", fields["top"], most=MOST_TOP)
    heads = integer("heads", fields["heads"], most=MOST_HEADS)
    load = Indexer(sequences(fields["seqs"]), name, suite, top=top, heads=heads)
    check_batch(load, heads)
    return load
