"""`grouped_mm` by packed weights: extreme scales, NaN where nothing is read, and bad offsets."""

import math

import pytest
import torch

import pagewarp
from support.experts import QUANTISED, Stored, each_quantised, each_regime
from support.memory import FP8, int32, poison_free_memory, randn, same_bits
from support.packed_products import SIZES, random_product
from support.products import BAD_OFFSETS


@each_quantised
@each_regime
def test_zeros_give_zeros(device, format, regime):
    product = random_product(device, format, SIZES[regime], features=256, depth=256)
    product.a.fill_(1)
    product.a[1] = product.a[2, :128] = 0
    product.stored.zero_from(128)
    got = product.check()
    assert not got[1].any()
    assert not got[:, 128:].any()


@each_quantised
@each_regime
def test_a_dead_expert_under_swiglu_and_a_second_product(device, format, regime):
    rows = {"streaming": 5, "tiled": 40}[regime]
    first = random_product(device, format, (rows, rows), features=320, tail=0, activation="swiglu")
    second = random_product(device, format, (rows, rows), tail=0)
    expected = second.run(a=first.run())
    for product in first, second:
        product.stored.kill(1)
    got = second.run(a=first.run())
    assert got[rows:].abs().max() < 1e-30
    assert same_bits(got[:rows], expected[:rows])


@each_quantised
@each_regime
def test_a_width_that_ends_inside_a_block(device, format, regime):
    product = random_product(device, format, SIZES[regime], features=96, depth=160, tail=0)
    product.a.fill_(1)
    ones = torch.ones(5, 96, 160, dtype=torch.uint8)
    scale = torch.tensor([1.0, 1, 1, 1, 2]).repeat(5, 96, 1)
    product.stored = {
        "fp8-block": Stored(format, ones.to(FP8), scale[:, :1, 3:]),
        "mxfp4": Stored.of_codes(format, 2 * ones, (126 + scale).byte()),
        "int4": Stored.of_codes(format, 9 * ones, scale.bfloat16()),
    }[format].to(device)
    assert (product.run() == 192).all()


@each_quantised
@pytest.mark.parametrize("rows", [16, 64], ids=["streaming", "tiled"])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_nan_in_rows_and_experts_that_do_not_exist(device, format, rows, activation):
    options = {"tail": rows - 4, "bias": torch.float32, "activation": activation}
    product = random_product(device, format, (3, 0, 1), **options)
    expected = product.run(a=product.a.nan_to_num(0))
    product.stored.data.view(torch.uint8)[1] = product.stored.scale.view(torch.uint8)[1] = 0xFF
    product.bias[1] = math.nan
    arguments = product.arguments()
    poison_free_memory(device)
    got = pagewarp.grouped_mm(**arguments)
    product.assert_right(got)
    assert same_bits(got, expected)


@each_quantised
@each_regime
def test_nan_in_a_row_stays_there(device, format, regime):
    product = random_product(device, format, SIZES[regime], tail=0)
    expected = product.run()
    product.a[1::3, 5] = math.nan
    got = product.run()
    assert got[1::3].isnan().all()
    got[1::3] = expected[1::3]
    assert same_bits(got, expected)


@pytest.mark.gpu
def test_rows_past_32_bit_offsets():
    """One test for all formats, so that parallel workers do not each hold 8 GiB."""
    for format in QUANTISED:
        product = random_product("cuda", format, (16,), features=4096, depth=128, tail=0)
        product.a[8:] = product.a[:8]
        got = product.run(a=product.a[:8].repeat(2**17 + 1, 1), offs=int32([2**20 + 8], "cuda"))
        ends = torch.cat([got[:8], got[-8:]])
        del got
        product.assert_right(ends)
        assert same_bits(ends[:8], ends[8:]), format
    torch.cuda.empty_cache()


def product_of_74_rows(device, format, regime, **options):
    """With the offsets to put before four bad ones. Idle groups make the rows few for each."""
    idle = (0,) * {"streaming": 6, "tiled": 0}[regime]
    sizes = *idle, 19, 3, 42, 10
    return random_product(device, format, sizes, tail=0, bias=torch.float32, **options), idle


@pytest.mark.parametrize("name", BAD_OFFSETS)
def test_validation_names_the_first_bad_offset(device, name, monkeypatch):
    ends, message = BAD_OFFSETS[name]
    product, _ = product_of_74_rows(device, "int4", "tiled")
    given = {"offs": int32(ends, device), "out": product.blank_out().tensor}
    with pytest.raises(ValueError, match=f"^{message}"):
        product.run(**given, validate=device != "cpu")
    monkeypatch.setenv("PAGEWARP_VALIDATE", "1")
    with pytest.raises(ValueError, match=f"^{message}"):
        product.run(**given)
    assert given["out"].isnan().all()
    product.check()


@pytest.mark.gpu
@each_quantised
@each_regime
@pytest.mark.parametrize("guard", [2**16, pytest.param(0, marks=pytest.mark.memcheck)])
def test_bad_offsets_stay_in_bounds(format, regime, guard):
    product, idle = product_of_74_rows("cuda", format, regime, guard=guard)
    for ends, _ in BAD_OFFSETS.values():
        for offs in [*idle, *ends], (ends * 3)[: len(product.offs)]:
            out = product.blank_out(guard)
            product.run(offs=int32(offs, "cuda"), out=out.tensor.zero_())
            out.assert_intact()
            assert out.tensor.isfinite().all(), f"the NaN around a was read under {offs}"
    product.check()


@pytest.mark.gpu
@each_quantised
@each_regime
def test_a_graph_replays_with_other_offsets(format, regime):
    product = random_product("cuda", format, SIZES[regime], tail=0, bias=torch.float32)
    arguments, graph = product.arguments(), torch.cuda.CUDAGraph()
    pagewarp.grouped_mm(**arguments)
    with torch.cuda.graph(graph):
        out = pagewarp.grouped_mm(**arguments)
    first, rows = product.offs.tolist(), len(product.a)
    for ends in [end // 2 for end in first], [0] * 5, [rows] * 5, [0, 0, 0, 0, rows], first:
        product.offs.copy_(int32(ends, "cuda"))
        out.fill_(math.nan)
        graph.replay()
        product.assert_right(out)


@each_quantised
@each_regime
def test_products_back_to_back(device, format, regime):
    """Each reads the last one's result and reuses its workspace, with no kernel between them."""
    product = random_product(device, format, SIZES[regime], features=160)
    arguments, results = product.arguments(), [randn(*product.a.shape, device=device)]
    for _ in range(4):
        results.append(pagewarp.grouped_mm(**arguments | {"a": results[-1]}))
    for n in range(4):
        product.a = results[n]
        product.assert_right(results[n + 1])


@each_quantised
@each_regime
def test_repeats_and_margins_change_no_bit(device, format, regime):
    arguments = random_product(device, format, SIZES[regime]).arguments()
    sms = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 132
    expected = pagewarp.grouped_mm(**arguments)
    for margin in [0, 16, sms - 1] * (10 if device == "cuda" else 1):
        assert same_bits(pagewarp.grouped_mm(**arguments, sm_margin=margin), expected), margin
