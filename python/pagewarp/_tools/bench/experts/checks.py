"""An expert layer's relative errors against float64, on a sample that is cheap to compute."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from pagewarp._tools.bench.checks import all_finite, relative_error, spread
from pagewarp._tools.bench.experts.inputs import Inputs, Step

CHECKED_TOKENS = 8
OAI_LIMIT, OAI_SLOPE = 7, 1.702


def activate(both: Tensor, activation: str) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    if activation == "swiglu":
        return silu(gate) * up
    gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
    return (OAI_SLOPE * gate).sigmoid() * gate * (1 + up)


class Exact:
    """Of the first step: some tokens' outputs and gradients, and two experts' gradients."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._tokens = spread(inputs.load.tokens, CHECKED_TOKENS)
        step = self._step(self._tokens)
        self._out = torch.zeros_like(step.x)
        for expert in step.ids.unique().tolist():
            self._out += self._run(expert, step, self._tokens)[0]
        # The index of a leaf, a part of it, and that part's gradient.
        self._gradients: list[tuple[int, list[int] | int, Tensor | None]] = []
        if inputs.load.backward:
            self._gradients += (0, self._tokens, step.x.grad), (1, self._tokens, step.weights.grad)
            ids = inputs.steps[0].ids
            experts, counts = ids.unique(return_counts=True)
            for expert in {int(experts[counts.argmin()]), int(experts[counts.argmax()])}:
                tokens = (ids == expert).nonzero()[:, 0].tolist()
                _, gate_up, down = self._run(expert, self._step(tokens), tokens)
                self._gradients += (2, expert, gate_up.grad), (3, expert, down.grad)

    def output_error(self, out: Tensor) -> float:
        """The worst token's, or infinite if any value is not finite."""
        return (
            max(map(relative_error, out[self._tokens], self._out)) if all_finite(out) else math.inf
        )

    def gradient_error(self, gradients: Sequence[Tensor]) -> float:
        errors = []
        for leaf, part, exact in self._gradients:
            assert exact is not None
            errors.append(relative_error(gradients[leaf][part], exact))
        return max(errors) if all_finite(*gradients) else math.inf

    def _step(self, tokens: list[int]) -> Step:
        x, ids, weights = (tensor.detach()[tokens] for tensor in self._inputs.steps[0])
        x, weights = (v.double().requires_grad_(self._inputs.load.backward) for v in (x, weights))
        return Step(x, ids, weights)

    def _run(self, expert: int, step: Step, tokens: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's part of the output, and its matrices. Gradients add up in the leaves."""
        inputs, load = self._inputs, self._inputs.load
        stacks = inputs.gate_up, inputs.down
        gate_up, down = (inputs.exact(x, expert).requires_grad_(load.backward) for x in stacks)
        biases = [None if x.bias is None else x.bias[expert].double() for x in stacks]
        inner = activate(linear(step.x, gate_up, biases[0]), load.activation)
        shares = torch.where(step.ids == expert, step.weights, 0).sum(1, keepdim=True)
        out = shares * linear(inner, down, biases[1])
        if load.backward:
            out.backward(inputs.grad_out[tokens].double())
        return out.detach(), gate_up, down
