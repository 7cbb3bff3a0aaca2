"""Exactly which keys a mask's tensors show, whatever they hold, and what the others may hold."""

import math
from dataclasses import replace

import pytest
import torch
from torch import Tensor

import pagewarp
from support.cases import Call, Case
from support.flex_cases import (
    BLOCKS,
    EVERY,
    MASKS,
    RAGGED,
    Probe,
    Widths,
    assert_same_pattern,
    each_kernel,
)
from support.gradients import Backward
from support.masks import MaskSpec, from_runs, shown_by, unpack_bits, with_gaps
from support.memory import GUARD, int32, random_qkv, same_bits

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)
each_pass = pytest.mark.parametrize("direction", ["forward", "backward"])
each_guard = pytest.mark.parametrize(
    "guard", [GUARD, pytest.param(0, marks=pytest.mark.memcheck)], ids=["guarded", "unguarded"]
)

SHOWN = {
    "1-interval": (MaskSpec("random", 1), 1),
    "16-intervals": (MaskSpec("random", 16), 1),
    "tiles": (MaskSpec("tiles", 2, varies="batch"), 1),
    "bitmaps": (MaskSpec("all", bitmaps="batch"), 1),
    "group-3": (MaskSpec("stripes", 3, bitmaps=""), 3),
    "group-3-by-head": (MaskSpec("tiles", 2, varies="head", bitmaps="head"), 3),
}


@each_kernel([(128, 128), (64, 64), (96, 96), (256, 256), (512, 512)])
@each_pass
@pytest.mark.parametrize("name", SHOWN)
def test_each_weight(backend: str, widths: Widths, direction: str, name: str) -> None:
    spec, group = SHOWN[name]
    mask = spec.draw(((200, 390),) * 2, group, 200, 390, seed=1).to(backend)
    actual = getattr(Probe((2, group, 200, 390), group, widths[0], backend), direction)(mask=mask)
    assert_same_pattern(actual, torch.stack([shown_by(mask, entry) for entry in range(2)]))


@each_kernel()
@pytest.mark.parametrize("filler", [0.0, math.inf, 3e38], ids=str)
def test_unseen_keys_give_the_same_bits_whatever_they_hold(
    backend: str, widths: Widths, filler: float
) -> None:
    backward = Backward(Case(BLOCKS, (2, 1), widths, mask=MASKS["scattered-unseen-keys"]), backend)
    with_nan = backward.call.run(), backward.run(deterministic=True)
    dead = ~unpack_bits(backward.arguments["mask"].seen)[0, :530]
    for name in "kv":
        assert backward.arguments[name][dead].isnan().all()
        backward.arguments[name][dead] = filler
    assert same_bits(backward.call.run(), with_nan[0])
    assert backward.run(deterministic=True).same_bits(with_nan[1])


def garbage(like: Tensor, plausible: int, seed: int) -> Tensor:
    """Extremes, any integers, and ones from -3 to `plausible`."""
    generator = torch.Generator().manual_seed(seed)

    def between(low: int, high: int) -> Tensor:
        return torch.randint(low, high + 1, like.shape, generator=generator)

    extremes = torch.tensor([INT_MIN, INT_MIN + 1, -(2**30), 2**30, INT_MAX - 1, INT_MAX])
    kind = between(0, 3)
    wild = torch.where(kind == 0, extremes[between(0, 5)], between(INT_MIN, INT_MAX))
    return torch.where(kind < 2, wild, between(-3, plausible)).to(like)


