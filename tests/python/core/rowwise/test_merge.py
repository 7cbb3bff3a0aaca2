"""`pagewarp.merge_states` and `flash_attn_combine`."""

import math

import pytest
import torch

import pagewarp
from pagewarp.flash_attn import flash_attn_combine
from support.memory import GUARD, Guarded, random_qkv, same_bits
from support.partial_results import draw
from support.reference import as_rows, expect_dense

STYLES = "compact", "head_major", "gaps", "odd_units"


def check(outs, lses, out, lse):
    """Against float64, allowing float32 arithmetic on numbers under 8 and then one rounding."""
    outs, lses = torch.stack([*outs]).double(), torch.stack([*lses]).double()
    weights = lses.softmax(0).nan_to_num().transpose(-1, -2)
    exact = (weights[..., None] * outs.nan_to_num()).sum(0)
    torch.testing.assert_close(
        out.double(), exact, rtol=torch.finfo(out.dtype).eps / 2, atol=2**-17
    )
    torch.testing.assert_close(lse.double(), lses.logsumexp(0), rtol=2**-22, atol=2**-19)
    assert lse.dtype == torch.float32


def scattered(outs, guard=GUARD):
    """The parts, each in a layout of its own."""
    return [
        Guarded(out.shape, out.device, out.dtype, STYLES[n % 4], guard).tensor.copy_(out)
        for n, out in enumerate(outs)
    ]


