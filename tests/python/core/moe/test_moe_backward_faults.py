"""The layer's gradients with bad ids and NaN where nothing may be read, and their bits."""

import gc
import math
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.expert_gradients import (
    assert_same_gradients,
    by_autograd,
    check_gradients,
    gradients,
    incoming,
    layer_with_counts,
    leaves_of,
)
from support.experts import each_regime, random_layer, random_routing
from support.memory import poison_free_memory, same_bits

ODD = {"hidden": 160, "inner": 80, "bias": torch.bfloat16}


def in_poisoned_memory(layer, grad=None):
    """The pre-activation, both workspaces and the gradients start as NaN."""
    leaves, grad = leaves_of(layer), incoming(layer) if grad is None else grad
    poison_free_memory(layer.x.device.type)
    out = layer.run(**leaves)
    poison_free_memory(layer.x.device.type)
    return by_autograd(out, leaves, grad)


@each_regime
@pytest.mark.parametrize(
    ("index_type", "strays"),
    [(torch.int32, [-1, 4, -(2**31), 2**31 - 1]), (torch.int64, [2**32, -(2**32), 2**63 - 1])],
    ids=["int32", "int64"],
)
def test_ids_out_of_range_and_padding_tokens(device, regime, index_type, strays):
    layer = random_layer(device, regime=regime, **ODD)
    layer.ids = layer.ids.to(index_type)
    for n, stray in enumerate(strays):
        layer.ids[1 + n, n % 2] = stray
    padding, grad = [0, 7, -1], incoming(layer)
    layer.ids[padding] = -1
    expected = check_gradients(layer)

    nowhere = layer.local_ids() < 0
    layer.weights[nowhere] = layer.x[padding] = grad[padding] = math.nan
    got = in_poisoned_memory(layer, grad)
    assert_same_gradients(got, expected)
    assert not got["weights"][nowhere].any()
    assert not got["x"][padding].any()


@each_regime
def test_nan_in_idle_experts(device, regime):
    layer = random_layer(device, regime=regime, experts=5, **ODD)
    layer.ids |= 1  # Leaves experts 1 and 3, and the id 5 of none.
    expected = check_gradients(layer)
    for tensor in layer.gate_up.data, layer.down.data, layer.gate_up_bias, layer.down_bias:
        tensor[0::2] = math.nan
    got = in_poisoned_memory(layer)
    assert_same_gradients(got, expected)
    assert not any(got[name][0::2].any() for name in got.keys() - {"x", "weights"})


@pytest.mark.parametrize("spoiled", ["x", "grad"])
def test_nan_in_one_experts_tokens_reaches_no_other_expert(device, spoiled):
    layer = layer_with_counts(device, [37, 70, 5, 130], k=1, **ODD)
    expected, grad = check_gradients(layer), incoming(layer)
    its_tokens = layer.ids[:, 0] == 1
    (layer.x if spoiled == "x" else grad)[its_tokens] = math.nan
    for name, got in gradients(layer, grad=grad).items():
        clean = ~its_tokens if name in ("x", "weights") else [0, 2, 3]
        assert same_bits(got[clean], expected[name][clean]), name
        if name in ("x", "weights"):
            assert got[its_tokens].isnan().all(), name


@each_regime
@pytest.mark.parametrize("has_tokens", [True, False])
def test_no_route_at_all(device, regime, has_tokens):
    layer = random_layer(device, regime=regime, **ODD)
    layer = replace(layer, ids=layer.ids * 0 - 1) if has_tokens else layer.of_tokens(slice(0))
    leaves = leaves_of(layer)
    for name, got in in_poisoned_memory(layer).items():
        assert torch.equal(got, torch.zeros_like(leaves[name])), name


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu"])
def test_saturated_gates(device, activation):
    layer = random_layer(device, regime="tiled", activation=activation, limit=math.inf, **ODD)
    layer.gate_up_bias[:, 0:80:4], layer.gate_up_bias[:, 1:80:4] = 200, -200
    check_gradients(layer)


@pytest.mark.parametrize("counts", [[3, 0, 9, 4], [500, 41, 0, 1200]], ids=["few", "many"])
def test_repeats_give_the_same_bits(device, counts):
    layer = layer_with_counts(device, counts, k=6, **ODD)
    first = gradients(layer)
    for _ in range(20 if device == "cuda" else 1):
        assert_same_gradients(gradients(layer), first)


def test_threads_do_not_change_the_bits():
    layer, threads = layer_with_counts("cpu", [400, 9], **ODD), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = gradients(layer)
        torch.set_num_threads(3)
        assert_same_gradients(gradients(layer), alone)
    finally:
        torch.set_num_threads(threads)