@each_kernel([(64, 64), (128, 128), (256, 256), (512, 512)])
@each_guard
@pytest.mark.parametrize("field", ["intervals", "blocks"])
def test_garbage_is_a_mask_too(backend: str, widths: Widths, guard: int, field: str) -> None:
    """An interval is cut to the keys, and a block that names no bitmap is hidden."""

    class Spoiled(MaskSpec):
        def draw(self, *sizes: object) -> pagewarp.Mask:
            mask = super().draw(*sizes)
            plausible = mask.keys + 3 if field == "intervals" else len(mask.bitmaps) + 1
            return replace(mask, **{field: garbage(getattr(mask, field), plausible, seed=0)})

    spec = Spoiled(varies="head", bitmaps="batch head", seen=False, gaps=guard > 0)
    backward = Backward(Case(RAGGED, (3, 1), widths, guard=guard, mask=spec), backend)
    backward.call.check()
    backward.check()


@each_kernel([(64, 64), (128, 128), (256, 256), (512, 512)])
@each_guard
def test_a_wrong_seen_stays_in_bounds(backend: str, widths: Widths, guard: int) -> None:
    case = Case(RAGGED, widths=widths, guard=guard, mask=MaskSpec(bitmaps="", seen=False))
    backward = Backward(case, backend)
    mask = backward.arguments["mask"]
    mask = replace(mask, seen=garbage(mask.intervals.new_empty(len(RAGGED), 9), 0, seed=0))
    out = backward.call.blank_out()
    backward.call.run(mask=with_gaps(mask) if guard else mask, out=out.tensor)
    out.assert_intact()
    assert out.tensor.isfinite().all()
    backward.run(mask=mask)


@pytest.mark.memcheck
def test_blocks_without_any_bitmap(device: str) -> None:
    q, k, v = random_qkv((1, 9, 2, 64), (1, 300, 2, 64), device)
    blocks, bitmaps = int32([[[[0, -2, -1]]]], device), int32([], device).view(0, 128, 4)
    mask = replace(from_runs(((0, 300),), 9, 300, device), blocks=blocks, bitmaps=bitmaps)
    expected = pagewarp.attention(q, k, v, mask=from_runs(((128, 256),), 9, 300, device))
    torch.testing.assert_close(pagewarp.attention(q, k, v, mask=mask), expected)


@each_kernel()
@pytest.mark.memcheck
@pytest.mark.parametrize("keys", ["packed", 1, 16])
def test_unguarded(backend: str, widths: Widths, keys: str | int) -> None:
    """Without guards, the sanitizer sees a read one element out of bounds."""
    lengths = ((1, 1100), (2, 257)) if keys == 16 else ((129, 257), (0, 9), (5, 0), (1, 70))
    case = Case(lengths, (3, 1), widths, keys=keys, guard=0, max_seqlen_q=2 * (keys == 16), **EVERY)
    Call(case, backend).check()
    if keys == "packed":
        Backward(replace(case, seed=1), backend).check()


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_without_validation_nothing_is_seen_beyond_the_mask(
    width: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("PAGEWARP_VALIDATE", raising=False)
    spec = MaskSpec("runs", runs=((0, 100),), empty_rows=((70, 300),))
    backward = Backward(Case(((300, 400), (5, 50)), (2, 1), (width, width), mask=spec), "cuda")
    short = replace(
        from_runs(((0, INT_MAX),), 70, 100, "cuda"),
        blocks=int32([[[[-2]]]], "cuda"),
        bitmaps=int32([], "cuda").view(0, 128, 4),
    )
    backward.call.check_results(*backward.call.run(mask=short, return_lse=True))
    backward.expected().check(backward.in_use(backward.run(mask=short)))


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 9), (9, 0)])
def test_no_queries_or_no_keys(device: str, queries: int, keys: int) -> None:
    q, k, v = (
        x.requires_grad_() for x in random_qkv((1, queries, 2, 64), (1, keys, 2, 64), device)
    )
    flex = {"alibi_slopes": torch.ones(2, device=device), "dropout": 0.5}
    mask = from_runs(((0, 9),), queries, keys, device)
    out, lse = pagewarp.attention(q, k, v, mask=mask, return_lse=True, **flex)
    out.sum().backward()
    assert (lse == -math.inf).all()
    assert not any(x.any() for x in (out, q.grad, k.grad, v.grad))
