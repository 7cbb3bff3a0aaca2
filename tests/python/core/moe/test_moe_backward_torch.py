"""The layer's gradients under PyTorch's compiler and tools. test_transforms.py has the rest."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from pagewarp._core import ops
from support.expert_gradients import (
    NAMES,
    assert_same_gradients,
    by_autograd,
    gradients,
    incoming,
    leaves_of,
)
from support.experts import Stored, random_layer
from support.memory import int32, same_bits


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.results.append((operator, result))
        return result


def test_inference_keeps_nothing(device):
    layer = random_layer(device)
    leaves = leaves_of(layer)
    with Calls() as calls:
        layer.run()
        with torch.no_grad():
            layer.run(**leaves)
    assert [operator for operator, _ in calls.results] == [ops.moe] * 2


def test_a_step_is_two_operators_and_computes_only_what_is_needed(device):
    layer = random_layer(device, bias=torch.bfloat16)
    grad = incoming(layer)
    with Calls() as calls:
        gradients(layer, ["down", "weights"], grad)
    (forward, _), (backward, results) = calls.results
    assert (forward, backward) == (ops.moe_for_backward, ops.moe_backward)
    assert [n for n, x in zip(NAMES, results, strict=True) if x.numel()] == ["down", "weights"]


def test_only_the_preactivation_is_saved_beside_the_inputs(device):
    layer, saved = random_layer(device, bias=torch.bfloat16, inner=48), []
    given = layer.arguments() | leaves_of(layer)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        pagewarp.moe(**given)
    inputs = {x.data_ptr() for x in ops.tensors_in(given.values())}
    others = [(x.shape, x.dtype) for x in saved if x.data_ptr() not in inputs]
    assert others == [((layer.ids.numel(), 96), torch.bfloat16)]


def test_a_retained_graph_gives_the_same_bits_until_the_routing_changes(device):
    layer = random_layer(device)
    leaves, grad = leaves_of(layer), incoming(layer)
    out = layer.run(**leaves)
    first, second = (torch.autograd.grad(out, leaves["x"], grad, retain_graph=True) for _ in "12")
    assert same_bits(*first, *second)
    layer.ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(grad)


@pytest.mark.parametrize("names", [NAMES, ("down",), ("x", "down_bias")], ids=str)
def test_compiles_whole_for_any_number_of_tokens(device, names):
    layer = random_layer(device, regime="tiled", bias=torch.float32, limit=3.0)
    torch.compiler.reset()
    compiled = torch.compile(pagewarp.moe, fullgraph=True, backend="aot_eager")
    for tokens in 80, 7, 30:
        part = layer.of_tokens(slice(tokens))
        assert_same_gradients(gradients(part, names, function=compiled), gradients(part, names))


def test_each_tokens_own_gradients_by_vmap(device):
    def loss(matrices, x, ids, weights, grad):
        return (layer.run(**matrices, x=x, ids=ids, weights=weights) * grad).sum()

    layer = random_layer(device, tokens=3)
    matrices, grad = {"gate_up": layer.gate_up.data, "down": layer.down.data}, incoming(layer)
    rows = (x[:, None] for x in (layer.x, layer.ids, layer.weights, grad))
    got = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0, 0))(matrices, *rows)
    for n in range(3):
        expected = gradients(layer.of_tokens([n]), matrices, grad[[n]])
        assert_same_gradients({name: x[n] for name, x in got.items()}, expected)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_float32_master_weights_under_autocast(device, half, is_compiled):
    layer = random_layer(device, dtype=half, bias=torch.float32)
    masters = {n: x.detach().float().requires_grad_() for n, x in leaves_of(layer).items()}
    torch.compiler.reset()
    run = torch.compile(pagewarp.moe, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    with torch.autocast(device, half):
        got = by_autograd(run(**layer.arguments() | masters), masters, incoming(layer))
    assert_same_gradients(got, {name: x.float() for name, x in gradients(layer).items()})


@pytest.mark.parametrize(
    ("names", "products"),
    [(NAMES, 6), (["x"], 3), (["gate_up"], 3), (["down"], 1), (["weights"], 1), (["down_bias"], 0)],
    ids=str,
)
def test_flops_count_the_products_that_run(device, names, products):
    layer = random_layer(device, tokens=3, hidden=160, inner=96, bias=torch.float32)
    layer.ids = int32([[0, 1], [-1, 3], [4, 2]], device)
    with FlopCounterMode(display=False) as counter:
        gradients(layer, names)
    assert counter.get_total_flops() == (3 + products) * 4 * 2 * 160 * 96


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("plain", "gate_up is interleaved, for which pagewarp.moe has no backward pass"),
        *((x, f"gate_up has format '{x}', for which") for x in ("fp8-block", "mxfp4", "int4")),
    ],
)
@pytest.mark.parametrize("has_out", [False, True])
def test_packed_weights_run_forward_and_refuse_a_gradient(device, format, message, has_out):
    layer = random_layer(device, format, bias=torch.float32, interleaved=format == "plain")
    expected = layer.run()
    for name, leaf in leaves_of(layer, ["x", "weights", "down_bias"]).items():
        got = layer.run(**{name: leaf}, out=torch.empty_like(expected) if has_out else None)
        assert same_bits(got.detach(), expected)
        with pytest.raises(NotImplementedError, match=message):
            got.sum().backward()


def test_a_refusal_names_the_argument_in_training_too(device):
    layer = random_layer(device)
    with pytest.raises(ValueError, match=r"ids has shape \[5, 2\]; expected \[12, 2\]"):
        gradients(replace(layer, ids=layer.ids[:5]))


@pytest.mark.parametrize("names", [NAMES, ("x", "down")], ids=str)
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu"])
def test_a_second_derivative(device, activation, names):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 1e-2)
    layer = random_layer(device, dtype=dtype, bias=dtype, activation=activation)
    layer.expert_map = int32([2, -1, 0, 1, 3], device)
    layer.ids[0, 0], layer.ids[1, 1], layer.weights[0, 0] = -1, 9, torch.nan

    def second(run, leaves):
        # The loss is not linear, so the incoming gradient depends on the leaves too.
        loss = run(leaves).float().square().sum() / 16
        first = torch.autograd.grad(loss, [*leaves.values()], create_graph=True)
        return by_autograd(sum(x.float().square().sum() for x in first), leaves, None)

    def in_float64(leaves):
        matrices = {n: Stored("plain", leaves[n]) for n in ("gate_up", "down") if n in leaves}
        return replace(layer, **leaves | matrices).in_pytorch(torch.float64)

    leaves = leaves_of(layer, names)
    got = second(lambda own: layer.run(**own), leaves)
    want = second(in_float64, {n: x.detach().double().requires_grad_() for n, x in leaves.items()})
    for name in names:
        assert (got[name] - want[name]).norm() < tolerance * want[name].norm(), name
