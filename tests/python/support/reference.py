"""Attention as the contract words it, and the bound that pagewarp must keep to it."""

import math
from dataclasses import dataclass

import torch


def visible(queries, keys, device, *, causal=False, window=(-1, -1), chunk=0, tree=None):
    """[queries, keys]: which keys each query sees. `tree` is its words and `tree_keys`."""
    position = torch.arange(queries, device=device)[:, None] + keys - queries
    key = torch.arange(keys, device=device)
    left, right = window[0], 0 if causal else window[1]
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if left >= 0:
        seen &= position - key <= left
    if right >= 0:
        seen &= key - position <= right
    if chunk > 0:
        start = position - position % chunk
        seen &= (key >= start) & (key - start < chunk)
    if tree is not None:
        words, tree_keys = tree
        bit = key - (keys - (tree_keys or min(queries, 64)))
        seen &= (bit < 0) | (words[:, None] >> bit.clamp(min=0) & 1 == 1)
    return seen


@dataclass(frozen=True)
class Flex:
    """One sequence's custom mask, ALiBi and dropout. Any may be absent."""

    shown: torch.Tensor | None = None  # [heads or 1, queries, keys]
    slopes: torch.Tensor | None = None  # [heads]
    kept: torch.Tensor | None = None  # [heads, queries, keys]
    dropout: float = 0.0

    def of_heads(self, heads: slice) -> "Flex":
        tensors = self.shown, self.slopes, self.kept
        return Flex(*(x if x is None or len(x) == 1 else x[heads] for x in tensors), self.dropout)

    def narrow(self, seen: torch.Tensor) -> torch.Tensor:
        return seen if self.shown is None else seen & self.shown

    def bias(self, logits: torch.Tensor) -> torch.Tensor:
        """In at least float32, or the rounding of a far key's bias would widen every bound."""
        if self.slopes is None:
            return logits
        queries, keys = (torch.arange(n, device=logits.device) for n in logits.shape[1:])
        distance = (queries[:, None] + len(keys) - len(queries) - keys).abs()
        slopes = self.slopes.to(torch.promote_types(logits.dtype, torch.float32))
        return logits - slopes[:, None, None] * distance

    def drop(self, weights: torch.Tensor) -> torch.Tensor:
        if self.kept is None:
            return weights
        return weights * self.kept * (1 / (1 - self.dropout) if self.dropout < 1 else 0)


NO_FLEX = Flex()


