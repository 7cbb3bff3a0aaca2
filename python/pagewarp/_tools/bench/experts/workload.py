"""An expert layer's workload: its line in a file, and the work that it takes."""

import math
from dataclasses import dataclass

from pagewarp._core.moe import MAX_EXPERTS
from pagewarp._tools.bench.json_fields import Fields, check_keys, expect
from pagewarp._tools.bench.line_fields import LABEL_KEYS, choice, flag, integer, multiple
from pagewarp._tools.bench.workloads import copies_past_l2, listed

KEYS = "tokens", "experts", "topk", "hidden", "inner", "format", "activation", "bias", "backward"
PLAIN, FP8 = "bfloat16", "fp8-block"
BITS = {PLAIN: 16, FP8: 8, "mxfp4": 4.25, "int4": 4.5}  # Of a weight, with its share of a scale.
ACTIVATIONS = "swiglu", "swiglu_oai"
MOST_FEATURES, MOST_ROUTES = 2**16, 2**24  # The library's limits.


@dataclass(frozen=True)
class Experts:
    name: str
    suite: str
    tokens: int
    experts: int
    topk: int
    hidden: int
    inner: int
    format: str
    activation: str
    bias: bool
    backward: bool  # A call is then both passes.

    @property
    def ordinary(self) -> bool:
        """Whether it is SwiGLU without biases, which every peer has."""
        return self.activation == "swiglu" and not self.bias

    @property
    def routes(self) -> int:
        return self.tokens * self.topk

    @property
    def flops(self) -> int:
        return (6 if self.backward else 2) * self.routes * self._weights

    @property
    def bytes(self) -> int:
        """Of the forward pass, with as many experts as an even routing would reach."""
        reached = self.experts * (1 - (1 - self.topk / self.experts) ** self.tokens)
        return math.ceil(reached * self._weights * BITS[self.format] / 8) + self._token_bytes

    @property
    def steps(self) -> int:
        return 1 if self.backward else copies_past_l2(self.bytes)

    @property
    def footprint(self) -> int:
        """With the routing's scores, each route's activations, and an expert in float64."""
        weights = self.experts * self._weights * (BITS[self.format] / 8 + 2)
        routes = 16 * self.tokens * self.experts + 6 * self.routes * (self.hidden + self.inner)
        check = 32 * self._weights + self.backward * 64 * self.tokens * (self.hidden + self.inner)
        return math.ceil(weights) + self.steps * self._token_bytes + routes + check

    def describe(self) -> str:
        experts = f"{self.topk} of {self.experts} experts"
        sizes = f"hidden {self.hidden}, inner {self.inner}"
        options = {
            self.format: self.format != PLAIN,
            self.activation: self.activation != "swiglu",
            "biases": self.bias,
            "both passes": self.backward,
        }
        return listed([f"{self.tokens} token{'s' * (self.tokens > 1)}", experts, sizes], options)

    @property
    def _weights(self) -> int:
        return 3 * self.hidden * self.inner

    @property
    def _token_bytes(self) -> int:
        return 4 * self.tokens * self.hidden


def parse(name: str, suite: str, fields: Fields) -> Experts:
    check_keys(fields, "an expert layer", LABEL_KEYS + KEYS, required=KEYS[:5])
    format = choice("format", fields.get("format", PLAIN), BITS)
    experts = integer("experts", fields["experts"], most=MAX_EXPERTS)
    topk = integer("topk", fields["topk"], most=experts)
    backward = flag("backward", fields.get("backward", False))
    expect(format == PLAIN or not backward, "format", format, f'"{PLAIN}" in a backward pass')
    return Experts(
        name,
        suite,
        tokens=integer("tokens", fields["tokens"], most=MOST_ROUTES // topk),
        experts=experts,
        topk=topk,
        hidden=multiple("hidden", fields["hidden"], 32, MOST_FEATURES),
        inner=multiple(
            "inner", fields["inner"], 16 if format in (PLAIN, FP8) else 32, MOST_FEATURES
        ),
        format=format,
        activation=choice("activation", fields.get("activation", "swiglu"), ACTIVATIONS),
        bias=flag("bias", fields.get("bias", False)),
        backward=backward,
    )
