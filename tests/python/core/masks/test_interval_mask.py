"""`interval_mask` takes known intervals, and never reads them on the host."""

from itertools import pairwise
from typing import Any

import pytest
import torch
from torch import Tensor

import pagewarp
from support.mask_format import assert_holds, decoded, seen
from support.memory import int32, random_qkv


def draw(*shape: int, device: str, seed: int) -> Tensor:
    return torch.randint(-9, 110, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def between(begin: Tensor, end: Tensor, keys: int) -> Tensor:
    places = torch.arange(keys, device=begin.device)
    return (begin[..., None] <= places) & (places < end[..., None])


@pytest.mark.parametrize("keys", [0, 1, 64, 100])
def test_intervals_may_be_empty_overlap_and_reach_outside(device: str, keys: int) -> None:
    begin, end = draw(3, 1, 2, device=device, seed=0), draw(1, 2, 2, device=device, seed=1).int()
    late = torch.tensor([95, 2**40], device=device)
    mask = pagewarp.interval_mask((begin, end), (-3, 2), (late, 2**50), keys=keys)
    places = torch.arange(keys, device=device)
    assert_holds(mask, between(begin, end, keys) | (places < 2) | (places >= late[:, None]))
    assert mask.intervals.shape == (3, 2, 2, 6)


def test_a_row_for_each_packed_token(device: str) -> None:
    offsets = [1, 3, 3, 7]  # The first token and the last two lie in no sequence.
    begin = draw(2, 9, device=device, seed=0)
    mask = pagewarp.interval_mask((begin, begin + 5), keys=100, cu_seqlens_q=int32(offsets, device))
    dense = between(begin, begin + 5, 100).cpu()
    assert torch.equal(decoded(mask), dense)
    expected = [dense[:, first:last].any(0).any(0) for first, last in pairwise(offsets)]
    assert torch.equal(seen(mask), torch.stack(expected))


def test_packed_tokens_attend_as_their_sequences_do(device: str) -> None:
    q, k, v = random_qkv((12, 2, 64), (12, 1, 64), device)
    offsets = int32([0, 5, 12], device)
    ends = int32([1, 4, 4, 4, 5, 1, 2, 6, 6, 6, 6, 7], device)  # An image in each text.
    mask = pagewarp.interval_mask((0, ends), keys=7, cu_seqlens_q=offsets)
    out = pagewarp.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, mask=mask)
    for part in slice(0, 5), slice(5, 12):
        alone = pagewarp.interval_mask((0, ends[part]), keys=part.stop - part.start)
        expected = pagewarp.attention(*(x[None, part] for x in (q, k, v)), mask=alone)
        torch.testing.assert_close(out[part], expected[0])


def documents(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    tokens = torch.arange(q.shape[1], device=q.device)
    mask = pagewarp.interval_mask((tokens - positions, tokens + 1), keys=k.shape[1])
    return pagewarp.attention(q, k, v, mask=mask), mask.seen


def test_it_compiles_whole(device: str) -> None:
    compiled = torch.compile(documents, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 40, 70:
        inputs = random_qkv((1, tokens, 2, 64), (1, tokens, 2, 64), device)
        positions = torch.arange(tokens, device=device) % 25
        assert all(map(torch.equal, compiled(*inputs, positions), documents(*inputs, positions)))


@pytest.mark.gpu
def test_a_graph_follows_the_intervals() -> None:
    inputs = random_qkv((1, 300, 2, 64), (1, 300, 2, 64), "cuda")
    positions = torch.arange(300, device="cuda")
    documents(*inputs, positions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = documents(*inputs, positions)
    positions %= 70
    graph.replay()
    assert all(map(torch.equal, results, documents(*inputs, positions)))


ENDS = torch.arange(4)


@pytest.mark.parametrize(
    ("intervals", "options", "message"),
    [
        ([], {}, "intervals has 0 pairs"),
        ([(0, ENDS)] * 17, {}, "intervals has 17 pairs"),
        ([ENDS, ENDS], {}, "other than a pair"),
        ([(0, 4)], {}, "no tensor with an axis"),
        ([(0.5, ENDS)], {}, "intervals has 0.5"),
        ([(0, ENDS.float())], {}, "torch.float32"),
        ([(0, ENDS.expand(2, 4))], {}, r"shape \[2, 4\]; expected \[batch, heads, queries\]"),
        ([(ENDS[:3], ENDS)], {}, "broadcast"),
        ([(ENDS, ENDS.to("meta"))], {}, "cpu and meta"),
        ([(0, ENDS)], {"keys": -1}, "keys is -1"),
        ([(0, ENDS)], {"cu_seqlens_q": [0, 4]}, "cu_seqlens_q is list"),
        ([(0, ENDS)], {"cu_seqlens_q": ENDS[None]}, "cu_seqlens_q has shape"),
        ([(0, ENDS)], {"cu_seqlens_q": ENDS.to("meta")}, "cu_seqlens_q lies on meta"),
    ],
)
def test_refusals(intervals: list[Any], options: dict[str, Any], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        pagewarp.interval_mask(*intervals, **{"keys": 4} | options)
