"""Calls to SonicMoE 0.1.2: the steps of its `moe_TC_softmax_topk_layer` that follow the router."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from pagewarp._tools.bench.experts.inputs import Inputs, Layer

TUNING_MILLISECONDS = {"warmup": 5, "rep": 15}


def layer(sonic: ModuleType, inputs: Inputs) -> Layer:
    _shorten_tuning()
    load, swiglu = inputs.load, sonic.ActivationType.SWIGLU
    inference, gates_first = False, True

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = (stack.data.permute(1, 2, 0) for stack in (inputs.gate_up, inputs.down))
        counts, offsets = ids.new_empty(load.experts), ids.new_empty(load.experts + 1)
        indices = [
            ids.new_empty(load.routes) for _ in range(3)
        ]  # A gather, a scatter and its inverse.
        sonic.TC_topk_router_metadata_triton(ids, load.experts, counts, offsets, *indices)
        routing = load.topk, *indices, None, False  # Every token has as many experts.
        activated, saved = sonic._UpProjection.apply(
            x, gate_up, None, offsets, load.routes, *routing, swiglu, inference, gates_first
        )
        out: Tensor = sonic._DownProjection.apply(
            activated, saved, down, None, weights, offsets, load.tokens, *routing, swiglu
        )
        return out

    return call


def _shorten_tuning() -> None:
    """Its first step times some eighty tiles, which takes quack half a second each."""
    do_bench = importlib.import_module("triton.testing").do_bench

    def time_tile(
        kernel: Any, arg_sets: Any, kwarg_sets: Any, *, extra_kwargs: Any, quantiles: Any
    ) -> Any:
        call = partial(kernel, *arg_sets[0], **kwarg_sets[0], **extra_kwargs)
        return do_bench(call, quantiles=quantiles, **TUNING_MILLISECONDS)

    tuner: Any = importlib.import_module("quack.autotuner")
    tuner._bench_cuda_graph_l2_rotate = time_tile