@each_regime
def test_a_margin_changes_no_bit(device, regime):
    layer = random_layer(device, regime=regime, experts=8, **ODD)
    sms = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 132
    expected = gradients(layer)
    for margin in 16, sms - 1:
        assert_same_gradients(gradients(layer, sm_margin=margin), expected)


def test_a_tokens_gradients_have_the_same_bits_in_any_batch(device):
    layer = random_layer(device, tokens=300, k=3, batch_invariant=True, **ODD)
    whole, grad = check_gradients(layer), incoming(layer)
    for rows in slice(0, 1), slice(5, 15), slice(130, 300):
        got = gradients(layer.of_tokens(rows), ["x", "weights"], grad[rows])
        assert_same_gradients(got, {name: whole[name][rows] for name in got})


@each_regime
def test_layers_back_to_back(device, regime):
    """Each reads the gradient that the next has just written, and reuses its workspace."""
    layers = [random_layer(device, regime=regime, limit=2.0, seed=n) for n in range(3)]
    leaves, results = [leaves_of(layer) for layer in layers], [layers[0].x.requires_grad_()]
    for layer, own in zip(layers, leaves, strict=True):
        own["x"] = results[-1]
        results.append(layer.run(**own))
    grad = incoming(layers[0])
    every = {(n, name): x for n, own in enumerate(leaves) for name, x in own.items()}
    got = by_autograd(results[-1], every, grad)
    for n in reversed(range(len(layers))):
        alone = gradients(replace(layers[n], x=results[n]), grad=grad)
        assert_same_gradients({name: got[n, name] for name in alone}, alone)
        grad = alone["x"]


@pytest.mark.gpu
@each_regime
def test_a_graph_replays_with_other_routings(regime):
    layer = random_layer("cuda", regime=regime, experts=8, **ODD)
    grad, graph = incoming(layer), torch.cuda.CUDAGraph()
    gradients(layer)
    with torch.cuda.graph(graph):
        got = gradients(layer, grad=grad)
    ids = random_routing(len(layer.x), 8, 2, "cuda", seed=1)[0]
    for routing in ids, ids * 0 + 7, ids * 0 - 1, ids - 3:
        layer.ids.copy_(routing)
        graph.replay()
        assert_same_gradients(got, gradients(layer))


@pytest.mark.gpu
def test_routes_past_32_bit_offsets():
    """The pre-activation and each route's gradient of x both pass 4 GiB."""
    options = {"experts": 2, "k": 2, "hidden": 2048, "inner": 1024, "batch_invariant": True}
    few = random_layer("cuda", tokens=8, **options)
    repeats = 2**16 + 1
    many = {name: getattr(few, name).repeat(repeats, 1) for name in ("x", "ids", "weights")}
    grad = torch.zeros_like(many["x"])
    grad[-8:] = incoming(few)
    got = gradients(replace(few, **many), grad=grad)
    assert not got["x"][:-8].any()
    check_gradients(few, got | {name: got[name][-8:] for name in ("x", "weights")})


def composed_in_pytorch(x, gate_up, down, ids, weights, **_):
    experts, order = ids.flatten().sort()
    every = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    offs = torch.searchsorted(experts, every, right=True, out_int32=True)
    tokens = x.index_select(0, order // ids.shape[1])
    gate, up = torch._grouped_mm(tokens, gate_up.mT, offs=offs).chunk(2, 1)
    inner = torch.nn.functional.silu(gate) * up * weights.view(-1, 1)[order].to(x.dtype)
    results = torch._grouped_mm(inner, down.mT, offs=offs)
    return results.index_select(0, order.argsort()).view(*ids.shape, -1).sum(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "k"),
    [(8192, 1024, 256, 8), (8192, 512, 1024, 2), (1024, 2048, 768, 8)],
)
def test_takes_less_memory_than_pytorchs_composition(tokens, hidden, inner, k):
    layer = random_layer("cuda", tokens=tokens, experts=16, k=k, hidden=hidden, inner=inner)
    leaves, grad = leaves_of(layer), incoming(layer)

    def saved_and_peak(function):
        gc.collect()  # Or an earlier test's tensors could be freed during the call.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = function(**layer.arguments() | leaves)
        saved = torch.cuda.memory_allocated() - before
        by_autograd(out, leaves, grad)
        return saved, torch.cuda.max_memory_allocated() - before

    saved_and_peak(composed_in_pytorch)  # What PyTorch allocates once does not count.
    ours, theirs = map(saved_and_peak, (pagewarp.moe, composed_in_pytorch))
    assert ours[0] < theirs[0]
    assert ours[1] < theirs[1]
