"""What the tests of custom masks, ALiBi and dropout share."""

from collections.abc import Iterable
from typing import Any

import pytest
import torch
from torch import Tensor

import pagewarp
from support.masks import MaskSpec

Options = dict[str, Any]
Widths = tuple[int, int]

WIDTHS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]
MAIN_WIDTHS = [(64, 64), (128, 128), (256, 256)]
SHORT = ((131, 131), (0, 9), (5, 0), (33, 150))
RAGGED = ((131, 131), (0, 9), (5, 0), (1, 70), (97, 270), (150, 66))
# Three blocks of queries and four of keys, with a part of one more of each.
BLOCKS = ((400, 530),)

FEATURES: dict[str, Options] = {
    "intervals": {"mask": MaskSpec(varies="batch")},
    "bitmaps": {"mask": MaskSpec("all", bitmaps="")},
    "alibi": {"alibi": "entries"},
    "dropout": {"dropout": 0.3},
    "all": {"mask": MaskSpec(varies="batch head", bitmaps=""), "alibi": "heads", "dropout": 0.1},
}
EVERY = FEATURES["all"]
each_feature = pytest.mark.parametrize("feature", FEATURES)

# For about 2,000 tokens.
LONG_FEATURES = FEATURES | {
    "documents": {"mask": MaskSpec("documents", 6)},
    "tiles": {"mask": MaskSpec("tiles", 3)},  # Neighbouring tiles need different blocks.
    "tiles-by-head": {"mask": MaskSpec("tiles", 2, varies="head")},
    "empty-rows": {"mask": MaskSpec("all", empty_rows=((0, 130), (700, 1100), (1900, 2100)))},
}

# For `BLOCKS`.
MASKS = {
    "everything": MaskSpec("all"),
    "nothing": MaskSpec("runs", runs=((7, 7),)),
    **{f"{n}-intervals": MaskSpec("random", n) for n in (1, 2, 3, 4, 5, 8, 15, 16)},
    "16-stripes": MaskSpec("stripes", 16),
    "tiles": MaskSpec("tiles", 2),
    "documents": MaskSpec("documents", 5),
    "bitmaps": MaskSpec("all", bitmaps=""),
    "bitmaps-and-intervals": MaskSpec("tiles", 3, bitmaps=""),
    "first-keys-unseen": MaskSpec("runs", runs=((260, 530),), fray=3),
    "middle-keys-unseen": MaskSpec("runs", runs=((0, 100), (400, 530)), fray=20),
    "last-keys-unseen": MaskSpec("runs", runs=((0, 130),), fray=3),
    "whole-blocks": MaskSpec("runs", runs=((384, 512), (128, 256))),
    "block-edges": MaskSpec("runs", runs=((127, 129), (255, 385), (511, 513))),
    "one-key-short-of-whole-blocks": MaskSpec("runs", runs=((0, 191), (192, 530))),
    "touching-intervals": MaskSpec("runs", runs=((70, 530), (0, 70), (60, 300))),
    "scattered-unseen-keys": MaskSpec("runs", runs=tuple((n, n + 31) for n in range(0, 528, 33))),
    "first-rows-empty": MaskSpec("all", empty_rows=((0, 200),)),
    "middle-rows-empty": MaskSpec("documents", 3, empty_rows=((120, 390),)),
    "last-rows-empty": MaskSpec("all", empty_rows=((191, 400),)),
    "single-rows-empty": MaskSpec("all", empty_rows=((0, 1), (63, 64), (128, 129), (399, 400))),
    "one-row-alone": MaskSpec("all", empty_rows=((0, 257), (258, 400))),
    "without-seen": MaskSpec("tiles", 2, seen=False),
}

