"""Kinds of fault that other grouped products have shipped, and offsets that break the rules."""

import itertools
import math

import pytest
import torch

import pagewarp
from support.memory import int32, randn, same_bits
from support.products import (
    BAD_OFFSETS,
    FORMS,
    ORDERS,
    SMALL,
    TILINGS,
    Product,
    ProductCall,
    assert_equal,
    check,
    sums,
)

RAGGED = FORMS[:3]
EMPTY_EXPERTS = Product("ragged-k", (72,), 136, (162, 0, 2577, 446, 0, 83), orders="crr")
DESCRIPTORS = Product("ragged-k", (2048,), 2048, (256, 128, 128, 256), orders="crr")
PAIRS = Product("ragged-k", (192,), 3072, (128, 256), orders="crr")


@pytest.mark.parametrize("sizes", [EMPTY_EXPERTS.depth, (0,) * 6], ids=["some", "all"])
def test_an_empty_expert_has_a_weight_gradient_of_zero(device, dtype, sizes):
    out = check(EMPTY_EXPERTS.but(depth=sizes, tail=11), device, dtype)
    assert not out[1].any()
    assert not out[4].any()
    check(Product("ragged-m", sizes, 136, 72, tail=11), device, dtype)


@pytest.mark.parametrize("case", [DESCRIPTORS, PAIRS], ids=["descriptors", "pairs"])
def test_tiles_keep_to_their_group_of_ragged_k(device, case):
    check(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["crr", "rcr"])
@pytest.mark.parametrize(
    "case", [EMPTY_EXPERTS, DESCRIPTORS, PAIRS], ids=["empty", "descriptors", "pairs"]
)
def test_a_thousand_repeats_give_equal_bits(case, orders):
    call = ProductCall(case.but(orders=orders), "cuda")
    first = call.check().contiguous().view(torch.int64)
    out = call.blank_out().tensor
    differs = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(1000):
        differs |= call.run(out=out.fill_(math.nan)).view(torch.int64) != first
    assert not differs.any()


def test_a_tile_does_not_spill_into_the_next_group(device, dtype):
    a = torch.ones(16, 128, device=device, dtype=dtype)
    b = torch.ones(2, 128, 128, device=device, dtype=dtype)
    b[1] = 2
    out = pagewarp.grouped_mm(a, b, offs=int32([8, 16], device))
    assert out[:8].eq(128).all()
    assert out[8:].eq(256).all()


@pytest.mark.parametrize("form", RAGGED)
@pytest.mark.parametrize("orders", ORDERS[::2])
@pytest.mark.parametrize("sizes", [(5, 3, 1, 9, 2, 6, 4), (67, 130, 3, 61, 1, 259, 70)], ids=str)
def test_nothing_leaks_from_a_neighbour(device, form, orders, sizes):
    if form == "ragged-k":
        case = Product(form, sizes[:1], 40, sizes, tail=5, orders=orders)
    else:
        case = Product(form, sizes, 40, 72, tail=5, orders=orders)
    for parity, poison in enumerate([math.nan, math.inf]):
        call = ProductCall(case, device)
        want = sums(call.a, call.b, call.ends)
        spoiled = torch.zeros_like(want, dtype=torch.bool)
        groups = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *call.ends]))))
        for group, part in groups[parity::2]:
            if form == "ragged-m":
                call.a[part], call.b[group], spoiled[part] = poison, poison, True
            elif form == "ragged-n":
                call.a[group], call.b[:, part], spoiled[:, part] = poison, poison, True
            else:
                call.a[:, part], call.b[part], spoiled[group] = poison, poison, True
        got = call.run()
        assert_equal(got.masked_fill(spoiled, 0), want.masked_fill(spoiled, 0))
        assert not got[spoiled].isfinite().any()


def test_accumulation_rounds_once(device):
    """257 + 1 is a bfloat16, and 257 alone would round to 256."""
    a = torch.ones(1, 8, 264, device=device, dtype=torch.bfloat16)[..., :257]
    out = pagewarp.grouped_mm(a, a.mT, out=a.new_ones(1, 8, 8), accumulate=True)
    assert out.eq(258).all()


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_interleaved"])
def test_huge_gates(device, activation):
    """The exponential overflows on one side, which must not give NaN."""
    gates, ups = torch.tensor([-3e4, -200, 200, 3e4] * 2), torch.full((8,), 2.0)
    bias = torch.stack([gates, ups], int(activation != "swiglu")).view(1, 16).to(device)
    a = torch.zeros(1, 16, 8, device=device, dtype=torch.bfloat16)
    out = pagewarp.grouped_mm(a, a.mT, bias=bias, activation=activation, out_dtype=torch.float32)
    assert torch.equal(out.cpu(), (2 * gates.relu()).expand(1, 16, 8))


def call_of_length_74(form, device, **options):
    sizes = (19, 3, 42, 10)
    depth = sizes if form == "ragged-k" else 72
    return ProductCall(Product(form, sizes, 48, depth, bias="as_a", **options), device)


@pytest.mark.parametrize("form", RAGGED)
@pytest.mark.parametrize("name", BAD_OFFSETS)
def test_validation_names_the_first_bad_offset(device, form, name, monkeypatch):
    ends, message = BAD_OFFSETS[name]
    call = call_of_length_74(form, device)
    out = call.blank_out().tensor
    with pytest.raises(ValueError, match=f"^{message}"):
        call.run(offs=int32(ends, device), out=out, validate=device != "cpu")
    monkeypatch.setenv("PAGEWARP_VALIDATE", "1")
    with pytest.raises(ValueError, match=f"^{message}"):
        call.run(offs=int32(ends, device), out=out)
    assert out.isnan().all()
    call.check()


