"""The expert layer's gradients: pagewarp's, those of autograd through PyTorch, and the bound."""

from dataclasses import replace

import pytest
import torch

import pagewarp
from support.experts import Stored, random_layer, runs
from support.memory import randn, same_bits

NAMES = "x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"


def layer_with_counts(device, counts, k=2, **options):
    """Expert e has `counts[e]` routes, in a random order. Ids of -1 fill up the last token."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = torch.nn.functional.pad(ids, (0, -len(ids) % k), value=-1)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, k)
    layer = random_layer(device, tokens=len(ids), experts=len(counts), k=k, **options)
    return replace(layer, ids=ids.int().to(device))


def incoming(layer):
    return randn(*layer.x.shape, device=layer.x.device, dtype=layer.x.dtype, seed=77)


def leaves_of(layer, names=NAMES):
    given = layer.arguments()
    return {n: given[n].detach().requires_grad_() for n in names if given[n] is not None}


def by_autograd(out, leaves, grad):
    return dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))


def gradients(layer, names=NAMES, grad=None, function=pagewarp.moe, **changes):
    leaves = leaves_of(layer, names)
    out = function(**layer.arguments() | leaves | changes)
    return by_autograd(out, leaves, incoming(layer) if grad is None else grad)


def in_pytorch(layer, dtype, grad):
    leaves = {n: x.detach().to(dtype).requires_grad_() for n, x in leaves_of(layer).items()}
    matrices = {name: Stored("plain", leaves[name]) for name in ("gate_up", "down")}
    out = replace(layer, **leaves | matrices).in_pytorch(dtype)
    return by_autograd(out, leaves, grad.to(dtype))


def assert_same_gradients(got, expected):
    assert [name for name in got if not same_bits(got[name], expected[name])] == []


def check_gradients(layer, got=None, grad=None):
    """Against float64, with plain PyTorch in the type of `x` as the peer."""
    grad = incoming(layer) if grad is None else grad
    got = gradients(layer, grad=grad) if got is None else got
    want, peer = (in_pytorch(layer, dtype, grad) for dtype in (torch.float64, layer.x.dtype))
    given = layer.arguments()
    faults = []
    for name, ours in got.items():
        assert (ours.shape, ours.dtype) == (given[name].shape, given[name].dtype), name
        # One token's few weights say too little to be judged alone.
        parts = 1 if name == "weights" else len(ours)
        rows = (x.reshape(parts, -1).double() for x in (ours, want[name], peer[name]))
        if fault := _fault(*rows, width=ours.shape[-1]):
            faults.append(f"{name}: {fault}")
    if faults:
        ids = layer.local_ids()
        faults.append(f"routes of each expert: {ids[ids >= 0].bincount().tolist()[:16]}")
        pytest.fail("\n".join(faults), pytrace=False)
    return got


def _fault(got, want, peer, width):
    """Each argument has a row for each token or expert.

    A row's error is held to twice the peer's, or twice the peer's mean if that is larger. That
    would miss a few wrong elements of a matrix, so none may be off by three times the peer's worst.
    """
    sizes = want.norm(dim=1)
    errors, allowed = ((x - want).norm(dim=1) / sizes.clamp_min(1e-300) for x in (got, peer))
    allowed = 2 * allowed.clamp_min(allowed.sum() / sizes.count_nonzero().clamp_min(1))
    assert allowed.max() < 0.1, "the peer is too far off to judge by"
    far = ~((got - want).abs() <= 3 * (peer - want).abs().max())
    bad = ~(errors <= allowed) | far.any(1) | ((sizes == 0) & (got != 0).any(1))
    if not bad.any():
        return None
    first = int(bad.nonzero()[0])
    rows, columns = (
        runs(far[first].view(-1, width).any(n).nonzero()[:, 0].tolist()) for n in (1, 0)
    )
    return (
        f"{runs(bad.nonzero()[:, 0].tolist())} of {len(bad)} are off. Number {first} has relative "
        f"error {errors[first]:.3g}, allowed {allowed[first]:.3g}, and is far off in rows {rows}, "
        f"columns {columns}. Not finite: {int((~got.isfinite()).sum())}"
    )
