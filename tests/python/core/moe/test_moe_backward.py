"""The layer's gradients against float64, over shapes, routings, options and layouts."""

import math
from dataclasses import replace
from itertools import combinations

import pytest
import torch

import pagewarp
from support.expert_gradients import (
    NAMES,
    assert_same_gradients,
    check_gradients,
    gradients,
    incoming,
    layer_with_counts,
    leaves_of,
)
from support.experts import Stored, each_regime, random_layer
from support.memory import Guarded, int32, same_bits, small_integers

each_activation = pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu"])


@each_regime
@each_activation
def test_every_type_and_activation(device, dtype, regime, activation):
    check_gradients(random_layer(device, regime=regime, dtype=dtype, activation=activation))


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_the_wider_tile_keeps_the_preactivation_too(half):
    layer = layer_with_counts("cuda", [330, 0, 17, 161], dtype=half, hidden=2048, inner=256)
    check_gradients(layer)


@each_regime
def test_training_changes_no_bit_of_the_result(device, dtype, regime):
    layer = random_layer(device, regime=regime, dtype=dtype, bias=dtype, limit=2.0)
    assert same_bits(layer.run(**leaves_of(layer)).detach(), layer.run())


@each_activation
@pytest.mark.parametrize(("limit", "step"), [(1.0, 1 / 64), (None, 1 / 16), (math.inf, 1 / 16)])
def test_limits(device, activation, limit, step):
    """The pre-activation is exact. Rounded across a limit, it would swamp every other error."""
    layer = random_layer(device, regime="tiled", hidden=192, activation=activation, limit=limit)
    layer.x = small_integers(*layer.x.shape, device=device)
    layer.gate_up.data = small_integers(4, 256, 192, device=device, seed=1) * step
    layer.gate_up_bias = small_integers(4, 256, device=device, seed=2) * 4 * step
    check_gradients(layer)


@each_activation
def test_a_value_on_the_limit_has_a_gradient_as_in_clamp(device, activation):
    layer = random_layer(device, bias=torch.float32, activation=activation, limit=2.0, inner=32)
    layer.gate_up.data.zero_()
    gates = torch.tensor([2, 2.5, -2.5, 1], device=device).repeat(8)
    ups = torch.tensor([2, -2, 2.5, -2.5], device=device).repeat_interleave(8)
    layer.gate_up_bias[:] = torch.cat([gates, ups])
    got = check_gradients(layer, gradients(layer, ["gate_up", "gate_up_bias"]))
    assert torch.equal(got["gate_up_bias"].any(0), torch.cat([gates <= 2, ups.abs() <= 2]))


@pytest.mark.parametrize("wide", [(), ("gate_up_bias",), ("down_bias", "weights")], ids=str)
def test_biases_and_routing_weights_in_either_type(device, dtype, wide):
    layer = random_layer(device, regime="tiled", dtype=dtype, bias=dtype)
    layer.weights = layer.weights.to(dtype)
    check_gradients(replace(layer, **{name: getattr(layer, name).float() for name in wide}))


@pytest.mark.parametrize("absent", ["gate_up_bias", "down_bias"])
def test_one_bias_alone(device, absent):
    check_gradients(replace(random_layer(device, bias=torch.bfloat16), **{absent: None}))


@each_regime
@pytest.mark.parametrize(
    ("hidden", "inner"),
    [(32, 16), (96, 48), (160, 80), (224, 208), (288, 144), (544, 272), (1056, 32), (64, 1040)],
)
def test_widths(device, regime, hidden, inner):
    options = {"hidden": hidden, "inner": inner, "bias": torch.bfloat16}
    check_gradients(random_layer(device, regime=regime, experts=3, **options))


COUNTS = {
    "ragged": [0, 1, 7, 0, 0, 64, 65, 15, 16, 17, 0],
    "around-tiles": [127, 128, 129, 63, 255, 256, 257, 31, 33],
    "all-on-the-first": [300, 0, 0],
    "all-on-the-last": [0, 0, 0, 301],
    "one-expert": [70],
    "hundreds": [385, 700, 3, 512],
    "thousands": [2, 3001, 0, 1100],
    "many-experts": [n * 7 % 5 * (n % 3) for n in range(300)],
}


