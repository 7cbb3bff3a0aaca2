"""The same gradients on every run: alone, on few SMs, beside another stream, and in a graph."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pagewarp
from support.cases import Case
from support.gradients import BACKWARD_WIDTHS, Backward, ExpectedGradients, Gradients
from support.memory import int32, randn, random_qkv

ALWAYS_REPEATABLE = "k", "v", "sinks"


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [*BACKWARD_WIDTHS, (96, 96), (192, 192)], ids=str)
@pytest.mark.parametrize(
    ("lengths", "heads", "mask"),
    [
        (((2100, 2100),), (8, 1), {}),
        (((1900, 1900), (300, 1500), (65, 65)), (6, 2), {"causal": True}),
        (((2000, 2000),), (2, 2), {"window": (700, 100)}),
    ],
    ids=["full", "causal", "window"],
)
def test_equal_bits_over_many_key_blocks(widths, lengths, heads, mask):
    backward = Backward(Case(lengths, heads, widths, sinks="float32", **mask), "cuda")
    fixed, free = backward.check(), backward.through_autograd()
    for _ in range(5):
        assert backward.through_autograd(deterministic=True).same_bits(fixed)
        assert backward.through_autograd().same_bits(free, ALWAYS_REPEATABLE)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256, 512])
@pytest.mark.parametrize("left", [1, 3, 35])
def test_a_margin_that_leaves_few_sms(width, left):
    """A block that waits for its turn must not hold the only SM that could give it."""
    # Wide heads take two SMs at the least.
    margin = torch.cuda.get_device_properties().multi_processor_count - max(left, width // 128)
    lengths = (700, 700), (130, 900), (3, 3)
    case = Case(lengths, (8, 2), (width, width), causal=left != 3, sm_margin=margin)
    Backward(case, "cuda").check()


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "left"), [(64, 0), (136, 1)])
def test_a_margin_that_leaves_too_few_sms_is_refused(width, left):
    margin = torch.cuda.get_device_properties().multi_processor_count - left
    with pytest.raises(ValueError, match=rf"^sm_margin is {margin}"):
        Backward(Case(((9, 9),), widths=(width, width)), "cuda").run(sm_margin=margin)


def test_concurrent_calls_share_nothing(device):
    """Two threads, each with a stream of its own on the GPU."""
    tokens, rounds = (1500, 20) if device == "cuda" else (300, 3)
    cases = (
        Case(((tokens, tokens),), (8, 1), (128, 128), causal=True),
        Case(((tokens, tokens), (70, 200)), (4, 4), sinks="float32"),
    )
    calls = [Backward(case, device) for case in cases]
    alone = [backward.check() for backward in calls]

    def repeat(backward):
        module = torch.get_device_module(device)
        with module.stream(torch.cuda.Stream() if device == "cuda" else None):
            results = [backward.through_autograd(deterministic=True) for _ in range(rounds)]
        module.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, expected in zip(pool.map(repeat, calls), alone, strict=True):
            assert all(gradients.same_bits(expected) for gradients in results)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_a_graph_replays_with_other_offsets(width, deterministic):
    qkv = random_qkv((900, 4, width), (900, 2, width), "cuda")
    grad_out, offsets = randn(900, 4, width, device="cuda", seed=7), int32([0, 64, 128], "cuda")

    def step():
        leaves = [x.detach().requires_grad_() for x in qkv]
        batch = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        out = pagewarp.attention(*leaves, causal=True, deterministic=deterministic, **batch)
        return Gradients(*torch.autograd.grad(out, leaves, grad_out))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for middle, end in (1, 900), (40, 41), (700, 700), (0, 0), (450, 899):
        offsets.copy_(int32([0, middle, end], "cuda"))
        for result in results[:3]:
            result.fill_(math.nan)
        graph.replay()
        assert results.same_bits(step(), "qkv" if deterministic else "kv")

        lengths = (middle, middle), (end - middle, end - middle)
        inputs = [x[:end] for x in qkv], grad_out[:end], torch.zeros(end, 4, device="cuda")
        expected = ExpectedGradients(lengths, *inputs, causal=True)
        expected.check(Gradients(*(x[:end] for x in results[:3])))
        assert not any(x[end:].any() for x in results[:3])
