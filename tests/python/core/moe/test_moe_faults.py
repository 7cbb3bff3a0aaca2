"""Bad ids, NaN where nothing may be read, extreme scales, and bits that must not change."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.experts import (
    QUANTISED,
    each_format,
    each_quantised,
    each_regime,
    random_layer,
    random_routing,
)
from support.memory import FP8, poison_free_memory, same_bits


@each_format
@each_regime
@pytest.mark.parametrize(
    ("index_type", "strays"),
    [
        (torch.int32, [-1, 4, -(2**31), 2**31 - 1]),
        (torch.int64, [2**32, 2**32 + 1, -(2**32), 2**63 - 1]),
    ],
    ids=["int32", "int64"],
)
def test_an_id_out_of_range_adds_nothing(device, format, regime, index_type, strays):
    layer = random_layer(device, format, regime, bias=torch.float32)
    layer.ids = layer.ids.to(index_type)
    for n, stray in enumerate(strays):
        layer.ids[n, n % 2] = layer.ids[-1 - n] = stray
    layer.weights[layer.local_ids() < 0] = math.nan
    layer.x[-len(strays) :] = math.nan
    assert not layer.check()[-len(strays) :].any()


@each_format
@each_regime
def test_no_route_at_all(device, format, regime):
    layer = random_layer(device, format, regime, bias=torch.float32)
    assert not layer.run(ids=layer.ids * 0 - 1, out=torch.full_like(layer.x, math.nan)).any()


@each_format
@each_regime
def test_a_token_may_choose_an_expert_twice(device, format, regime):
    random_layer(device, format, regime, experts=2, k=5).check()


@each_format
@each_regime
def test_nan_in_unused_experts_and_in_the_workspace(device, format, regime):
    layer = random_layer(
        device, format, regime, experts=5, hidden=160, inner=96, bias=torch.float32
    )
    layer.ids |= 1  # Leaves experts 1 and 3, and the id 5 of none.
    expected = layer.check()
    for stored in layer.gate_up, layer.down:
        for tensor in {stored.data, stored.scale} - {None}:
            tensor.view(torch.uint8)[0::2] = 0xFF
    layer.gate_up_bias[0::2] = layer.down_bias[0::2] = math.nan
    arguments = layer.arguments()
    poison_free_memory(device)
    assert same_bits(pagewarp.moe(**arguments), expected)


@each_format
@each_regime
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_nan_in_a_token_stays_in_its_row(device, format, regime, activation):
    layer = random_layer(device, format, regime, hidden=160, inner=96, activation=activation)
    expected = layer.run()
    layer.x[1::3, 5] = math.nan
    got = layer.run()
    assert got[1::3].isnan().all()
    got[1::3] = expected[1::3]
    assert same_bits(got, expected)


@each_regime
def test_mxfp4_scale_255_is_not_a_number(device, regime):
    layer = random_layer(device, "mxfp4", regime)
    layer.down.scale[:, 7, 1] = 255
    assert layer.run().isnan().all(0).nonzero().flatten().tolist() == [7]


@each_regime
def test_fp8_code_for_nan_is_not_a_number(device, regime):
    layer = random_layer(device, "fp8-block", regime)
    layer.down.data.view(torch.uint8)[:, 5, 7] = 0x7F
    assert layer.run().isnan().any(0).nonzero().tolist() == [[5]]


@each_regime
def test_fp8_zeros_give_zeros(device, regime):
    layer = random_layer(device, "fp8-block", regime, inner=256)
    layer.x[2] = layer.x[3, :128] = 0
    layer.gate_up.scale[:, 0] = 0  # The first 128 inner features are then 0.
    layer.down.data.view(torch.uint8)[:, 128:] = 0
    layer.down.scale[:, 1] = 0
    got = layer.check()
    assert not got[2].any()
    assert not got[:, 128:].any()


@each_quantised
@each_regime
def test_a_token_of_zeros_among_ones_and_a_block_of_zeros(device, format, regime):
    layer = random_layer(device, format, regime)
    layer.x.fill_(1)
    layer.x[2] = 0
    layer.down.zero_from(128)
    got = layer.check()
    assert not got[2].any()
    assert not got[:, 128:].any()


@each_quantised
@pytest.mark.parametrize("tokens", [16, 64], ids=["streaming", "tiled"])
def test_nan_in_tokens_that_do_not_exist(device, format, tokens):
    layer = random_layer(device, format, tokens=tokens, experts=3, k=1)
    layer.ids[:, 0] = torch.tensor([0, 0, 0, 2] + [-1] * (tokens - 4))
    layer.x[4:] = layer.weights[4:] = 0
    expected = layer.check()
    layer.x[4:] = layer.weights[4:] = math.nan
    arguments = layer.arguments()
    poison_free_memory(device)
    assert same_bits(pagewarp.moe(**arguments), expected)


@each_quantised
@each_regime
def test_scales_of_a_dead_expert(device, format, regime):
    layer = random_layer(device, format, regime, experts=2, k=1)
    expected, dead = layer.run(), layer.ids[:, 0] == 1
    layer.gate_up.kill(1)
    layer.down.kill(1)
    got = layer.run()
    assert got[dead].abs().max() < 1e-30
    assert same_bits(got[~dead], expected[~dead])


@each_regime
def test_fp8_width_that_ends_inside_a_block(device, regime):
    layer = random_layer(device, "fp8-block", regime, k=1, hidden=160, inner=48)
    layer.x.fill_(1)
    for stored in layer.gate_up, layer.down:
        stored.data = torch.ones(stored.data.shape, device=device).to(FP8)
        stored.scale.fill_(1)
    layer.gate_up.scale[..., 1] = 2
    assert (layer.run() == (128 + 2 * 32) ** 2 * 48).all()


@each_format
@each_regime
def test_repeats_give_the_same_bits(device, format, regime):
    arguments = random_layer(device, format, regime, experts=8, k=6).arguments()
    first, *others = [pagewarp.moe(**arguments) for _ in range(30 if device == "cuda" else 2)]
    assert all(same_bits(first, other) for other in others)


@each_format
def test_a_token_has_the_same_bits_in_any_batch(device, format):
    options = {"bias": torch.float32, "batch_invariant": True}
    layer = random_layer(device, format, tokens=300, k=3, hidden=288, inner=192, **options)
    whole = layer.check()
    for rows in slice(0, 1), slice(299, 300), slice(5, 15), slice(100, 170):
        assert same_bits(layer.of_tokens(rows).run(), whole[rows]), rows


@each_format
def test_threads_do_not_change_the_bits(format):
    layer, threads = random_layer("cpu", format, "tiled"), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = layer.run()
        torch.set_num_threads(3)
        assert same_bits(layer.run(), alone)
    finally:
        torch.set_num_threads(threads)


@each_format
@each_regime
def test_layers_back_to_back(device, format, regime):
    """Each reads the last one's result and reuses its workspace, with no kernel between them."""
    layers = [random_layer(device, format, regime, gain=2, limit=2.0, seed=n) for n in range(4)]
    calls, results = [layer.arguments() for layer in layers], [layers[0].x]
    for arguments in calls:
        results.append(pagewarp.moe(**arguments | {"x": results[-1]}))
    for n, layer in enumerate(layers):
        replace(layer, x=results[n]).check(results[n + 1])