def _product(a, b):
    """A matrix product summed in at least float32, as PyTorch's is, but as quick in every type.

    Each matrix of `b` serves a group of consecutive ones of `a`.
    """
    wide = torch.promote_types(a.dtype, torch.float32)
    grouped = a.reshape(len(b), len(a) // len(b) * a.shape[1], a.shape[2])
    return (grouped.to(wide) @ b.to(wide)).to(a.dtype).view(*a.shape[:2], b.shape[2])


def attend_plainly(q, k, v, seen, scale, softcap, sinks, flex=NO_FLEX):
    """Textbook attention in the type of `q`. Returns the output and the masked logits."""
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    if k.requires_grad or v.requires_grad:  # The textbook's gradients are rounded head by head.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    logits = _product(q.transpose(0, 1), k.permute(1, 2, 0)) * scale
    if softcap > 0:
        logits = softcap * torch.tanh(logits / softcap)
    logits = flex.bias(logits)
    sink = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
    sink = sink[:, None, None].expand(heads, len(q), 1)
    logits = torch.cat([logits.masked_fill(~seen, -math.inf), sink], -1)
    weights = logits.softmax(-1)[..., :-1].masked_fill(~seen, 0)
    weights = flex.drop(weights.to(q.dtype))
    return _product(weights, v.transpose(0, 1)).transpose(0, 1), logits


@dataclass
class Expected:
    """Results for some query rows, one after another."""

    out: torch.Tensor  # [rows, heads, width], in float64
    lse: torch.Tensor  # [rows, heads], in float64
    plain: torch.Tensor  # `out` as plain PyTorch computes it in the inputs' type
    empty: torch.Tensor  # [rows]: sees no key
    lse_tolerance: torch.Tensor  # [rows, heads]

    @staticmethod
    def join(parts):
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Expected(*map(torch.cat, columns))

    def check(self, out, lse=None):
        """Asserts the bound on `out` and, if given, on `lse` as [rows, heads]."""
        assert out.shape == self.out.shape
        assert out.dtype == self.plain.dtype
        if out.numel() == 0:
            return

        # Where plain attention overflows, its error earns no allowance.
        plain_error = (self.plain.double() - self.out).abs().nan_to_num(0, posinf=0).max()
        # It can also happen to be exact, and no result can be asked to beat one rounding.
        rounding = torch.finfo(out.dtype).eps / 2 * self.out.abs().max()
        error = (out.double() - self.out).abs().nan_to_num(math.inf, posinf=math.inf)
        wrong_out = (error > torch.maximum(2 * plain_error, rounding)).any(-1)
        wrong_out |= self.empty[:, None] & (out != 0).any(-1)
        assert not wrong_out.any(), (
            f"{_locate(wrong_out)} of out: error {error.max():.3g}, plain PyTorch's "
            f"{plain_error:.3g}, one rounding {rounding:.3g}"
        )

        if lse is not None:
            self.check_lse(lse)

    def check_lse(self, lse):
        assert lse.shape == self.lse.shape
        assert lse.dtype == torch.float32
        wrong_lse = ~((lse == self.lse) | ((lse - self.lse).abs() <= self.lse_tolerance))
        assert not wrong_lse.any(), (
            f"{_locate(wrong_lse)} of lse: {lse[wrong_lse][:4].tolist()}, expected "
            f"{self.lse[wrong_lse][:4].tolist()}"
        )

    def check_relative(self, out):
        """The promise for FP8: each token's error is under a hundredth of its norm."""
        assert (out.shape, out.dtype) == (self.out.shape, self.plain.dtype)
        error, norm = (x.flatten(1).norm(dim=1) for x in (out.double() - self.out, self.out))
        wrong = ~(error <= 0.01 * norm)
        assert not wrong.any(), f"{_locate(wrong)} of out: errors {(error / norm)[wrong][:4]}"


def _locate(wrong):
    places = wrong.nonzero().tolist()
    return f"{len(places)} of {wrong.numel()} (row, head) wrong, {places[:4]} to {places[-1]}"


def expect(
    q, k, v, *, scale=None, softcap=0.0, sinks=None, dtype=None, fp8_sums=False, blocks=None,
    flex=NO_FLEX, **mask,
):  # fmt: skip
    """What one sequence should give. `q`, `k` and `v` are [tokens, heads, width].

    Dequantised ones are float64, and `dtype` is then that of the result. `fp8_sums` says that FP8
    tensor cores multiply them. `blocks` is `block_indices`, without repeats, `block_size`
    and the left pad.
    """
    seen = flex.narrow(visible(len(q), len(k), q.device, **mask)[None])
    if blocks is not None:
        lists, size, pad = blocks
        listed = (lists[..., None] == torch.arange(pad, pad + len(k), device=q.device) // size).any(
            -2
        )
        seen = seen & listed.transpose(0, 1).repeat_interleave(q.shape[1] // lists.shape[1], 0)
    options = seen, q.shape[-1] ** -0.5 if scale is None else scale, softcap, sinks, flex
    plain, _ = attend_plainly(*(x.to(dtype or x.dtype) for x in (q, k, v)), *options)
    out, logits = attend_plainly(q.double(), k.double(), v.double(), *options)
    lse = logits.logsumexp(-1).T

    # The LSE is float32 arithmetic on exact products, whatever the inputs' type, so its error is a
    # small multiple of 2^-24 of the logits. The GPU's tanh instruction is good to only 2^-11.
    precision = 2**-10 if softcap > 0 and q.is_cuda else 2**-16
    logits[..., -1] = 0
    size = 1 + logits.nan_to_num_(neginf=0).abs_().amax(-1).T
    tolerance = precision * size + 2**-20 * lse.nan_to_num(neginf=0).abs()
    if fp8_sums and len(k):
        # They keep about 14 bits of every term, counted from the largest one or from the sum.
        terms = _product(q.abs().transpose(0, 1), k.abs().permute(1, 2, 0))
        tolerance += 2**-11 * abs(options[1]) * terms.amax(-1).T
    return Expected(out, lse, plain, ~seen.any(-1).any(0), tolerance)


def expect_dense(q, k, v, **options):
    """What a dense batch should give, with its sequences one after another."""
    return Expected.join([expect(*entry, **options) for entry in zip(q, k, v, strict=True)])


def as_rows(out, lse):
    """Dense or packed results in the form that `Expected.check` takes."""
    return out.flatten(0, -3), lse.transpose(-1, -2).flatten(0, -2)