SHARING = {
    "shared": MaskSpec(),
    "by-batch": MaskSpec(varies="batch"),
    "by-head": MaskSpec(varies="head"),
    "by-batch-and-head": MaskSpec("tiles", varies="batch head"),
    "by-token": MaskSpec("documents", 3, varies="token"),
    "blocks-by-batch": MaskSpec("all", bitmaps="batch"),
    "blocks-by-head": MaskSpec("all", bitmaps="head"),
    "blocks-by-head-intervals-by-batch": MaskSpec(varies="batch", bitmaps="head"),
    "slices": MaskSpec(varies="batch head", bitmaps="batch head", gaps=True),
    "made-for-more-keys": MaskSpec(bitmaps="", longer=200),
}

# Those of the call that go with a custom mask, ALiBi and dropout, in both passes.
COMPANY: dict[str, Options] = {
    "causal": {"causal": True},
    "sliding": {"causal": True, "window": (70, -1)},
    "window": {"window": (45, 17)},
    "chunk": {"chunk": 100},
    "softcap": {"softcap": 5.0, "scale": 0.3},
    "negative-scale": {"scale": -0.1},
    "zero-scale": {"scale": 0.0},
    "sinks": {"sinks": "float32"},
    "left-pad": {"left_pad": 21, "spare": 3},
    "dense": {"queries": "dense", "keys": "dense", "spare": 2, "left_pad": 5},
    "head-major": {"strides": "head_major", "spare": 1},
}


def each_width(widths: Iterable[Widths] = WIDTHS) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("widths", widths, ids=lambda pair: f"{pair[0]}/{pair[1]}")


def each_kernel(widths: Iterable[Widths] = WIDTHS) -> pytest.MarkDecorator:
    """Gives `backend` and `widths`. The CPU has one loop for all widths, and takes the first."""
    pairs = [("cuda", pair, pytest.mark.gpu) for pair in widths]
    cases = [
        pytest.param(backend, pair, id=f"{backend}-{pair[0]}/{pair[1]}", marks=marks)
        for backend, pair, marks in [("cpu", pairs[0][1], ()), *pairs]
    ]
    return pytest.mark.parametrize(("backend", "widths"), cases)


class Probe:
    """Reads each pass's weights off its results. With q = 0, a row's are all equal or 0."""

    def __init__(self, shape: tuple[int, int, int, int], group: int, width: int, device: str):
        """`shape` is that of the weights: [batch, heads, queries, keys]."""
        batch, heads, queries, keys = shape
        self.group, self.width = group, width
        self.q = torch.zeros(batch, queries, heads, width, dtype=torch.bfloat16, device=device)
        self.k = self.q.new_ones(batch, keys, heads // group, width)

    def forward(self, **options: Any) -> Tensor:
        """Whether each weight is not 0, from values that are some columns of the identity."""
        parts = [pagewarp.attention(self.q, self.k, v, **options) for v in self._columns(self.k)]
        return torch.cat(parts, -1)[..., : self.k.shape[1]].transpose(1, 2) != 0

    def backward(self, **options: Any) -> Tensor:
        """The same from the values' gradient, for one head of each group at a time."""
        v = self.k.clone().requires_grad_()
        out = pagewarp.attention(self.q, self.k, v, **options)
        members = torch.arange(self.q.shape[2], device=v.device)[:, None] % self.group
        by_member = []
        for member in range(self.group):
            incoming = (x * (members == member) for x in self._columns(self.q))
            parts = [torch.autograd.grad(out, v, x, retain_graph=True)[0] for x in incoming]
            by_member.append(torch.cat(parts, -1)[..., : self.q.shape[1]])
        return torch.stack(by_member, 3).flatten(2, 3).permute(0, 2, 3, 1) != 0

    def _columns(self, like: Tensor) -> list[Tensor]:
        tokens = like.shape[1]
        identity = torch.eye(tokens, tokens + -tokens % self.width).to(like)
        return [x[:, None].expand_as(like).contiguous() for x in identity.split(self.width, 1)]


def assert_same_pattern(actual: Tensor, expected: Tensor) -> None:
    wrong = (actual != expected).nonzero()
    assert not len(wrong), (
        f"{len(wrong)} of {actual.numel()} (entry, head, query, key) differ, "
        f"{int((actual & ~expected).sum())} of them by a weight that should be 0: "
        f"{wrong[:6].tolist()}, all within {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}"
    )
