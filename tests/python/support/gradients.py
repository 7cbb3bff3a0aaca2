"""The backward pass of a case, and the bound that its gradients must keep.

Whatever the contract says is never read holds NaN: the padding of every input, the forward pass's
results there, the workspace, and the gradients before the call.
"""

import math
from typing import NamedTuple

import torch

import pagewarp
from pagewarp._core import ops
from support.cases import Call
from support.memory import Guarded, randn, same_bits
from support.reference import NO_FLEX, attend_plainly, visible

# One of each family of GPU kernels.
BACKWARD_WIDTHS = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)]


class Gradients(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None = None

    def same_bits(self, other, names=("q", "k", "v", "sinks")):
        pairs = [(getattr(self, name), getattr(other, name)) for name in names]
        return all(a is b is None or same_bits(a, b) for a, b in pairs)


class _Sequence(NamedTuple):
    """What autograd gives for textbook attention over one sequence."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor  # [tokens, heads]


def differentiate(
    q, k, v, grad_out, grad_lse, *, scale=None, softcap=0.0, sinks=None, flex=NO_FLEX, **mask
):
    """In the type of `q`, and a few heads at a time, so that long sequences fit in memory."""
    (queries, heads, width), (keys, kv_heads, _) = q.shape, k.shape
    group, wide = heads // kv_heads, torch.promote_types(q.dtype, torch.float32)
    seen, scale = visible(queries, keys, q.device, **mask), width**-0.5 if scale is None else scale
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks
    inputs = q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), sinks[None]
    step = max(1, 2**23 // max(1, queries * keys))

    parts = []
    for part in zip(*(x.split(step, 1) for x in (*inputs, grad_out, grad_lse)), strict=True):
        leaves = [x.detach().requires_grad_() for x in part[:4]]
        own = flex.of_heads(slice(step * len(parts), step * (len(parts) + 1)))
        options = own.narrow(seen), scale, softcap, leaves[3][0], own
        out, logits = attend_plainly(*leaves[:3], *options)
        lse = logits.to(wide).logsumexp(-1).T
        incoming = part[4].to(out.dtype), part[5].to(wide)
        parts.append((*torch.autograd.grad((out, lse), leaves, incoming), out.data, lse.data))
    dq, dk, dv, dsinks, out, lse = (torch.cat(x, 1) for x in zip(*parts, strict=True))
    dk, dv = (x.unflatten(1, (kv_heads, group)).sum(2) for x in (dk, dv))
    # In a row of nothing but -inf, the softmax is NaN.
    return _Sequence(dq, dk, dv, dsinks.masked_fill(sinks == -math.inf, 0), out, lse)


def assert_within_twice(name, actual, exact, plain, floor=0.0, order=math.inf):
    """The error is at most twice that of `plain`, in the norm of that order.

    `plain` can happen to be exact, and no result can be asked to beat one rounding, plus a `floor`
    that the caller has a reason for.
    """
    assert (actual.shape, actual.dtype) == (exact.shape, plain.dtype), name
    if actual.numel() == 0:
        return
    # Where plain attention overflows, its error earns no allowance.
    errors = actual.double() - exact, (plain.double() - exact).nan_to_num(0, 0, 0), exact
    norms = [torch.linalg.vector_norm(x, order) for x in errors]
    error, plain_error, size = torch.stack(norms).tolist()
    rounding = torch.finfo(actual.dtype).eps / 2 * size
    worst = errors[0].abs().nan_to_num(math.inf)
    assert error <= max(2 * plain_error, rounding + float(floor)), (
        f"{name}: error {error:.3g}, plain PyTorch's {plain_error:.3g}, one rounding "
        f"{rounding:.3g}, floor {floor:.3g}; worst at "
        f"{(worst == worst.max()).nonzero()[0].tolist()} of {[*worst.shape]}"
    )


class ExpectedGradients:
    """For the tokens in use, one sequence after another."""

    def __init__(self, lengths, values, grad_out, grad_lse, flexes=None, **options):
        self.flexes = flexes or [NO_FLEX] * len(lengths)
        self.query_counts, self.key_counts = map(list, zip(*lengths, strict=True))
        self.has_sinks = options.get("sinks") is not None
        self.plain = self._differentiate(*values, grad_out, grad_lse, options)
        if self.has_sinks:
            options["sinks"] = options["sinks"].double()
        self.exact = self._differentiate(*(x.double() for x in values), grad_out, grad_lse, options)
        self.floors = self._floors(*values[:2], grad_out, grad_lse, options)

    def _differentiate(self, q, k, v, grad_out, grad_lse, options):
        counts = self.query_counts, self.key_counts, self.key_counts, *[self.query_counts] * 2
        inputs = map(torch.split, (q, k, v, grad_out, grad_lse), counts)
        parts = [
            differentiate(*entry, **options, flex=flex)
            for *entry, flex in zip(*inputs, self.flexes, strict=True)
        ]
        joined = _Sequence(*map(torch.cat, zip(*parts, strict=True)))
        return joined._replace(sinks=joined.sinks.sum(0))

    def _floors(self, q, k, grad_out, grad_lse, options):
        """What follows from reading the forward pass's results as they were rounded."""
        floors = dict.fromkeys(Gradients._fields, 0.0)
        if q.numel() == 0:
            return floors
        dots = (grad_out.double() * self.exact.out).norm(dim=-1)

        # Where a row sees a key or two, plain attention subtracts a number from nearly itself. Here
        # two float32 sums meet, grad_out · v and grad_out · out, and differ by a few roundings.
        # That counts only in float32, or where every row sees one key and the exact result is 0.
        scale = q.shape[-1] ** -0.5 if options.get("scale") is None else abs(options["scale"])
        residue = 2**-22 * scale * dots.max()
        if k.numel() > 0:
            floors["q"], floors["k"] = residue * k.abs().max(), residue * q.abs().max()
            if not self.exact.q.any():
                sharers = q.shape[1] // k.shape[1] * max(self.query_counts)
                floors["q"], floors["k"] = 2 * floors["q"], 2 * floors["k"] * sharers**0.5

        # A sink's gradient is one number, so plain attention's error is often small by luck. This
        # is what independent errors in the last places of each row's `out` and LSE add up to.
        if self.has_sinks:
            lse = self.exact.lse.nan_to_num(neginf=0)
            of_out = 2 * torch.finfo(q.dtype).eps * dots
            of_lse = 2**-23 * lse.abs() * (dots + grad_lse.abs())
            weights = (options["sinks"] - lse).exp()
            floors["sinks"] = (weights * (of_out + of_lse)).norm(dim=0).max()
        return floors

    def check(self, gradients):
        assert (gradients.sinks is not None) == self.has_sinks
        for name, actual in gradients._asdict().items():
            if actual is None:
                continue
            columns = actual, getattr(self.exact, name), getattr(self.plain, name)
            assert_within_twice(f"grad_{name}", *columns, self.floors[name])
            if name != "sinks" and len(self.query_counts) > 1:
                self._check_long_sequences(name, columns)

    def _check_long_sequences(self, name, columns):
        """Their gradients are small, and would hide behind the errors of short ones."""
        counts = self.query_counts if name == "q" else self.key_counts
        for n, parts in enumerate(zip(*(x.split(counts) for x in columns), strict=True)):
            if min(self.query_counts[n], self.key_counts[n]) >= 32 and parts[1].any():
                assert_within_twice(f"grad_{name} of {n}", *parts, order=2)


class Backward:
    """The forward call of a case, with random gradients for its output and, `with_lse`, its LSE."""

    def __init__(self, case, device, dtype=torch.bfloat16, with_lse=False, **inputs):
        self.call = call = Call(case, device, dtype, **inputs)
        self.arguments = call.arguments
        shape = len(call.query_rows), case.heads[0], case.widths[1]
        self.grad_rows = randn(*shape, device=device, dtype=dtype, seed=case.seed + 50)
        self.grad_lse_rows = 4 * randn(*shape[:2], device=device, dtype=torch.float32, seed=51)
        self.grad_lse_rows *= with_lse

        out, lse = call.live_rows(*call.run(return_lse=True))
        self.saved = {
            "out": self._spread(out),
            "lse": self._spread_lse(lse),
            "grad_out": self._spread(self.grad_rows),
            "grad_lse": self._spread_lse(self.grad_lse_rows) if with_lse else None,
        }

    def expected(self):
        inputs = self.call.values, self.grad_rows, self.grad_lse_rows, self.call.flexes
        return ExpectedGradients(self.call.case.lengths, *inputs, **self.call.options)

    def run(self, **changes):
        """As a C++ caller would, with guards around everything that is written."""
        call, sinks = self.call, self.arguments["sinks"]
        buffers = {f"grad_{name}": call.blank(*self.arguments[name].shape) for name in "qkv"}
        if sinks is not None:
            buffers["grad_sinks"] = self._vector(len(sinks), sinks.dtype)
        size = ops.call_by_name(ops.attention_backward_workspace_bytes, **self.arguments)
        buffers["workspace"] = self._vector(-(-size // 4), torch.float32)
        buffers["workspace"].tensor.view(torch.int32).fill_(-1)  # NaN, and no counter's start

        given = self.arguments | self.saved | {name: x.tensor for name, x in buffers.items()}
        given |= changes
        ops.call_by_name(ops.attention_backward_out, **given)
        for buffer in buffers.values():
            buffer.assert_intact()
        return Gradients(*(given.get(f"grad_{name}") for name in Gradients._fields))

    def leaves(self):
        given = {name: self.arguments[name] for name in Gradients._fields}
        return {name: x.detach().requires_grad_() for name, x in given.items() if x is not None}

    def through_autograd(self, function=pagewarp.attention, **changes):
        leaves = self.leaves()
        results = function(**self.arguments | leaves | {"return_lse": True} | changes)
        incoming = [x for x in (self.saved["grad_out"], self.saved["grad_lse"]) if x is not None]
        torch.autograd.backward(results[: len(incoming)], incoming)
        return Gradients(*(leaf.grad for leaf in leaves.values()))

    def in_use(self, gradients):
        """Those of the tokens in use, one after another. All the others must be 0."""
        call, results = self.call, []
        queries = call.query_rows, slice(None)
        keys = call.key_slots, call.live_keys
        for name, (slots, tokens), values in zip(
            "qkv", (queries, keys, keys), call.values, strict=True
        ):
            rows = getattr(gradients, name).flatten(0, -3).clone()
            results.append(torch.zeros_like(values))
            results[-1][tokens] = rows[slots]
            rows[slots] = 0
            assert not rows.any(), f"grad_{name} is not 0 in unused slots: {rows.nonzero()[:4]}"
        return Gradients(*results, gradients.sinks)

    def check(self):
        """Right with and without the flag, within its buffers, and the same through autograd."""
        expected, fixed = self.expected(), self.run(deterministic=True)
        expected.check(self.in_use(fixed))
        if self.call.device != "cpu":  # The CPU has one order of summation.
            expected.check(self.in_use(self.run()))
        assert self.through_autograd(deterministic=True).same_bits(fixed)
        return fixed

    def _vector(self, size, dtype):
        """Aligned to no more than the contract asks, unless it must start its allocation."""
        guard = self.call.case.guard
        return Guarded((size,), self.call.device, dtype, guard=guard and guard + 4)

    def _place(self, tensor, rows):
        """`tensor` is [..., tokens, heads, ...], as `q` is."""
        places = self.call.query_rows
        if self.arguments["q"].dim() == 3:
            tensor[places] = rows
        else:
            tensor[places // max(tensor.shape[1], 1), places % max(tensor.shape[1], 1)] = rows
        return tensor

    def _spread(self, rows):
        return self._place(self.call.blank_out().tensor, rows)

    def _spread_lse(self, rows):
        *batch, tokens, heads, _ = self.arguments["q"].shape
        return self._place(rows.new_full((*batch, heads, tokens), math.nan).mT, rows).mT


def check(case, device, dtype=torch.bfloat16, **options):
    return Backward(case, device, dtype, **options).check()
