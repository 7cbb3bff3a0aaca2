"""The tensors of an expert layer: weights as a checkpoint holds them, tokens and routings."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp._tools.bench.draws import E4M3_DEVIATION, Draws
from pagewarp._tools.bench.experts.workload import FP8, PLAIN, Experts

BLOCK, GROUP = 128, 32  # The side of a block of FP8 weights, and the 4-bit ones under a scale.
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
E2M1_DEVIATION, INT4_DEVIATION = 2.9, 4.6
POPULARITY = 0.5  # The deviation of its logarithm. The busiest expert gets some four shares.

# One library's layer. It takes x, ids and weights.
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Stack(NamedTuple):
    """A matrix for each expert."""

    data: Tensor
    scale: Tensor | None
    bias: Tensor | None


class Step(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


class Inputs:
    def __init__(self, load: Experts, device: str) -> None:
        self.load = load
        self._draws = Draws(device)
        gain = 4 if load.activation == "swiglu_oai" else 1  # So that its clamps matter.
        self.gate_up = self._stack(2 * load.inner, load.hidden, gain)
        self.down = self._stack(load.hidden, load.inner, gain**-2)
        self.steps = self._steps()
        self.grad_out = self._draws.normal(load.tokens if load.backward else 0, load.hidden)
        self.leaves = [self.steps[0].x, self.steps[0].weights, self.gate_up.data, self.down.data]
        for leaf in self.leaves:
            leaf.requires_grad_(load.backward)

    def exact(self, stack: Stack, expert: int) -> Tensor:
        """An expert's matrix in float64."""
        data = stack.data.detach()[expert]
        if stack.scale is None:
            return data.double()
        scale = stack.scale[expert].double()
        if self.load.format == FP8:
            spread = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
            return data.float() * spread[: data.shape[0], : data.shape[1]]
        pairs = data.view(torch.uint8)
        codes = torch.stack([pairs % 16, pairs // 16], dim=2).view(*scale.shape, GROUP).int()
        if self.load.format == "int4":
            return ((codes - 8) * scale[..., None]).flatten(1)
        values = scale.new_tensor([*E2M1, *(-value for value in E2M1)])
        return (values[codes] * (scale[..., None] - 127).exp2()).flatten(1)

    def _stack(self, rows: int, columns: int, gain: float) -> Stack:
        """A product's deviation is about `gain` times its input's."""
        load, draws, size = self.load, self._draws, gain / math.sqrt(columns)
        count = load.experts
        bias = draws.normal(count, rows) / 2 if load.bias else None
        if load.format == PLAIN:
            return Stack(draws.normal(count, rows, columns).mul_(size), None, bias)
        if load.format == FP8:
            blocks = count, math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)
            scale = draws.uniform(*blocks, low=0.5, high=1.5) * size / E4M3_DEVIATION
            return Stack(draws.e4m3(count, rows, columns), scale, bias)
        codes, groups = draws.bytes(count, rows, columns // 2), (count, rows, columns // GROUP)
        if load.format == "int4":
            scale = draws.uniform(*groups, low=0.5, high=1.5) * size / INT4_DEVIATION
            return Stack(codes.view(torch.int32), scale.bfloat16(), bias)
        exponent = 127 + math.floor(math.log2(size / E2M1_DEVIATION))
        return Stack(codes, draws.bytes(*groups, low=exponent - 1, high=exponent + 2), bias)

    def _steps(self) -> list[Step]:
        """They route alike, but each to the experts after the last one's, which L2 may hold."""
        load, draws = self.load, self._draws
        popularity = (POPULARITY * draws.normal(load.experts, dtype=torch.float32)).exp()
        # Each token takes the first experts to finish a race of exponential times.
        times = -draws.uniform(load.tokens, load.experts).log() / popularity
        reached, ranks = times.topk(load.topk, largest=False).indices.unique(return_inverse=True)
        order = draws.permutation(load.experts)
        return [
            Step(
                draws.normal(load.tokens, load.hidden),
                order[(ranks + step * len(reached)) % load.experts],
                draws.normal(load.tokens, load.topk, dtype=torch.float32).softmax(1),
            )
            for step in range(load.steps)
        ]
