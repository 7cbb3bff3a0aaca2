"""Times attention's backward pass on a GPU, with and without `deterministic=True`.

Every call is first checked against float64. Times are medians over bursts of eager calls, and the
rate counts the five products of the backward pass over the pairs that the mask leaves.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import pagewarp

BURST_SECONDS = 0.015
ROUNDS = 5


class Shape(NamedTuple):
    lengths: list[int]
    dim: int = 128
    value_dim: int = 128
    causal: bool = True
    heads: int = 16
    kv_heads: int = 4

    def flops(self) -> int:
        pairs = sum(n * (n + 1) // 2 if self.causal else n * n for n in self.lengths)
        return 2 * pairs * self.heads * (3 * self.dim + 2 * self.value_dim)


WIDTHS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
SHAPES = {
    f"2 x 8k, {dim}/{value_dim}, {mask}": Shape([8192] * 2, dim, value_dim, mask == "causal")
    for dim, value_dim in WIDTHS
    for mask in ("causal", "full")
} | {
    "ragged, 128/128, causal": Shape([5003, 37, 2900, 811, 4100, 250, 1, 1777, 130, 1375]),
    "16 x 1k, 128/128, causal": Shape([1024] * 16),
}

Gradients = tuple[Tensor, ...]


class Step:
    """A packed batch of random tokens, and a random gradient for its output."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = shape
        offsets = [0, *itertools.accumulate(shape.lengths)]
        self.offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        randn = partial(torch.randn, offsets[-1], dtype=torch.bfloat16, device=device)
        self.inputs = [
            randn(shape.heads, shape.dim).requires_grad_(),
            randn(shape.kv_heads, shape.dim).requires_grad_(),
            randn(shape.kv_heads, shape.value_dim).requires_grad_(),
        ]
        self.grad_out = randn(shape.heads, shape.value_dim)
        self.exact = self._exact_gradients()

    def backward(self, deterministic: bool) -> Callable[[], Gradients]:
        out = pagewarp.attention(
            *self.inputs,
            causal=self.shape.causal,
            cu_seqlens_q=self.offsets,
            cu_seqlens_k=self.offsets,
            deterministic=deterministic,
        )
        call = partial(torch.autograd.grad, out, self.inputs, self.grad_out, retain_graph=True)
        for name, gradient, exact in zip("qkv", call(), self.exact, strict=True):
            error = float((self._sample(gradient) - exact).norm() / exact.norm())
            if not error < torch.finfo(out.dtype).eps:
                raise SystemExit(f"wrong: grad_{name} is off by {error:.3g} for {self.shape}")
        return call

    def _sample(self, tensor: Tensor) -> Tensor:
        """The last sequence, on the last KV head or its query heads, in float64."""
        heads = tensor.shape[1] // self.shape.kv_heads
        return tensor.detach()[-self.shape.lengths[-1] :, -heads:].double()

    def _exact_gradients(self) -> Gradients:
        q, k, v = (self._sample(tensor).requires_grad_() for tensor in self.inputs)
        ones = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device)
        hidden = ones.triu(1) if self.shape.causal else ~ones
        for head, grad_out in enumerate(self._sample(self.grad_out).unbind(1)):
            logits = (q[:, head] * self.shape.dim**-0.5) @ k[:, 0].T
            (logits.masked_fill(hidden, -math.inf).softmax(-1) @ v[:, 0]).backward(grad_out)
        return tuple(tensor.grad for tensor in (q, k, v) if tensor.grad is not None)


def seconds_per_call(call: Callable[[], Gradients], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # Keeps the GPU busy while the host enqueues the first timed call.
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def device_seconds(shape: Shape) -> list[float]:
    """Without the flag, and with it. They take turns, so a change of clocks slows them alike."""
    step = Step(shape)
    variants = [step.backward(deterministic) for deterministic in (False, True)]
    calls = int(BURST_SECONDS / seconds_per_call(variants[0], 1)) + 1
    rounds = [[seconds_per_call(call, calls) for call in variants] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a Hopper GPU")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, bfloat16, 16 heads on 4, torch {torch.__version__}\n")
    print(f"{'':26} {'default':>17} {'deterministic':>17}")
    print(f"{'backward pass':26}", *[f"{'us':>9} {'TFLOP/s':>7}"] * 2, f"{'ratio':>6}")
    for name, shape in SHAPES.items():
        times = device_seconds(shape)
        columns = [f"{time * 1e6:9.1f} {shape.flops() / time / 1e12:7.0f}" for time in times]
        print(f"{name:26}", *columns, f"{times[1] / times[0]:6.3f}")


if __name__ == "__main__":
    main()
