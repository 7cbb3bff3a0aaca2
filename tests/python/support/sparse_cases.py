"""Calls of `pagewarp.sparse_attention`, checked against plain attention over the gathered keys.

Every slot that no row selects holds NaN.
"""

import random
from dataclasses import dataclass

import torch

import pagewarp
from support.memory import Guarded, int32, randn, same_bits
from support.records import latent_cache
from support.reference import Expected, as_rows, expect

NO_KEYS = -1, -2, -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Keys:
    """A cache, and how many of its keys each row selects."""

    selected: tuple
    top: int = 200
    pages: int = 5
    page_size: int = 64
    # "last": -1 follows a row's keys. "anywhere": entries that name no key lie among them.
    # "counts": a count ends the list, and the rest names slots that hold NaN.
    unused: str = "last"

    def draw(self, rng):
        """Each row's keys, and its list. The first slot is never selected."""
        slots = self.pages * self.page_size
        chosen = [rng.sample(range(1, slots), count) for count in self.selected]
        lists = []
        for keys in chosen:
            entries = [*keys]
            for _ in range(self.top - len(keys)):
                if self.unused == "anywhere":
                    entries.insert(rng.randint(0, len(entries)), rng.choice((*NO_KEYS, slots)))
                else:
                    entries.append({"last": -1, "counts": 0}[self.unused])
            lists.append(entries)
        return chosen, lists


class SparseCall:
    def __init__(
        self, device, keys, extra=None, *, form=None, width=576, heads=16, dtype=torch.bfloat16,
        sinks=None, scale=None, strides="compact", seed=0,
    ):  # fmt: skip
        self.device, self.dtype, self.strides, self.sources = device, dtype, strides, []
        rng, rows = random.Random(seed), len(keys.selected)
        q = Guarded((rows, heads, width), device, dtype, strides).tensor
        q.copy_(randn(*q.shape, device=device, dtype=dtype, seed=seed + 7))
        self.arguments = {"q": q, "cache_format": form, "scale": scale}
        if sinks:
            self.arguments["sinks"] = 3 + randn(heads, device=device, dtype=sinks, seed=seed + 8)
        for prefix, source in ("", keys), ("extra_", extra):
            if source is not None:
                self._pass_keys(prefix, source, *source.draw(rng), seed + 2 * len(self.sources))

    def _pass_keys(self, prefix, source, chosen, lists, seed):
        gaps, width = self.strides == "gaps", self.arguments["q"].shape[-1]
        live = torch.tensor([slot for keys in chosen for slot in keys], dtype=torch.long)
        cache, values = latent_cache(
            self.arguments["cache_format"], width, source.pages, source.page_size, live,
            self.device, dtype=self.dtype, gap=48 * gaps, seed=seed,
        )  # fmt: skip
        self.sources.append([values[keys] for keys in chosen])
        wider = int32([[0] * gaps + row for row in lists], self.device)
        slots = wider.view(len(lists), gaps + source.top)[:, int(gaps) :]
        self.arguments |= {f"{prefix}cache": cache, f"{prefix}slots": slots}
        if source.unused == "counts":
            self.arguments[f"{prefix}counts"] = int32(source.selected, self.device)

    def run(self, **changes):
        return pagewarp.sparse_attention(**self.arguments | changes)

    def expected(self):
        options = {name: self.arguments.get(name) for name in ("scale", "sinks")}
        parts = []
        for q, *keys in zip(self.arguments["q"], *self.sources, strict=True):
            k = torch.cat(keys)[:, None]
            parts.append(expect(q[None].double(), k, k[..., :512], dtype=self.dtype, **options))
        return Expected.join(parts)

    def check(self):
        """Right, within its buffer, and repeatable. Returns the results."""
        shape = *self.arguments["q"].shape[:2], 512
        guarded = Guarded(shape, self.device, self.dtype, self.strides)
        out, lse = self.run(out=guarded.tensor, return_lse=True)
        assert out is guarded.tensor
        self.expected().check(*as_rows(out, lse))
        guarded.assert_intact()
        assert same_bits(self.run(), out), "a second call, without the LSE, gave other bits"
        return out, lse
