"""Expert layers for tests: weights as checkpoints store them, and a float64 reference."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import pagewarp
from support.memory import FP8, randn

FORMATS = "plain", "fp8-block", "mxfp4", "int4"
QUANTISED = FORMATS[1:]
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# A GPU streams the weights up to this many routes for each expert, and multiplies in tiles beyond.
STREAMING_ROUTES = 8
MOST_STREAMED = 4096  # Of all routes.

each_format = pytest.mark.parametrize("format", FORMATS)
each_quantised = pytest.mark.parametrize("format", QUANTISED)
each_regime = pytest.mark.parametrize("regime", ["streaming", "tiled"])


@dataclass
class Stored:
    """A matrix for each expert, as in a checkpoint."""

    format: str
    data: torch.Tensor
    scale: torch.Tensor | None = None

    @staticmethod
    def of_codes(format, codes, scale):
        """From [E, N, K] integers under 16."""
        pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        return Stored(format, pairs.view(torch.int32) if format == "int4" else pairs, scale)

    @staticmethod
    def random(format, shape, dtype, gain, seed):
        """A product's deviation is about `gain` times its input's. Scales have both signs."""
        e, n, k = shape
        size, draw = gain / math.sqrt(k), {"generator": torch.Generator().manual_seed(seed)}

        def scales(*shape):
            return (torch.rand(shape, **draw) + 0.5) * torch.randn(shape, **draw).sign() * size

        if format == "plain":
            return Stored(format, (torch.randn(shape, **draw) * size).to(dtype))
        if format == "fp8-block":
            data = (torch.randn(shape, **draw) * 100).clamp(-448, 448).to(FP8)
            return Stored(format, data, scales(e, -(-n // 128), -(-k // 128)) / 100)
        codes = torch.randint(16, shape, dtype=torch.uint8, **draw)
        if format == "int4":
            return Stored.of_codes(format, codes, (scales(e, n, k // 32) / 4.8).bfloat16())
        exponents = torch.randint(126, 129, (e, n, k // 32), **draw) + round(math.log2(size / 3.9))
        return Stored.of_codes(format, codes, exponents.to(torch.uint8))

    def to(self, device):
        scale = None if self.scale is None else self.scale.to(device)
        return Stored(self.format, self.data.to(device), scale)

    def values(self):
        """[E, N, K] in float64, by each format's published definition."""
        if self.format == "plain":
            return self.data.double()
        scale = self.scale.double()
        if self.format == "fp8-block":
            _, n, k = self.data.shape
            scale = scale.repeat_interleave(128, 1)[:, :n].repeat_interleave(128, 2)[..., :k]
            return self.data.float().double() * scale
        pairs, scale = self.data.view(torch.uint8).long(), scale.repeat_interleave(32, 2)
        codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(2)
        if self.format == "int4":
            return (codes - 8) * scale
        return scale.new_tensor(E2M1)[codes] * (scale - 127).exp2()

    def zero_from(self, row):
        """Quantised weights become 0 from a block's first row on: by their scales, if those can."""
        if self.format == "mxfp4":
            self.data[:, row:] = 0
        self.scale[:, row // 128 if self.format == "fp8-block" else row :] = 0

    def kill(self, expert):
        """Gives an expert scales of about 1e-30."""
        self.scale[expert] = 127 - 100 if self.format == "mxfp4" else 1e-30

    def packed(self, interleaved=False):
        if self.format == "plain" and not interleaved:
            return self.data
        options = {"format": self.format, "interleaved": interleaved}
        return pagewarp.pack_experts(self.data, self.scale, **options)


def through_fp8(rows):
    """Rounded to e4m3 with a scale for each 128 features, as the engines do."""
    blocks = F.pad(rows.float(), (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    scale = blocks.abs().amax(2, keepdim=True).clamp_min(2.0**-100) / 448
    return ((blocks / scale).to(FP8).double() * scale).flatten(1)[:, : rows.shape[1]]


@dataclass
class Layer:
    """The arguments of a call, with the weights not yet packed."""

    x: torch.Tensor
    gate_up: Stored
    down: Stored
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    activation: str = "swiglu"
    limit: float | None = None
    expert_map: torch.Tensor | None = None
    batch_invariant: bool = False
    interleaved: bool = False

    @property
    def experts(self):
        return len(self.down.data)

    def arguments(self):
        given = vars(self) | {
            "gate_up": self.gate_up.packed(self.interleaved),
            "down": self.down.packed(),
        }
        del given["interleaved"]
        return given

    def run(self, **changes):
        return pagewarp.moe(**self.arguments() | changes)

    def of_tokens(self, rows):
        return replace(self, x=self.x[rows], ids=self.ids[rows], weights=self.weights[rows])

    def quantises_tokens(self):
        known = self.experts if self.expert_map is None else len(self.expert_map)
        tiled = self.batch_invariant or self.ids.numel() > min(
            STREAMING_ROUTES * known, MOST_STREAMED
        )
        return self.x.is_cuda and self.down.format == "fp8-block" and tiled

    def local_ids(self):
        """-1 for a route to no expert here."""
        ids = self.ids.long()
        if self.expert_map is not None:
            known = (ids >= 0) & (ids < len(self.expert_map))
            ids = self.expert_map.long()[ids * known].where(known, -1)
        return ids.where((ids >= 0) & (ids < self.experts), -1)

    def gated(self, sums):
        g, u = (sums[:, 0::2], sums[:, 1::2]) if self.interleaved else sums.chunk(2, 1)
        if limit := self.limit or (7 if self.activation == "swiglu_oai" else None):
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
        if self.activation == "swiglu_oai":
            return g * torch.sigmoid(1.702 * g) * (u + 1)
        return (F.silu(g) if self.activation == "swiglu" else F.gelu(g, approximate="tanh")) * u

    def in_pytorch(self, dtype, before_product=lambda rows: rows):
        """Expert by expert, with every tensor in `dtype`."""
        matrices = [stored.values().to(dtype) for stored in (self.gate_up, self.down)]

        def product(n, expert, rows):
            bias = (self.gate_up_bias, self.down_bias)[n]
            bias = None if bias is None else bias[expert].to(dtype)
            return F.linear(before_product(rows).to(dtype), matrices[n][expert], bias)

        ids = self.local_ids()
        results = self.x.new_zeros((*ids.shape, self.x.shape[1]), dtype=dtype)
        for expert in set(ids.flatten().tolist()) - {-1}:
            tokens, choices = torch.where(ids == expert)
            result = product(1, expert, self.gated(product(0, expert, self.x[tokens])))
            results[tokens, choices] = result * self.weights[tokens, choices, None].to(dtype)
        return results.sum(1)

    def check(self, got=None):
        """Each token's error is held to that of a peer, or to the peer's mean if that is larger."""
        got = self.run() if got is None else got
        assert (got.shape, got.dtype) == (self.x.shape, self.x.dtype)
        want = self.in_pytorch(torch.float64)
        if self.quantises_tokens():
            factor, peer = 1.5, self.in_pytorch(torch.float64, lambda x: through_fp8(x.bfloat16()))
        else:
            factor, peer = 2, self.in_pytorch(self.x.dtype)
        errors, allowed = row_errors(got, want, peer, factor)
        if (bad := ~(errors <= allowed)).any():
            pytest.fail(self._report(got, want, bad, errors, allowed), pytrace=False)
        return got

    def _report(self, got, want, bad, errors, allowed):
        tokens = bad.nonzero().flatten().tolist()
        worst = tokens[(errors / allowed)[bad].nan_to_num(math.inf).argmax()]
        far = ~((got - want).abs()[worst] <= 2 * allowed[worst] * want[worst].abs().max())
        ids = self.local_ids()
        return (
            f"{len(tokens)} of {len(bad)} tokens are off: {runs(tokens)}\n"
            f"token {worst}, of experts {ids[worst].tolist()}, has relative error "
            f"{errors[worst]:.3g}; allowed {allowed[worst]:.3g}\n"
            f"its features far off: {runs(far.nonzero().flatten().tolist())} of {len(far)}\n"
            f"got  {[round(v, 4) for v in got[worst, :8].tolist()]}\n"
            f"want {[round(v, 4) for v in want[worst, :8].tolist()]}\n"
            f"not finite: {int((~got.isfinite()).sum())}; "
            f"routes of each expert: {ids[ids >= 0].bincount().tolist()[:12]}"
        )


def row_errors(got, want, peer, factor):
    """Each row's relative error, and what it may be."""
    sizes = want.norm(dim=1)
    errors, allowed = ((y - want).norm(dim=1) / sizes.clamp_min(1e-300) for y in (got, peer))
    allowed = factor * allowed.clamp_min(allowed.sum() / sizes.count_nonzero().clamp_min(1))
    assert allowed.max() < 0.3, "the peer is too far off to judge by"
    return errors, allowed


def runs(numbers, most=12):
    """Rising integers as text, such as "0-3 8-8"."""
    present = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in present] for step in (-1, 1))
    text = " ".join(f"{a}-{b}" for a, b in zip(firsts[:most], lasts, strict=False))
    return (text or "none") + " ..." * (len(firsts) > most)


def random_routing(tokens, experts, k, device, seed=0):
    """(ids, weights). A token's experts differ, while there are enough of them."""
    scores = randn(tokens, max(experts, k), device="cpu", dtype=torch.float32, seed=100 + seed)
    weights, ids = scores.topk(k)
    return (ids % experts).int().to(device), weights.softmax(1).to(device)


def random_layer(
    device, format="plain", regime="streaming", *, dtype=torch.bfloat16, tokens=None, experts=4,
    k=2, hidden=256, inner=128, bias=None, gain=1, seed=0, **options,
):  # fmt: skip
    """`regime` picks the number of tokens, unless that is given. `bias` is the biases' type."""
    if tokens is None:
        tokens = max(1, {"streaming": 6, "tiled": 40}[regime] * experts // k)
    biases = [
        bias and randn(experts, n, device=device, dtype=bias, seed=seed + 3) / 2
        for n in (2 * inner, hidden)
    ]
    return Layer(
        randn(tokens, hidden, device=device, dtype=dtype, seed=seed),
        Stored.random(format, (experts, 2 * inner, hidden), dtype, gain, seed + 1).to(device),
        Stored.random(format, (experts, hidden, inner), dtype, 1 / gain, seed + 2).to(device),
        *random_routing(tokens, experts, k, device, seed),
        *biases,
        **options,
    )
