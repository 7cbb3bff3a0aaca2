"""Every way to run an expert layer, each with its check."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pagewarp
from pagewarp._tools.bench.checks import Trial, Trials
from pagewarp._tools.bench.experts import sonic_calls, vllm_calls
from pagewarp._tools.bench.experts.checks import Exact, activate
from pagewarp._tools.bench.experts.inputs import Inputs, Layer
from pagewarp._tools.bench.experts.workload import FP8, PLAIN, Experts
from pagewarp._tools.bench.peers import Peers

TOLERANCE = 0.015  # Of two products, with a rounding between them.
FP8_TOLERANCE = 0.08  # Over FP8 weights, a library may round both products' inputs to FP8.


def trials(load: Experts, device: str, peers: Peers) -> Trials:
    ways: dict[str, Callable[[Inputs], Layer]] = {"ours": _ours}
    if load.format == PLAIN and not load.bias:
        ways["torch"] = _composed
    if not load.backward:
        ways |= vllm_calls.variants(load, peers)
    elif load.ordinary and (sonic := peers.get("sonic")):
        ways["sonic"] = partial(sonic_calls.layer, sonic)
    inputs = Inputs(load, device)
    exact = Exact(inputs)

    def trial(way: Callable[[Inputs], Layer]) -> Trial:
        layer = way(inputs)
        calls = [partial(layer, *step) for step in inputs.steps]
        error = exact.output_error(calls[0]().detach())
        if not load.backward:
            return Trial(calls, error, FP8_TOLERANCE if load.format == FP8 else TOLERANCE)

        def both_passes() -> tuple[Tensor, ...]:
            return torch.autograd.grad(calls[0](), inputs.leaves, inputs.grad_out)

        error = max(error, exact.gradient_error(both_passes()))
        return Trial([both_passes], error, TOLERANCE, eager=True)

    return {name: partial(trial, way) for name, way in ways.items()}


def _ours(inputs: Inputs) -> Layer:
    load: Any = inputs.load  # Its format and its activation are among the library's.
    gate_up, down = (
        data if scale is None else pagewarp.pack_experts(data, scale, format=load.format)
        for data, scale, _ in (inputs.gate_up, inputs.down)
    )
    moe = partial(pagewarp.moe, gate_up_bias=inputs.gate_up.bias, down_bias=inputs.down.bias)
    return lambda x, ids, weights: moe(x, gate_up, down, ids, weights, activation=load.activation)


def _composed(inputs: Inputs) -> Layer:
    """From PyTorch's grouped product, over the routes in the order of their experts."""
    load, gate_up, down = inputs.load, inputs.gate_up.data, inputs.down.data
    experts = torch.arange(load.experts, dtype=torch.int32, device=down.device)
    places = torch.arange(load.routes, device=down.device)

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owners, routes = ids.view(-1).sort()
        ends = torch.searchsorted(owners, experts, out_int32=True, side="right")
        both = torch._grouped_mm(x.index_select(0, routes // load.topk), gate_up.mT, offs=ends)
        shares = weights.view(-1).index_select(0, routes).to(x.dtype)
        inner = activate(both, load.activation) * shares[:, None]
        outputs = torch._grouped_mm(inner, down.mT, offs=ends)
        by_token = outputs.index_select(0, places.scatter(0, routes, places))
        return by_token.view(load.tokens, load.topk, load.hidden).sum(1)

    return layer