@each_format
@each_regime
def test_a_margin_changes_no_bit(device, format, regime):
    layer = random_layer(device, format, regime, experts=8)
    sms = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 132
    expected = layer.run()
    for margin in 16, sms - 1:
        assert same_bits(layer.run(sm_margin=margin), expected), margin


@pytest.mark.gpu
@each_format
@each_regime
def test_a_graph_replays_with_other_routings(format, regime):
    layer = random_layer("cuda", format, regime, experts=8)
    arguments, graph = layer.arguments(), torch.cuda.CUDAGraph()
    pagewarp.moe(**arguments)
    with torch.cuda.graph(graph):
        out = pagewarp.moe(**arguments | {"x": pagewarp.moe(**arguments)})
    ids = random_routing(len(layer.x), 8, 2, "cuda", seed=1)[0]
    for routing in ids, ids * 0 + 7, ids * 0 - 1, ids - 3:
        layer.ids.copy_(routing)
        graph.replay()
        assert same_bits(out, layer.run(x=layer.check()))


def repeated(layer, times):
    return {name: getattr(layer, name).repeat(times, 1) for name in ("x", "ids", "weights")}


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8-block"])
def test_tokens_past_32_bit_offsets(format):
    layer = random_layer(
        "cuda", format, tokens=8, experts=1, k=1, hidden=2048, batch_invariant=True
    )
    many = repeated(layer, 2**17 + 1)
    got, expected = layer.run(**many, out=many["x"]), layer.check()
    assert same_bits(got[:8], expected)
    assert same_bits(got[-8:], expected)


@pytest.mark.gpu
def test_a_product_of_4096_by_128_past_32_bit_offsets():
    """As the first product, then as the second. One test, since a case holds up to 21 GiB."""
    for format, (hidden, inner) in itertools.product(QUANTISED, [(128, 2048), (4096, 128)]):
        layer = random_layer("cuda", format, tokens=8, experts=1, k=1, hidden=hidden, inner=inner)
        many = repeated(layer, 2**17 + 1)
        got = layer.run(**many, out=many["x"])
        ends = torch.cat([got[:8], got[-8:]])
        del many, got
        torch.cuda.empty_cache()
        layer.of_tokens([*range(8)] * 2).check(ends)
        assert same_bits(ends[:8], ends[8:]), (format, hidden)


@pytest.mark.gpu
@each_format
@each_regime
def test_experts_past_32_bit_offsets(format, regime):
    layer = random_layer("cuda", format, regime, experts=2)
    packed = pagewarp.pack_experts(layer.down.data, layer.down.scale, format=format)
    data = packed.data
    strides = (2**32 + 256) // data.element_size(), *data.stride()[1:]
    apart = data.new_empty_strided(data.shape, strides).copy_(data)
    assert same_bits(layer.run(down=replace(packed, data=apart)), layer.run())
