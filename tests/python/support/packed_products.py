"""Grouped products by packed weights for tests, and their float64 reference."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import pagewarp
from support.experts import MOST_STREAMED, STREAMING_ROUTES, Stored, row_errors, runs, through_fp8
from support.memory import GUARD, Guarded, int32, randn
from support.products import gates_and_ups, sums

# The groups' sizes in each of the GPU's regimes. Some take several tiles, and some none.
SIZES = {"streaming": (3, 0, 17, 1, 8), "tiled": (37, 0, 130, 1, 259)}


@dataclass
class PackedProduct:
    """The arguments of a call, with the weights not yet packed."""

    a: torch.Tensor
    stored: Stored
    offs: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None

    def arguments(self):
        interleaved = self.activation == "swiglu_interleaved"
        given = vars(self) | {
            "b": pagewarp.pack_experts(**vars(self.stored), interleaved=interleaved)
        }
        del given["stored"]
        return given

    def run(self, **changes):
        return pagewarp.grouped_mm(**self.arguments() | changes)

    def blank_out(self, guard=GUARD):
        """NaN in it, between its rows and around it."""
        width = self.stored.data.shape[1] // (2 if self.activation else 1)
        return Guarded((len(self.a), width), self.a.device, style="gaps", guard=guard)

    def in_pytorch(self, a, dtype):
        """With the weights, the sums and the activation in `dtype`."""
        weights = self.stored.values().to(dtype)
        values = sums(a, weights.mT, self.offs.tolist(), self.bias).to(dtype)
        if self.activation is None:
            return values
        gates, ups = gates_and_ups(values, self.activation, -1)
        return F.silu(gates) * ups

    def assert_right(self, got):
        """By the layer's rule. A row that should be 0 must be exactly that."""
        want = self.in_pytorch(self.a, torch.float64)
        assert (got.shape, got.dtype) == (want.shape, torch.bfloat16)
        is_tiled = len(self.a) > min(STREAMING_ROUTES * len(self.offs), MOST_STREAMED)
        if self.a.is_cuda and self.stored.format == "fp8-block" and is_tiled:
            factor, peer = 1.5, self.in_pytorch(through_fp8(self.a), torch.float64).bfloat16()
        else:
            factor, peer = 2, self.in_pytorch(self.a, torch.bfloat16)
        errors, allowed = row_errors(got, want, peer, factor)
        if bad := (~(errors <= allowed)).nonzero().flatten().tolist():
            row = bad[0]
            far = ~((got - want)[row].abs() <= 2 * allowed[row] * want[row].abs().max())
            pytest.fail(
                f"rows {runs(bad)} are off, under offsets {self.offs.tolist()[:12]}\n"
                f"row {row} has relative error {errors[row]:.3g}; allowed {allowed[row]:.3g}\n"
                f"its columns far off: {runs(far.nonzero().flatten().tolist())} of {len(far)}",
                pytrace=False,
            )

    def check(self, guard=GUARD):
        out = self.blank_out(guard)
        assert self.run(out=out.tensor) is out.tensor
        self.assert_right(out.tensor)
        out.assert_intact()
        return out.tensor


def random_product(
    device, format, sizes=SIZES["streaming"], *, features=288, depth=160, tail=5, bias=None,
    activation=None, guard=GUARD,
):  # fmt: skip
    """`bias` is its type. `a` has NaN around it, between its rows and past the last offset."""
    rows = sum(sizes)
    a = Guarded((rows + tail, depth), device, style="gaps", guard=guard).tensor
    a[:rows] = randn(rows, depth, device=device)
    return PackedProduct(
        a,
        Stored.random(format, (len(sizes), features, depth), a.dtype, 1, seed=1).to(device),
        int32([*itertools.accumulate(sizes)], device),
        bias and randn(len(sizes), features, device=device, dtype=bias, seed=2) / 2,
        activation,
    )
