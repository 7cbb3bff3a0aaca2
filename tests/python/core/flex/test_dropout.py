"""Dropout's pattern: the same in every pass and on every back end, and statistically sound."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import pagewarp
from support import philox
from support.flex_cases import Probe, Widths, assert_same_pattern, each_kernel
from support.memory import int32, randn, random_qkv, same_bits
from support.reference import visible

SEED = -0x0123_4567_89AB_CDEF
each_pass = pytest.mark.parametrize("direction", ["forward", "backward"])


def seeded(rate: float, device: str, seed: int = SEED) -> dict[str, Any]:
    return {"dropout": rate, "dropout_seed": torch.tensor([seed], device=device)}


def expected_pattern(shape: tuple[int, ...], dropout: float, dropout_seed: Tensor) -> Tensor:
    return torch.stack([philox.kept(dropout_seed, dropout, n, shape[1:]) for n in range(shape[0])])


def test_the_reference_generator_gives_the_published_words() -> None:
    zeros = [torch.tensor(0)] * 4
    assert [*map(int, philox.philox(0, zeros))] == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


@each_kernel([(128, 128), (64, 64), (96, 96), (256, 256), (512, 512)])
@each_pass
@pytest.mark.parametrize(
    ("group", "queries"), [(1, 200), (3, 70), (8, 20), (4, 1)], ids=["mha", "3", "8", "decode"]
)
def test_each_weight(
    backend: str, widths: Widths, direction: str, group: int, queries: int
) -> None:
    shape, options = (2, 2 * group, queries, 300), seeded(0.3, backend)
    actual = getattr(Probe(shape, group, widths[0], backend), direction)(**options)
    assert_same_pattern(actual, expected_pattern(shape, **options))


@each_pass
@pytest.mark.parametrize("rate", [2**-16, 0.001, 0.1, 0.5, 0.5 + 2**-9, 0.999], ids=str)
def test_every_bit_of_the_rate_counts(device: str, direction: str, rate: float) -> None:
    shape, options = (1, 4, 256, 256), seeded(rate, device)
    actual = getattr(Probe(shape, 1, 256, device), direction)(**options)
    assert_same_pattern(actual, expected_pattern(shape, **options))


@each_pass
def test_keys_count_from_after_the_left_pad(device: str, direction: str) -> None:
    options = seeded(0.5, device)
    probe = Probe((1, 2, 40, 300), 1, 128, device)
    actual = getattr(probe, direction)(
        cache_leftpad=int32([21], device), window=(150, 9), **options
    )
    expected = expected_pattern((1, 2, 40, 279), **options)
    assert_same_pattern(actual[..., 21:], expected & visible(40, 279, device, window=(150, 9)))


@pytest.mark.gpu
def test_the_cpu_and_the_gpu_drop_the_same_weights() -> None:
    on_cpu, on_gpu = (
        Probe((2, 4, 150, 200), 2, 128, device).forward(**seeded(0.17, device), causal=True)
        for device in ("cpu", "cuda")
    )
    assert_same_pattern(on_gpu.cpu(), on_cpu)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_statistics(device: str, rate: float) -> None:
    """Each mean lies within five standard errors of that of independent draws."""
    probe = Probe((2, 4, 256, 256), 2, 256, device)
    kept = torch.stack([probe.forward(**seeded(rate, device, seed)) for seed in (0, 1, 2**32)])
    normal = (kept.float() - (1 - rate)) / (rate * (1 - rate)) ** 0.5

    def assert_centred(name: str, sums: Tensor, terms: int) -> None:
        assert sums.abs().max() <= 5 * terms**0.5, name

    assert_centred("all", normal.sum(), normal.numel())
    for axis, name in enumerate(["seed", "entry", "head", "query", "key"]):
        lines = normal.movedim(axis, 0).flatten(1)
        assert_centred(f"each {name}", lines.sum(1), lines.shape[1])
        for lag in (n for n in (1, 2, 8, 16, 32, 128) if n < len(lines)):
            products = lines[lag:] * lines[:-lag]
            assert_centred(f"{name} and {lag} on", products.sum(), products.numel())


def test_kept_weights_are_scaled_and_the_lse_is_as_without(device: str) -> None:
    q, v = torch.zeros(1, 64, 2, 64, device=device).half(), torch.ones(1, 4096, 2, 64).half()
    v = v.to(device)
    out, lse = pagewarp.attention(q, v, v, return_lse=True, **seeded(0.25, device))
    kept = expected_pattern((1, 2, 64, 4096), **seeded(0.25, device))
    torch.testing.assert_close(out[..., 0].mT, (kept.float().mean(-1) / 0.75).half())
    torch.testing.assert_close(lse, pagewarp.attention(q, v, v, return_lse=True)[1])
    assert len(out.unique()) > 16


def test_a_rate_of_one_drops_everything_and_one_of_zero_nothing(device: str) -> None:
    leaves = [x.requires_grad_() for x in random_qkv((1, 300, 4, 64), (1, 300, 2, 64), device)]
    out = pagewarp.attention(*leaves, dropout=1.0)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))
    assert same_bits(pagewarp.attention(*leaves, **seeded(0, device)), pagewarp.attention(*leaves))


def showing(v: Tensor) -> Tensor:
    """With the identity as values, the output is the weights: 1/8 where they are kept."""
    q = v.new_zeros(2, 16, 4, 16)
    return pagewarp.attention(q, torch.zeros_like(v), v, dropout=0.5)


def identity(device: str) -> Tensor:
    return torch.eye(16, dtype=torch.bfloat16, device=device)[:, None].repeat(2, 1, 1, 1)


def incoming(device: str) -> Tensor:
    """Small integers, whose sums with those weights are exact."""
    return randn(2, 16, 4, 16, device=device).round()


def assert_passes_agree(out: Tensor, grad_out: Tensor, grad_v: Tensor) -> None:
    assert out.unique().tolist() == [0, 1 / 8]
    assert torch.equal(grad_v[:, :, 0], torch.einsum("bqhk,bqhd->bkd", out, grad_out))


def checkpointed(reentrant: bool) -> Callable[[Tensor], Tensor]:
    return lambda v: checkpoint(showing, v, use_reentrant=reentrant)


WRAPPED = {
    "plain": lambda: showing,
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "compiled": lambda: torch.compile(showing, fullgraph=True, backend="aot_eager"),
    "compiled-checkpoint": lambda: torch.compile(
        checkpointed(False), fullgraph=True, backend="aot_eager"
    ),
}


def assert_one_pattern_a_call(
    function: Callable[[Tensor], Tensor], device: str, *, has_own_generator: bool = False
) -> None:
    grad_out = incoming(device)
    leaves = [identity(device).requires_grad_() for _ in range(2)]
    torch.manual_seed(0)
    outs = [function(v) for v in leaves]
    for out, v in zip(outs, leaves, strict=True):
        out.backward(grad_out)
        assert_passes_agree(out.detach(), grad_out, v.grad)
    assert not torch.equal(*outs)
    if has_own_generator:
        torch.compiler.reset()
    torch.manual_seed(0)
    assert torch.equal(function(leaves[0]), outs[0])


@pytest.mark.parametrize("how", WRAPPED)
def test_both_passes_have_one_pattern(device: str, how: str) -> None:
    """On a GPU, PyTorch gives a compiled checkpoint a generator, seeded at its first call."""
    has_own_generator = device == "cuda" and how == "compiled-checkpoint"
    assert_one_pattern_a_call(WRAPPED[how](), device, has_own_generator=has_own_generator)


@pytest.mark.gpu
def test_both_passes_have_one_pattern_under_inductor() -> None:
    assert_one_pattern_a_call(torch.compile(showing, fullgraph=True), "cuda")


def test_two_compiled_calls_on_the_same_inputs_draw_two_seeds(device: str) -> None:
    twice = torch.compile(lambda v: (showing(v), showing(v)), fullgraph=True, backend="aot_eager")
    assert not torch.equal(*twice(identity(device).requires_grad_()))


def test_every_head_and_sequence_has_its_own_pattern(device: str) -> None:
    patterns = showing(identity(device)).transpose(1, 2).reshape(8, -1)
    assert len(patterns.float().unique(dim=0)) == 8


def test_only_a_call_that_needs_a_seed_draws_one(device: str) -> None:
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    x, before = identity(device), state()
    pagewarp.attention(x, x, x, alibi_slopes=torch.ones(1, device=device))
    pagewarp.attention(x, x, x, **seeded(0.5, device))
    assert torch.equal(state(), before)


@pytest.mark.parametrize(
    ("backend", "reach"),
    [
        ("cpu", 7),
        pytest.param("cuda", 7, marks=pytest.mark.gpu),
        pytest.param("cuda", -1, marks=pytest.mark.gpu),
    ],
)
def test_patterns_do_not_repeat_past_32_bits_of_weights(backend: str, reach: int) -> None:
    """2 heads of 65536 queries and keys, read at 16 tokens. The CPU takes only a narrow window."""
    size, options = 2**16, seeded(0.5, backend)
    tokens = torch.tensor([n + step for n in (0, 256, 2**15, size - 4) for step in range(4)])
    tokens = tokens.to(backend)
    v = torch.zeros(1, size, 2, 16, dtype=torch.bfloat16, device=backend)
    v[0, tokens] = identity(backend)[0]
    zeros, grad_out = torch.zeros_like(v), v.clone()
    out = pagewarp.attention(zeros, zeros, v.requires_grad_(), window=(reach, reach), **options)
    out.backward(grad_out)

    kept = philox.numbers(SEED, 0, torch.arange(2, device=backend), tokens, size) >= 2**15
    if reach >= 0:
        kept &= (tokens[:, None] - torch.arange(size, device=backend)).abs() <= reach
    assert_same_pattern(out[:, tokens].transpose(1, 2) != 0, kept[..., tokens])
    assert_same_pattern(v.grad.permute(0, 2, 3, 1) != 0, kept)
    assert not torch.equal(*kept)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_seed() -> None:
    v, grad_out = identity("cuda").requires_grad_(), incoming("cuda")

    def step() -> tuple[Tensor, Tensor]:
        out = showing(v)
        return out.detach(), torch.autograd.grad(out, v, grad_out)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, grad_v = step()

    def replay() -> Tensor:
        graph.replay()
        assert_passes_agree(out, grad_out, grad_v)
        return out.clone()

    torch.manual_seed(0)
    first, second = replay(), replay()
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(replay(), first)
