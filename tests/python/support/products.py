"""Grouped products for tests: their operands, a float64 reference, and the comparison.

Operands hold small integers, so every sum is exact and a result has one right value. All that a
call must not read, and all of `out`, holds NaN.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch

import pagewarp
from support.memory import GUARD, Guarded, int32, small_integers

FORMS = ("ragged-m", "ragged-k", "ragged-n", "batched")
# Of a, b and out: r for row-major and c for column-major.
ORDERS = ["".join(order) for order in itertools.product("rc", repeat=3)]
FLOAT32_EPS = torch.finfo(torch.float32).eps

EPILOGUES = {
    "bias": {"bias": "as_a"},
    "float32-bias": {"bias": "float32"},
    "float32-out": {"float32_out": True},
    "accumulate": {"accumulate": True},
    "float32-all": {"bias": "float32", "float32_out": True, "accumulate": True},
    "swiglu": {"activation": "swiglu"},
    "interleaved": {"activation": "swiglu_interleaved", "bias": "as_a"},
    "swiglu-all": {"activation": "swiglu", "bias": "as_a", "float32_out": True, "accumulate": True},
}

# Of four groups in an axis of 74, with what validation says of them.
BAD_OFFSETS = {
    "falling": ([40, 10, 50, 60], r"offs\[1\] is 10; expected at least 40"),
    "negative": ([-1, 10, 50, 60], r"offs\[0\] is -1; expected 0 or more"),
    "just-past": ([10, 20, 30, 75], r"offs\[3\] is 75; expected at most 74, the \w+ of [ab]"),
    "zigzag": ([74, 0, 74, 0], r"offs\[1\] is 0; expected at least 74"),
    "extremes": ([2**31 - 1, -(2**31), 2**31 - 1, 5], r"offs\[0\] is 2147483647; expected at most"),
}


@dataclass(frozen=True)
class Product:
    """Tokens are the rows of a and features the columns of b, except that ragged N swaps them."""

    form: str
    tokens: tuple[int, ...]  # Of each group. Where they are not ragged, all have the first's.
    features: int
    depth: int | tuple[int, ...]  # For ragged K, it may be that of each group.
    tail: int = 0  # Past the last offset.
    orders: str = "rcr"
    gaps: bool = False  # After every line and matrix, beyond what alignment asks.
    bias: str | None = None
    activation: str | None = None
    float32_out: bool = False
    accumulate: bool = False
    sm_margin: int = 0
    guard: int = GUARD
    seed: int = 0

    def sizes(self):
        """Of the groups along the ragged axis."""
        if self.form != "ragged-k":
            return self.tokens
        if isinstance(self.depth, tuple):
            return self.depth
        # Unaligned edges, around the given depth.
        return tuple(self.depth + 3 * i if n else 0 for i, n in enumerate(self.tokens))

    def shapes(self):
        """Of a and b."""
        groups, ragged = len(self.sizes()), sum(self.sizes()) + self.tail
        if self.form == "ragged-m":
            return (ragged, self.depth), (groups, self.depth, self.features)
        if self.form == "ragged-n":
            return (groups, self.features, self.depth), (self.depth, ragged)
        if self.form == "ragged-k":
            return (self.tokens[0], ragged), (ragged, self.features)
        return (groups, self.tokens[0], self.depth), (groups, self.depth, self.features)

    def but(self, **changes):
        return replace(self, **changes)


# One for each of the GPU's tile configurations. The features make an odd number of tiles.
TILINGS = {
    "narrow": Product("ragged-m", (5, 0, 16, 1, 9, 3), 272, 200, tail=3),
    "shallow": Product("ragged-m", (301, 0, 77, 130), 272, 328, tail=21),
    "deep": Product("ragged-m", (270, 43, 99), 272, 6152, tail=21),
}
SMALL = Product("ragged-m", (19, 0, 1, 42, 7), 48, 72, tail=5)


def matrices(shape, order, device, dtype, gaps=False, guard=GUARD):
    """Aligned matrices full of NaN."""
    lines, line = shape[-2:] if order == "r" else shape[:-3:-1]
    stride = (line + 7) // 8 * 8 + 8 * gaps
    strides = [lines * stride + 24 * gaps, *((stride, 1) if order == "r" else (1, stride))]
    return Guarded(shape, device, dtype, guard=guard, strides=strides[-len(shape) :])


def sums(a, b, ends, bias=None):
    """a @ b + bias in float64, from only what each group may read. It is differentiable."""
    if a.dim() > b.dim():
        return sums(b.mT, a.mT, ends, bias).mT
    a, b = a.double(), b.double()
    if a.dim() == 3:
        return a @ b if bias is None else a @ b + bias.double()[:, None]
    sizes = [end - begin for begin, end in itertools.pairwise([0, *ends])]
    sizes.append(a.shape[0 if b.dim() == 3 else 1] - sum(sizes))
    pairs = (a.split(sizes), b) if b.dim() == 3 else (a.split(sizes, 1), b.split(sizes))
    parts = [x @ w for x, w in zip(pairs[0][:-1], pairs[1], strict=False)]
    if bias is not None:
        parts = [part + row for part, row in zip(parts, bias.double(), strict=True)]
    if b.dim() == 2:
        return torch.stack(parts)
    return torch.cat([*parts, a.new_zeros(sizes[-1], b.shape[-1])])


def gates_and_ups(values, activation, axis):
    if activation == "swiglu":
        return values.chunk(2, axis)
    return values.unflatten(axis, (values.shape[axis] // 2, 2)).unbind(axis)


def assert_equal(got, want):
    """`want` is exact, and may have more precision."""
    assert got.shape == want.shape
    assert_none(got != want.to(got.dtype), got, want)


def assert_within(got, want, bound):
    assert got.shape == want.shape
    assert_none(~((got.double() - want).abs() <= bound), got, want)


def assert_none(wrong, got, want):
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {wrong.numel()} are wrong, from {places.amin(0).tolist()} to "
            f"{places.amax(0).tolist()}: {first} is {got[first].item()}, not {want[first].item()}"
        )


class ProductCall:
    def __init__(self, case, device, dtype=torch.bfloat16, draw=small_integers):
        self.case, self.device, self.dtype = case, device, dtype
        self.out_dtype = torch.float32 if case.float32_out else dtype
        self.feature_axis = -2 if case.form == "ragged-n" else -1
        self.ends = list(itertools.accumulate(case.sizes()))
        self.offs = None if case.form == "batched" else int32(self.ends, device)
        self._seeds = itertools.count(10 * case.seed)
        self._draw = draw

        self.a, self.b = map(self._operand, case.shapes(), case.orders)
        if case.activation:
            # A power of two keeps the sums exact, and brings the gates to where silu is curved.
            depth = max(case.sizes()) if case.form == "ragged-k" else case.depth
            self.a /= 2 ** (depth.bit_length() // 2)
        self.bias = self._bias() if case.bias else None
        self._poison_unused()
        self.before = self._values(self.out_shape(), self.out_dtype) if case.accumulate else None

    def _values(self, shape, dtype):
        return self._draw(*shape, device=self.device, dtype=dtype, seed=next(self._seeds))

    def _blank(self, shape, order, dtype):
        return matrices(shape, order, self.device, dtype, self.case.gaps, self.case.guard)

    def _operand(self, shape, order):
        return self._blank(shape, order, self.dtype).tensor.copy_(self._values(shape, self.dtype))

    def _bias(self):
        shape = len(self.ends), self.case.features
        dtype = torch.float32 if self.case.bias == "float32" else self.dtype
        style = "gaps" if self.case.gaps else "compact"
        bias = Guarded(shape, self.device, dtype, style, self.case.guard).tensor
        # No 16-bit type could hold the sum.
        return bias.copy_(self._values(shape, dtype) + (2**-11 if dtype == torch.float32 else 0))

    def _poison_unused(self):
        form, end = self.case.form, sum(self.case.sizes())
        if form == "ragged-k":
            self.a[:, end:] = self.b[end:] = math.nan
        elif form != "batched":
            inputs, weights = (self.a, self.b) if form == "ragged-m" else (self.b.mT, self.a)
            empty = [group for group, size in enumerate(self.case.tokens) if size == 0]
            inputs[end:] = weights[empty] = math.nan
            if self.bias is not None:
                self.bias[empty] = math.nan

    def out_shape(self):
        shape = [self.a.shape[-2], self.b.shape[-1]]
        shape[self.feature_axis] //= 2 if self.case.activation else 1
        return (len(self.ends), *shape) if self.a.dim() == self.b.dim() else tuple(shape)

    def blank_out(self):
        """NaN, or what a call is to add to."""
        out = self._blank(self.out_shape(), self.case.orders[2], self.out_dtype)
        if self.before is not None:
            out.tensor.copy_(self.before)
        return out

    def arguments(self):
        options = {name: getattr(self.case, name) for name in ("activation", "sm_margin")}
        tensors = {"a": self.a, "b": self.b, "offs": self.offs, "bias": self.bias}
        return tensors | options | {"out_dtype": self.out_dtype, "accumulate": self.case.accumulate}

    def run(self, **changes):
        return pagewarp.grouped_mm(**self.arguments() | changes)

    def assert_right(self, got):
        assert got.dtype == self.out_dtype
        values = sums(self.a, self.b, self.ends, self.bias)
        before = 0 if self.before is None else self.before.double()
        if not self.case.activation:
            assert_equal(got, values + before)
            return
        gate, up = gates_and_ups(values, self.case.activation, self.feature_axis)
        gated = torch.nn.functional.silu(gate) * up
        want = gated + before
        # A few float32 operations, of which the exponential magnifies its argument's rounding,
        # and then one rounding to the output's type.
        float32_error = FLOAT32_EPS * ((8 + 2 * gate.abs()) * gated.abs() + want.abs())
        out = torch.finfo(self.out_dtype)
        assert_within(got, want, float32_error + out.eps / 2 * want.abs().clamp(min=out.tiny))

    def check(self):
        out = self.blank_out()
        assert self.run(out=out.tensor) is out.tensor
        self.assert_right(out.tensor)
        out.assert_intact()
        return out.tensor


def check(case, device, dtype=torch.bfloat16):
    return ProductCall(case, device, dtype).check()