@pytest.mark.parametrize("out_type", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("part_type", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_types_and_strides(device, part_type, out_type):
    for count, shape in (2, (37, 3, 72)), (5, (2, 9, 4, 128)), (3, (3, 1, 1, 8)):
        outs, lses = draw(count, shape, device, part_type)
        lses = [lse.contiguous() if n % 2 else lse for n, lse in enumerate(lses)]
        guarded = Guarded(shape, device, out_type, "gaps")
        out, lse = pagewarp.merge_states(scattered(outs), lses, out=guarded.tensor)
        assert out is guarded.tensor
        check(outs, lses, out, lse)
        guarded.assert_intact()


@pytest.mark.memcheck
@pytest.mark.parametrize("count", [1, 8, 9, 256])
def test_a_stack_is_as_a_list(device, count):
    outs, lses = draw(count, (2, 3, 2, 40), device)
    results = pagewarp.merge_states(outs, lses)
    assert results[0].dtype == outs.dtype
    check(outs, lses, *results)
    assert all(map(same_bits, pagewarp.merge_states(scattered(outs, guard=0), lses), results))


@pytest.mark.parametrize("count", [3, 19])
def test_in_place(device, count):
    outs, lses = draw(count, (50, 4, 512), device)
    expected = pagewarp.merge_states(outs, lses)
    assert all(map(same_bits, pagewarp.merge_states(outs, lses, out=outs[1]), expected))


def test_two_empty_parts(device):
    outs = torch.full((2, 3, 2, 64), math.nan, device=device)
    out, lse = pagewarp.merge_states(outs, torch.full((2, 2, 3), -math.inf, device=device))
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_a_short_part_keeps_its_weight(device):
    q = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    values = q.expand(1, 3072, 1, 64).contiguous(), q.expand(1, 64, 1, 64) + 1
    parts = [pagewarp.attention(q, v, v, return_lse=True) for v in values]
    out, lse = pagewarp.merge_states(*zip(*parts, strict=True))
    assert torch.equal(out, torch.full_like(out, 1 / 49))
    assert lse.item() == pytest.approx(math.log(3136), abs=1e-5)


def test_logits_too_large_for_exp(device):
    outs, lses = draw(2, (9, 2, 16), device, torch.float32)
    for shift in 1e4, -1e4:
        check(outs, lses + shift, *pagewarp.merge_states(outs, lses + shift))


def test_parts_of_an_attention_merge_into_the_whole(device):
    q, k, v = random_qkv((2, 9, 4, 64), (2, 300, 2, 64), device)
    cuts = slice(0, 37), slice(37, 37), slice(37, 300)
    parts = [pagewarp.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    expect_dense(q, k, v).check(*as_rows(*pagewarp.merge_states(*zip(*parts, strict=True))))


def test_no_rows(device):
    outs, lses = torch.zeros(2, 0, 4, 64, device=device), torch.zeros(2, 4, 0, device=device)
    assert [x.shape for x in pagewarp.merge_states(outs, lses)] == [(0, 4, 64), (4, 0)]


def test_more_sequences_than_a_grid_axis_holds(device):
    outs, lses = draw(2, (257, 1, 1, 136), device)
    entries = torch.arange(65537, device=device) % 257
    results = pagewarp.merge_states(outs[:, entries], lses[:, entries])
    assert all(map(same_bits, results, (x[entries] for x in pagewarp.merge_states(outs, lses))))


def test_offsets_beyond_32_bits(device):
    """The second entry of each part and of the result starts at element 2^31."""
    outs, lses = draw(2, (2, 4, 2, 64), device)
    pool = torch.empty(2**31 + 3 * 512, dtype=torch.bfloat16, device=device)
    spread = pool.as_strided((3, 2, 4, 2, 64), (512, 2**31, 128, 64, 1))
    spread[:2] = outs
    check(outs, lses, *pagewarp.merge_states(spread[:2], lses, out=spread[2]))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 9])
def test_a_graph_replays_with_other_parts(count):
    outs, lses = draw(count, (9, 2, 64), "cuda")
    pagewarp.merge_states(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = pagewarp.merge_states(outs, lses)
    outs.neg_()
    lses.mul_(0.5)
    graph.replay()
    check(outs, lses, *results)


def test_refusals(device):
    (a, b), (x, y) = draw(2, (5, 2, 64), device)
    out = torch.full_like(a, math.nan)
    for name, outs, lses, given in [
        ("outs", [], [], out),
        ("outs", [a] * 257, [x] * 257, out),
        ("outs", a.expand(257, *a.shape), x.expand(257, *x.shape), out),
        ("lses", [a, b], [x], out),
        (r"outs\[0\]", [a[0], b[0]], [x, y], out),
        (r"outs\[0\]", [a[..., :60], b[..., :60]], [x, y], out),
        (r"outs\[0\]", [a.int(), b.int()], [x, y], out),
        (r"outs\[1\]", [a, b[:4]], [x, y], out),
        (r"outs\[1\]", [a, b.half()], [x, y], out),
        (r"outs\[1\]", [a, b.double()], [x, y], out),
        (r"outs\[1\]", [a, b.repeat(1, 1, 2)[..., ::2]], [x, y], out),
        (r"lses\[0\]", [a, b], [x.T, y], out),
        (r"lses\[1\]", [a, b], [x, y.half()], out),
        ("lses", [a, b], [x, y.to("meta")], out),
        ("out", [a, b], [x, y], out[:4]),
        ("out", [a, b], [x, y], out.int()),
        ("out", [a, b], [x, y], out[:1].expand_as(out)),
    ]:
        with pytest.raises(ValueError, match=rf"^{name} .*expected"):
            pagewarp.merge_states(outs, lses, out=given)
    assert out.isnan().all()


@pytest.mark.parametrize(("splits", "width"), [(1, 64), (5, 59), (133, 512)])
def test_flash_attn_combine(device, splits, width):
    outs, lses = draw(splits, (2, 3, 4, width), device, torch.float32)
    partials = outs.transpose(2, 3).contiguous().transpose(2, 3), lses.contiguous().transpose(2, 3)
    given = torch.empty_like(outs[0], dtype=torch.float16)
    for options, dtype in [
        ({}, torch.float32),
        ({"out_dtype": torch.bfloat16}, torch.bfloat16),
        ({"out": given, "out_dtype": torch.float16}, torch.float16),
    ]:
        out, lse = flash_attn_combine(*partials, **options)
        assert out.dtype == dtype
        check(outs, lses, out, lse.transpose(1, 2))
    assert out is given


def test_flash_attn_combine_refuses_by_its_own_names():
    outs, lses = torch.zeros(2, 1, 3, 4, 64), torch.zeros(2, 1, 3, 4)
    for name, arguments in [
        ("out_partial", (outs[0], lses)),
        ("out_partial", (outs.double(), lses)),
        ("lse_partial", (outs, lses.transpose(2, 3))),
        ("lse_partial", (outs, lses.half())),
        ("out", (outs, lses, outs[0], torch.float16)),
        ("out", (outs[..., :59], lses, outs[0])),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\b.*expected"):
            flash_attn_combine(*arguments)