@pytest.mark.gpu
@pytest.mark.parametrize("form", RAGGED)
@pytest.mark.parametrize("orders", ["rcr", "crc"])
@pytest.mark.parametrize("guard", [2**16, pytest.param(0, marks=pytest.mark.memcheck)])
def test_bad_offsets_stay_in_bounds(form, orders, guard):
    call = call_of_length_74(form, "cuda", orders=orders, guard=guard)
    for ends, _ in BAD_OFFSETS.values():
        out = call.blank_out()
        out.tensor.zero_()
        call.run(offs=int32(ends, "cuda"), out=out.tensor)
        out.assert_intact()
        assert out.tensor.isfinite().all(), "the NaN around an operand was read"
    call.check()


@pytest.mark.gpu
def test_byte_offsets_beyond_32_bits():
    memory = torch.empty(3 * 2**30, dtype=torch.bfloat16, device="cuda")

    def spread(x, axis):
        """A copy of `x` that spans 5 GiB along `axis`."""
        strides = list(x.stride())
        strides[axis] = 5 * 2**29 // (x.shape[axis] - 1) // 8 * 8
        return memory.as_strided(x.shape, strides).copy_(x)

    for form, orders in itertools.product(FORMS, ["rcr", "crc"]):
        call = ProductCall(SMALL.but(form=form, orders=orders, bias="as_a"), "cuda")
        for name in "a", "b", "bias", "out":
            x = call.blank_out().tensor if name == "out" else getattr(call, name)
            for axis in range(x.dim()):
                if x.stride(axis) != 1:
                    call.assert_right(call.run(**{name: spread(x, axis)}))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["ragged-m", "ragged-k"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_a_margin_changes_no_result(form, tiling):
    sms = torch.cuda.get_device_properties().multi_processor_count
    for left in 1, 2, 3, sms - 31:
        check(TILINGS[tiling].but(form=form, sm_margin=sms - left), "cuda")
    with pytest.raises(ValueError, match=rf"^sm_margin is {sms}\b"):
        check(SMALL.but(sm_margin=sms), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("form", RAGGED)
@pytest.mark.parametrize("tiling", TILINGS)
def test_a_graph_replays_other_offsets(form, tiling):
    case = TILINGS[tiling].but(form=form, bias="as_a", tail=0)
    call = ProductCall(case.but(tokens=tuple(n or 2 for n in case.tokens)), "cuda")
    groups, total = len(call.ends), call.ends[-1]
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call.run()
    halved = [end // 2 for end in call.ends]
    for ends in halved, [0] * groups, [total] * groups, [0] * (groups - 1) + [total], call.ends:
        call.ends = ends
        call.offs.copy_(int32(ends, "cuda"))
        out.fill_(math.nan)
        graph.replay()
        call.assert_right(out)


@pytest.mark.gpu
def test_two_streams_share_nothing():
    cases = TILINGS["shallow"], TILINGS["shallow"].but(form="ragged-k", orders="crr", seed=1)
    calls = [ProductCall(case, "cuda", draw=randn) for case in cases]
    alone = [call.run() for call in calls]
    streams, results = [torch.cuda.Stream() for _ in calls], [[] for _ in calls]
    torch.cuda.synchronize()
    for _ in range(100):
        for call, stream, outs in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outs.append(call.run())
    torch.cuda.synchronize()
    for want, outs in zip(alone, results, strict=True):
        assert same_bits(torch.stack(outs), want.expand(len(outs), *want.shape))


@pytest.mark.gpu
def test_a_product_waits_for_the_one_before():
    """Each launch may begin early, and reads what the one before it writes."""
    x = ProductCall(Product("ragged-m", (300, 41, 700), 256, 256), "cuda")
    shift = torch.eye(256, device="cuda", dtype=x.dtype).roll(1, 1).expand(3, -1, -1)
    out = x.a
    for _ in range(50):
        out = pagewarp.grouped_mm(out, shift, offs=x.offs)
    assert_equal(out, x.a.roll(50, 1))


def test_the_number_of_threads_changes_no_bit():
    call = ProductCall(TILINGS["shallow"], "cpu", torch.float32, draw=randn)
    threads = torch.get_num_threads()
    try:
        results = []
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(call.run())
    finally:
        torch.set_num_threads(threads)
    assert same_bits(*results)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tiling", "form", "orders", "options"),
    [
        ("narrow", "ragged-m", "rcr", {"bias": "as_a", "activation": "swiglu"}),
        ("narrow", "ragged-n", "rrr", {"bias": "float32", "features": 131, "depth": 67}),
        ("shallow", "ragged-m", "crc", {"accumulate": True, "features": 131}),
        ("shallow", "ragged-k", "rcr", {"float32_out": True, "bias": "as_a", "features": 131}),
        ("shallow", "batched", "ccr", {"activation": "swiglu_interleaved", "bias": "float32"}),
        ("deep", "ragged-m", "rrr", {"activation": "swiglu"}),
        ("deep", "ragged-k", "crr", {"accumulate": True, "float32_out": True}),
    ],
)
def test_unguarded(device, tiling, form, orders, options):
    """Without guards, so that the sanitizer sees a read one element out of bounds."""
    check(TILINGS[tiling].but(form=form, orders=orders, guard=0, **options), device)