@pytest.mark.parametrize("name", COUNTS)
def test_routes_of_each_expert(device, name):
    options = (
        {"hidden": 160, "inner": 80} if len(COUNTS[name]) < 99 else {"hidden": 32, "inner": 32}
    )
    check_gradients(layer_with_counts(device, COUNTS[name], bias=torch.bfloat16, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_more_tiles_than_sms(half):
    options = {"hidden": 1184, "inner": 720, "dtype": half, "bias": half}
    check_gradients(layer_with_counts("cuda", [900, 0, 2500, 130, 1, 640, 77, 1300], 4, **options))


@pytest.mark.gpu
def test_the_most_experts():
    check_gradients(random_layer("cuda", tokens=40, experts=1024, k=4, hidden=64, inner=32))


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(1, 8, 8), (1, 16, 6), (40, 4, 1), (33, 2, 5), (9, 40, 33)]
)
def test_tokens_and_choices(device, tokens, experts, k):
    options = {"tokens": tokens, "experts": experts, "k": k, "hidden": 96, "inner": 64}
    check_gradients(random_layer(device, bias=torch.bfloat16, **options))


@each_regime
def test_expert_map_and_long_ids(device, regime):
    layer = random_layer(device, regime=regime, experts=6, k=3, bias=torch.bfloat16)
    layer.ids, layer.expert_map = layer.ids.long() + 1, int32([0, 3, -1, 0, 9, 5], device)
    check_gradients(layer)


def test_routing_weights_of_zero_and_of_either_sign(device):
    layer = random_layer(device, regime="tiled", bias=torch.bfloat16)
    layer.weights[::3, 0] = 0
    layer.weights[1::3] *= -2.5
    assert check_gradients(layer)["weights"].all()


@each_regime
def test_each_subset_of_gradients_has_the_same_bits(device, regime):
    layer = random_layer(device, regime=regime, hidden=96, inner=48, bias=torch.bfloat16)
    every = check_gradients(layer)
    for size in range(1, len(NAMES)):
        for names in combinations(NAMES, size):
            assert_same_gradients(gradients(layer, names), every)


def with_gaps(tensor):
    return Guarded(tensor.shape, tensor.device, tensor.dtype, "gaps").tensor.copy_(tensor)


@each_regime
def test_inputs_with_nan_between_their_rows(device, regime):
    layer = random_layer(device, regime=regime, hidden=160, inner=80, bias=torch.bfloat16)
    apart = {name: with_gaps(x.detach()) for name, x in leaves_of(layer).items()}
    apart |= {name: Stored("plain", apart[name]) for name in ("gate_up", "down")}
    spread = replace(layer, **apart, ids=layer.ids.T.contiguous().T)
    got = gradients(spread, grad=with_gaps(incoming(layer)))
    assert_same_gradients(got, check_gradients(layer))


LAYOUTS = {
    "one-number": lambda grad: grad[0, 0].expand_as(grad),
    "one-row": lambda grad: grad[0].expand_as(grad),
    "one-column": lambda grad: grad[:, :1].expand_as(grad),
    "transposed": lambda grad: grad.T.contiguous().T,
    "unaligned": lambda grad: torch.nn.functional.pad(grad, (1, 0))[:, 1:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_incoming_gradient(device, layout):
    layer = random_layer(device, regime="tiled", bias=torch.bfloat16)
    grad = LAYOUTS[layout](incoming(layer))
    assert_same_gradients(gradients(layer, grad=grad), gradients(layer, grad=grad.contiguous()))


def test_every_token_in_one_row_of_memory(device):
    layer = random_layer(device, regime="tiled")
    x = layer.x[0].expand_as(layer.x)
    expected = gradients(replace(layer, x=x.contiguous()))
    assert_same_gradients(gradients(replace(layer, x=x)), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_backward_pass_does_not_depend_on_out(device, in_place):
    def into_out(x, **given):
        x = x.clone()
        out = x if in_place else torch.empty_like(x.detach())
        assert pagewarp.moe(x, **given, out=out) is out
        return out.mul_(1)

    layer = random_layer(device)
    assert_same_gradients(gradients(layer, function=into_out), gradients(layer))


@pytest.mark.memcheck
@pytest.mark.parametrize(("hidden", "inner"), [(160, 80), (544, 272)], ids=["narrow", "idle-cta"])
def test_unguarded(device, hidden, inner):
    """Five tiles of features leave a CTA of the last cluster with boxes wholly out of bounds."""
    options = {"hidden": hidden, "inner": inner, "bias": torch.bfloat16}
    for counts in [9, 0, 14], [130, 0, 1, 300]:
        check_gradients(layer_with_counts(device, counts, 3, **options))


@pytest.mark.parametrize("counts", [[3, 0, 17, 9], [3, 0, 17, 15]], ids=["votes", "counts"])
def test_each_sort_of_few_routes_gives_the_backward_passes_order(device, counts):
    check_gradients(layer_with_counts(device, counts + [0] * 4, k=3))
