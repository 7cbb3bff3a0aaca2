"""Widths, routings and options, in each format and regime."""

from dataclasses import replace

import pytest
import torch

from support.experts import FORMATS, each_format, each_regime, random_layer, random_routing
from support.memory import Guarded, int32, same_bits

WIDTHS = [
    (format, hidden, inner)
    for format in FORMATS
    for hidden, inner in [(32, 32), (160, 48), (160, 96), (288, 192), (288, 288)]
    if inner % 32 == 0 or format in ("plain", "fp8-block")
]


@each_regime
@pytest.mark.parametrize(("format", "hidden", "inner"), WIDTHS)
def test_widths_that_end_inside_a_block(device, format, regime, hidden, inner):
    layer = random_layer(device, format, regime, hidden=hidden, inner=inner, bias=torch.float32)
    out = Guarded(layer.x.shape, device, style="gaps")
    assert layer.run(out=out.tensor) is out.tensor
    layer.check(out.tensor)
    out.assert_intact()


@each_format
@each_regime
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (33, 6), (33, 9)])
def test_numbers_of_experts_and_choices(device, format, regime, experts, k):
    random_layer(device, format, regime, experts=experts, k=k, hidden=128, inner=64).check()


@each_format
@pytest.mark.parametrize("tokens", [40, 512, 513, 1100])
def test_the_most_experts(device, format, tokens):
    layer = random_layer(device, format, tokens=tokens, experts=1024, k=8, hidden=32, inner=32)
    layer.ids = layer.ids | 7  # The last expert is in use, and the reference has fewer to visit.
    layer.ids[0, 0] = 0
    layer.check()


@each_format
def test_one_token(device, format):
    random_layer(device, format, tokens=1, experts=16, k=8).check()


@each_format
@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 9, 40])
def test_a_depth_that_is_split_among_warps(device, format, tokens):
    """The busiest expert's tokens decide the number of splits, and the last of those ends early."""
    options = {"experts": 12, "k": 2, "hidden": 3744, "inner": 96, "bias": torch.float32}
    layer = random_layer(device, format, tokens=tokens, **options)
    layer.ids[:, 0] = 3
    layer.check()


@pytest.mark.gpu
@each_format
def test_one_crowded_expert_among_many_overflows_a_split_tile(format):
    layer = random_layer("cuda", format, tokens=108, experts=100, k=1, hidden=1024, inner=32)
    layer.ids[:, 0] = torch.arange(108).clamp(max=99)
    layer.check()


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("inner", [256, 384, 1376, 2176])
def test_even_and_odd_numbers_of_tiles_for_a_cluster(format, inner):
    layer = random_layer("cuda", format, tokens=300, experts=3, hidden=2 * inner, inner=inner)
    layer.check()


@pytest.mark.gpu
def test_more_routes_than_the_sort_takes_in_one_batch():
    random_layer("cuda", tokens=50_001, experts=600, k=3, hidden=32, inner=16).check()


@each_format
@pytest.mark.parametrize(
    "counts",
    [
        [0, 0, 0, 0, 0, 0, 0, 64],
        [17, 0, 1, 16, 0, 0, 33, 15, 0, 0, 0, 0],
        [0, 700, 0],
        [*range(1, 194, 16), 0, 32, 64, 128, 160, 192, 0, 257, 385, 1700],
    ],
    ids=["streaming-one", "streaming-uneven", "tiled-one", "tiled-each-height"],
)
def test_tokens_of_each_expert(device, format, counts):
    layer = random_layer(device, format, tokens=sum(counts), experts=len(counts), k=1, hidden=128)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    replace(layer, ids=ids[order, None].to(device)).check()


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("tokens", [60, 1500], ids=["streaming", "tiled"])
def test_more_tiles_than_the_gpu_runs_at_once(format, tokens):
    random_layer("cuda", format, tokens=tokens, experts=64, k=8, hidden=512, inner=256).check()


