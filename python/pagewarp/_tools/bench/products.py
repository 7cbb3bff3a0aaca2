"""Every way to run a grouped product, each with a check of all of its groups."""

import itertools
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import pagewarp
from pagewarp._tools.bench.checks import Trial, Trials, relative_error
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.workloads import Product

DEEPGEMM_ROWS = 128  # Each group starts at a multiple of this.


def trials(load: Product, device: str, peers: Peers) -> Trials:
    random = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device, generator=random)
    sizes, tokens = load.sizes, normal(load.rows, load.k)
    ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
    if load.ragged == "m":
        a, b = tokens, normal(load.groups, load.n, load.k).transpose(1, 2)
        lefts, rights = a.split(sizes), b.unbind()
    else:
        a, b = normal(load.rows, load.n).T, tokens
        lefts, rights = a.split(sizes, dim=1), b.split(sizes)

    def trial(call: Callable[[], Tensor], rows: Tensor | slice = slice(None)) -> Trial:
        out = call()[rows]
        results = out.split(sizes) if load.ragged == "m" else out.unbind()
        errors = (
            relative_error(result, left.double() @ right.double())
            for result, left, right in zip(results, lefts, rights, strict=True)
        )
        return Trial([call], max(errors))

    found: Trials = {
        "ours": partial(trial, partial(pagewarp.grouped_mm, a, b, offs=ends)),
        "torch": partial(trial, partial(torch._grouped_mm, a, b, offs=ends)),
    }
    if quack := peers.get("quack"):
        offsets = {f"cu_seqlens_{load.ragged}": torch.cat([ends.new_zeros(1), ends])}
        found["quack"] = partial(trial, partial(quack.gemm, a, b, tuned=False, **offsets))
    if load.ragged == "m" and (deepgemm := peers.get("deepgemm")):
        found["deepgemm"] = lambda: trial(*_padded(deepgemm, a, b, sizes))
    return found


def _padded(
    deepgemm: ModuleType, a: Tensor, b: Tensor, sizes: list[int]
) -> tuple[Callable[[], Tensor], Tensor]:
    """DeepGEMM's call, and which rows of its result are tokens. The padding is not timed."""
    owners: list[int] = []
    for group, size in enumerate(sizes):
        owners += [group] * size + [-1] * (-size % DEEPGEMM_ROWS)
    groups = torch.tensor(owners, dtype=torch.int32, device=a.device)
    real = groups >= 0
    tokens, out = a.new_zeros(len(groups), a.shape[1]), a.new_zeros(len(groups), b.shape[2])
    tokens[real] = a

    def call() -> Tensor:
        deepgemm.m_grouped_bf16_gemm_nt_contiguous(tokens, b.mT, out, groups)
        return out

    return call, real
