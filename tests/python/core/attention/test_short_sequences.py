"""Batches of many short sequences, which the GPU packs into tiles, in both passes."""

import math
import random
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.cases import Call, Case
from support.gradients import Backward, differentiate
from support.memory import int32, randn, same_bits, small_integers
from support.traffic import replayable

pytestmark = pytest.mark.gpu

_draw = random.Random(0).randint
RAGGED = tuple((n, n) for n in [*(_draw(0, 70) for _ in range(14)), 1, 0, 0, 197, 64, 1])
CROSSED = tuple((_draw(0, 90), _draw(0, 90)) for _ in range(20))
BASE = Case(RAGGED, (24, 8), causal=True)
DENSE = {"queries": "dense", "keys": "dense"}
OPTIONS = {
    "full": {"causal": False},
    "cross": {"lengths": CROSSED, "causal": False},
    "causal-cross": {"lengths": CROSSED},
    "window": {"lengths": CROSSED, "window": (20, 3), "causal": False},
    "chunk": {"chunk": 24},
    "softcap": {"softcap": 5.0, "scale": 0.3},
    "negative-scale": {"scale": -0.1},
    "zero-scale": {"scale": 0.0},
    "sinks": {"sinks": "float32"},
    "padding": {"spare": 3},
    "left-pad": {"left_pad": 9},
    "halves": {"strides": "halves"},
    "head-major": {"strides": "head_major"},
    "gaps": {"strides": "gaps"},
    "one-head-each": {"heads": (24, 24)},
    "wide-group": {"heads": (70, 1)},
    "dense": {"lengths": ((37, 37),) * 16, **DENSE},
    "dense-cross": {"lengths": ((50, 21),) * 16, "causal": False, **DENSE},
    "dense-single-tokens": {"lengths": ((1, 1),) * 400, **DENSE},
    "dense-apart": {"lengths": ((70, 70),) * 8, "strides": "head_major", **DENSE},
    "dense-padding": {"spare": 2, **DENSE},
}


def check_both_passes(case, dtype=torch.bfloat16):
    backward = Backward(case, "cuda", dtype, with_lse=True)
    assert "short sequences" in backward.call.describe()
    backward.call.check()
    assert backward.check().same_bits(backward.run()), "even dQ is repeatable"


@pytest.mark.parametrize("option", OPTIONS)
def test_options(option):
    check_both_passes(replace(BASE, **OPTIONS[option]))


@pytest.mark.parametrize("element", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("widths", [(64, 64), (48, 16), (8, 128), (72, 72), (128, 128)], ids=str)
def test_widths(widths, element):
    check_both_passes(replace(BASE, widths=widths), element)


@pytest.mark.parametrize("width", [64, 128])
def test_a_batch_so_large_that_a_cta_takes_several_heads(width):
    lengths = ((700, 90), (0, 5), (1100, 0), (900, 33)) * 8
    Call(Case(lengths, (27, 27), (width, width), spare=1), "cuda").check()


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["padding", "dense"])
def test_nothing_past_the_tensors_is_touched(layout):
    check_both_passes(replace(BASE, guard=0, **OPTIONS[layout]))


def both_passes(q, k, v, grad_out, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = pagewarp.attention(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", range(4), ids=["q", "k", "v", "grad_out"])
@pytest.mark.parametrize("width", [64, 128])
def test_a_sequence_cannot_spoil_the_others_in_its_tile(width, spoilt, poison):
    shapes = [(30, 23, heads, width) for heads in (16, 8, 8, 16)]
    tensors = [randn(*x, device="cuda", dtype=torch.bfloat16, seed=n) for n, x in enumerate(shapes)]
    clean = both_passes(*tensors)
    tensors[spoilt][::4, 5] = poison
    others = torch.arange(30) % 4 > 0
    results = both_passes(*tensors)
    assert not results[2][::4].isfinite().all()
    for result, expected in zip(results, clean, strict=True):
        assert same_bits(result[others], expected[others])


def test_huge_scores_pick_one_key():
    shape = 20, 40, 16, 64
    q, k, v = (randn(*shape, device="cuda", dtype=torch.bfloat16, seed=n) for n in range(3))
    grad_out = small_integers(*shape, device="cuda", dtype=torch.bfloat16)
    _, grad_q, grad_k, grad_v = both_passes(q * 1e4, k * 1e4, v, grad_out, causal=True)
    rows = (q * 1e4)[3], (k * 1e4)[3], v[3], grad_out[3], q.new_zeros(40, 16)
    assert torch.equal(
        grad_v[3].double(), differentiate(*(x.double() for x in rows), causal=True).v
    )
    assert not grad_q.any()
    assert not grad_k.any()


@pytest.mark.parametrize("long_side", ["queries", "keys"])
def test_a_long_sum_among_short_sequences_does_not_drift(long_side):
    """With q = 0 the output is the mean of V, and dV the sum of dO over the number of keys."""
    batch, long = 2**14, 2**20
    even, uneven = [64] * batch, [long, *[1] * (batch - 1)]
    lengths = (uneven, even) if long_side == "queries" else (even, uneven)
    ends = [int32([0, *torch.tensor(x).cumsum(0).tolist()], "cuda") for x in lengths]
    q, k = (torch.zeros(sum(x), 1, 64, dtype=torch.float16, device="cuda") for x in lengths)
    grad_out, v = (randn(*x.shape, device="cuda", dtype=torch.float16) + 1 for x in (q, k))
    offsets = {"cu_seqlens_q": ends[0], "cu_seqlens_k": ends[1]}
    out, _, _, grad_v = both_passes(q, k, v, grad_out, **offsets)
    if long_side == "queries":
        actual, exact = grad_v[0], grad_out[:long].double().sum(0) / 64
    else:
        actual, exact = out[0], v[:long].double().mean(0)
    assert abs((actual.double() - exact).sum() / exact.sum()) < torch.finfo(torch.float16).eps / 4


def test_a_graph_follows_the_offsets():
    call = Call(BASE, "cuda")
    replay = replayable(call.run, "cuda")
    other = Call(replace(BASE, lengths=RAGGED[::-1]), "cuda", values=call.values)
    for name in "cu_seqlens_q", "cu_seqlens_k":
        call.arguments[name].copy_(other.arguments[name])
    assert same_bits(replay(), other.check()[0])


@pytest.mark.parametrize("change", [{"sm_margin": 4}, {"batch_invariant": True}], ids=str)
def test_what_keeps_a_call_on_the_general_kernel(change):
    call = Call(replace(BASE, **change), "cuda")
    assert "short sequences" not in call.describe()
    call.check()
