"""A masked workload: its line in a file, and the work that it takes."""

from dataclasses import dataclass
from functools import cached_property

import torch

from pagewarp._tools.bench.json_fields import Fields, check_keys, expect
from pagewarp._tools.bench.line_fields import LABEL_KEYS, choice, flag, integer, multiple, pair
from pagewarp._tools.bench.masks.patterns import PATTERNS, MaskMod, seen
from pagewarp._tools.bench.workloads import listed

KEYS = "mask", "tokens", "size", "heads", "dim", "backward"
MOST_TOKENS = 2**17  # A mask is made from every pair.
MOST_HEADS = 1024
COUNTED_ROWS = 64
CHECKED_ROWS = 256


@dataclass(frozen=True)
class Masked:
    """One sequence attends to itself."""

    name: str
    suite: str
    mask: str
    tokens: int
    size: int  # Each pattern has its own meaning for it.
    heads: int
    kv_heads: int
    dim: int
    backward: bool

    def mask_mod(self, device: str) -> MaskMod:
        return PATTERNS[self.mask](self.tokens, self.size, device)

    @property
    def unmasked_flops(self) -> int:
        return (10 if self.backward else 4) * self.tokens**2 * self.heads * self.dim

    @cached_property
    def flops(self) -> int:
        """Estimated from the share of the keys that some rows see."""
        rows = (2 * torch.arange(COUNTED_ROWS) + 1) * self.tokens // (2 * COUNTED_ROWS)
        sample = seen(self.mask_mod("cpu"), rows, self.tokens)
        return self.unmasked_flops * int(sample.count_nonzero()) // sample.numel()

    @property
    def bytes(self) -> int:
        return 4 * self.tokens * (self.heads + self.kv_heads) * self.dim

    @property
    def footprint(self) -> int:
        """With the check's float64 copies and scores, of one KV head."""
        group, rows = self.heads // self.kv_heads, min(self.tokens, CHECKED_ROWS)
        check = 32 * self.tokens * (group * rows + (group + 2) * self.dim)
        return (2 if self.backward else 1) * self.bytes + check

    def describe(self) -> str:
        heads = f"heads {self.heads}/{self.kv_heads}"
        parts = [f"{self.tokens} tokens", f"{self.mask} {self.size}", heads, f"dim {self.dim}"]
        return listed(parts, {"backward": self.backward})


def parse(name: str, suite: str, fields: Fields) -> Masked:
    check_keys(fields, "a mask", LABEL_KEYS + KEYS, required=KEYS[:3])
    mask = choice("mask", fields["mask"], PATTERNS)
    tokens = integer("tokens", fields["tokens"], most=MOST_TOKENS)
    size = integer("size", fields["size"], most=tokens)
    heads, kv_heads = pair("heads", fields.get("heads", [32, 8]))
    fits = heads <= MOST_HEADS and heads % kv_heads == 0
    expect(
        fits, "heads", [heads, kv_heads], f"up to {MOST_HEADS}, and the second to divide the first"
    )
    dim = multiple("dim", fields.get("dim", 128), 8, most=256)
    backward = flag("backward", fields.get("backward", False))
    return Masked(name, suite, mask, tokens, size, heads, kv_heads, dim, backward)
