"""Times attention's forward and backward passes together, with dropout, on a GPU.

The peers are the cuDNN and FlashAttention-2 back ends of PyTorch. They take turns with pagewarp, as
in `pagewarp bench`, and every call draws a new pattern. Each has its own generator, so each is
checked against float32 attention under the pattern that its own backward pass shows.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import pagewarp
from pagewarp._tools.bench.timing import Timer, median_microseconds

DROPOUT = 0.1
CHECKED_ROWS = 64
TOLERANCE = 0.01  # Of the norm. One rounding to bfloat16 is 0.002.

Attend = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


class Workload(NamedTuple):
    batch: int
    tokens: int
    heads: int
    dim: int
    causal: bool

    def __str__(self) -> str:
        mask = "causal" if self.causal else "full"
        return f"{self.batch} x {self.tokens}, {self.heads} heads of {self.dim}, {mask}"

    @property
    def flops(self) -> int:
        """Two products forward and five backward, over the pairs that the mask leaves."""
        pairs = self.tokens * (self.tokens + 1) // 2 if self.causal else self.tokens**2
        return 14 * self.batch * self.heads * pairs * self.dim


WORKLOADS = [
    Workload(16384 // tokens, tokens, 2048 // dim, dim, causal)
    for dim, causal, tokens in product((64, 128), (True, False), (1024, 4096))
]


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    out: Tensor = pagewarp.attention(q, k, v, causal=causal, dropout=DROPOUT)
    return out


def pytorch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, None, DROPOUT, causal)
    return out.transpose(1, 2)


PEERS: dict[str, Attend] = {
    "cuDNN": partial(pytorch, SDPBackend.CUDNN_ATTENTION),
    "FA2": partial(pytorch, SDPBackend.FLASH_ATTENTION),
}


def error_of(attend: Attend, leaves: list[Tensor], grad_out: Tensor, causal: bool) -> float:
    """The largest relative error, in some rows of the output and in the gradients through them."""
    out = attend(leaves[0], leaves[1], leaves[2], causal)
    keys = torch.arange(out.shape[1], device=out.device)
    rows = keys.flip(0)[:: len(keys) // CHECKED_ROWS][:CHECKED_ROWS]

    def gradients(incoming: Tensor) -> tuple[Tensor, ...]:
        whole = torch.zeros_like(out)
        whole[:, rows] = incoming
        return torch.autograd.grad(out, leaves, whole, retain_graph=True)

    # With the identity as those rows' incoming gradient, that of the values is their weights.
    identity = torch.eye(len(rows), out.shape[-1]).to(out)[:, None]
    kept = gradients(identity)[2][..., : len(rows)].permute(0, 2, 3, 1) != 0
    seen = (keys <= rows[:, None]) | (not causal)
    if abs(kept[..., seen].float().mean() - (1 - DROPOUT)) > 0.01:
        return math.inf

    q, k, v = wide = [x.detach().float().requires_grad_() for x in leaves]
    logits = torch.einsum("bqhd,bkhd->bhqk", q[:, rows], k) * q.shape[-1] ** -0.5
    weights = logits.masked_fill(~seen, -math.inf).softmax(-1) * kept / (1 - DROPOUT)
    exact = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    expected = exact, *torch.autograd.grad(exact, wide, grad_out[:, rows].float())
    actual = out[:, rows], *gradients(grad_out[:, rows])
    errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def microseconds(load: Workload, contenders: dict[str, Attend], device: str) -> list[float]:
    shape = load.batch, load.tokens, load.heads, load.dim
    *leaves, grad_out = (torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(4))
    q, k, v = (leaf.requires_grad_() for leaf in leaves)

    def step(attend: Attend) -> tuple[Tensor, ...]:
        return torch.autograd.grad(attend(q, k, v, load.causal), leaves, grad_out)

    timers = []
    for name, attend in contenders.items():
        if not (error := error_of(attend, leaves, grad_out, load.causal)) < TOLERANCE:
            raise SystemExit(f"wrong: {name} is off by {error:.3g} for {load}")
        timers.append(Timer([partial(step, attend)], device, eager=True))
    return median_microseconds(timers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-least", type=float, default=0, help="fail under this ratio")
    least = parser.parse_args().at_least
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a Hopper GPU")

    setting = f"bfloat16, dropout {DROPOUT}, torch {torch.__version__}"
    print(f"{torch.cuda.get_device_name()}, {setting}, cuDNN {torch.backends.cudnn.version()}\n")
    contenders = {"pagewarp": ours, **PEERS}
    print(
        f"{'forward and backward, us':36}", *map("{:>9}".format, [*contenders, "TFLOP/s", "ratio"])
    )
    ratios = []
    for load in WORKLOADS:
        times = microseconds(load, contenders, "cuda")
        ratios.append(min(times[1:]) / times[0])
        columns = [f"{number:9.1f}" for number in (*times, load.flops / times[0] / 1e6)]
        print(f"{load!s:36}", *columns, f"{ratios[-1]:9.2f}", flush=True)
    if min(ratios) < least:
        raise SystemExit(f"the least ratio is {min(ratios):.2f}; expected at least {least}")


if __name__ == "__main__":
    main()