@each_format
@each_regime
@pytest.mark.parametrize(
    ("activation", "limit"),
    [("swiglu", 2.5), ("swiglu_oai", None), ("swiglu_oai", 3.0), ("geglu", None), ("geglu", 4.0)],
)
def test_activations(device, format, regime, activation, limit):
    options = {"activation": activation, "limit": limit, "bias": torch.bfloat16}
    random_layer(device, format, regime, hidden=128, gain=4, **options).check()


@pytest.mark.parametrize(("activation", "gate"), [("swiglu", -7), ("geglu", -3)])
def test_gates_that_are_nearly_shut(device, dtype, activation, gate):
    """A sigmoid from an approximate tanh would lose its digits here."""
    layer = random_layer(device, dtype=dtype, gain=0.1, bias=torch.float32, activation=activation)
    layer.gate_up_bias[:, :128], layer.down_bias = gate, None
    layer.check()


def test_an_infinite_limit_is_none(device):
    layer = random_layer(device, gain=8, activation="swiglu_oai", limit=float("inf"))
    assert not same_bits(layer.check(), layer.run(limit=None))


@each_regime
@pytest.mark.parametrize("absent", ["gate_up_bias", "down_bias"])
def test_one_bias_and_weights_in_the_type_of_the_tokens(device, dtype, regime, absent):
    layer = random_layer(device, "plain", regime, dtype=dtype, bias=dtype)
    replace(layer, weights=(2.5 * layer.weights).to(dtype), **{absent: None}).check()


@each_regime
@pytest.mark.parametrize("format", ["plain", "mxfp4", "int4"])
def test_interleaved_rows(device, format, regime):
    options = {"activation": "swiglu_oai", "bias": torch.bfloat16, "interleaved": True}
    random_layer(device, format, regime, hidden=288, inner=96, **options).check()


@each_format
@pytest.mark.parametrize("tokens", [20, 150], ids=["streaming", "tiled"])
def test_expert_map(device, format, tokens):
    layer = random_layer(device, format, tokens=tokens, experts=3, k=3, bias=torch.float32)
    layer.expert_map = int32([-1, 2, -1, 0, 3, -1, 1, -7, 2**31 - 1, -1], device)
    layer.ids = random_routing(tokens, 12, 3, device)[0] - 1
    assert (layer.local_ids() < 0).all(1).any()
    layer.check()


@each_format
@each_regime
def test_views_with_gaps(device, format, regime):
    """Each is cut from a larger tensor, as a shard or a fused projection's part is."""

    def with_gaps(tensor):
        larger = tensor.new_zeros([2 * size for size in tensor.shape[:-1]] + [1024])
        return larger[(*map(slice, tensor.shape),)].copy_(tensor)

    layer = random_layer(device, format, regime, bias=torch.float32)
    given = layer.arguments()
    changes = {name: with_gaps(x) for name, x in given.items() if torch.is_tensor(x)}
    for name in ("gate_up", "down") if format == "fp8-block" else ():
        data, scale = with_gaps(given[name].data), with_gaps(given[name].scale)
        changes[name] = replace(given[name], data=data, scale=scale)
    changes["weights"] = layer.weights.T.contiguous().T
    assert same_bits(layer.run(**changes), layer.run())


@each_format
@each_regime
def test_out_may_be_x(device, format, regime):
    layer = random_layer(device, format, regime)
    expected = layer.run()
    assert same_bits(layer.run(out=layer.x), expected)


@each_format
def test_no_tokens(device, format):
    assert random_layer(device, format, tokens=0).run().shape == (0, 256)


@pytest.mark.memcheck
@each_format
@each_regime
def test_unguarded(device, format, regime):
    layer = random_layer(
        device, format, regime, experts=3, hidden=160, inner=96, bias=torch.float32
    )
    layer.ids[1] = -1
    layer.check()


@each_format
@pytest.mark.parametrize("tokens", [7, 8, 9])
def test_as_many_routes_as_a_warp_has_lanes(device, format, tokens):
    """Up to 32 are sorted by votes. One expert here needs two tiles, and the last id is none."""
    layer = random_layer(device, format, tokens=tokens, experts=40, k=4)
    layer.ids[:, :3], layer.ids[-1, -1] = 39, -1
    layer.check()
