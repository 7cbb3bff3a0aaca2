"""Gradients where the logits are too large for a float32 LSE to give the weights."""

import math

import pytest
import torch

import pagewarp
from pagewarp.flash_attn._passes import backward_into
from support.gradients import differentiate
from support.memory import int32, randn, small_integers


def gradients(q, k, v, grad_out, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    leaves += [options["sinks"].requires_grad_()] if "sinks" in options else []
    return torch.autograd.grad(pagewarp.attention(*leaves[:3], **options), leaves, grad_out)


def one_query(keys, device, dtype):
    """Its scores are 10^4 times `keys`."""
    q, k = (torch.zeros(1, n, 1, 64, dtype=dtype, device=device) for n in (1, len(keys)))
    q[..., 0], k[0, :, 0, 0] = 1e4, torch.tensor(keys)
    return q, k, small_integers(*k.shape, device=device, dtype=dtype), torch.ones_like(q)


@pytest.mark.parametrize("scale", [1e-3, 0.3, 1.0, 1e20, -1.0])
@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ([1e4, 9e3], [1, 0]),
        ([-1e4, -9e3], [0, 1]),
        ([9e3, 1e4, 1e4], [0, 0.5, 0.5]),
        ([1e4] * 512, [1 / 512] * 512),
    ],
    ids=["apart", "negative", "tied", "many-tied"],
)
def test_the_weights_of_huge_scores(device, dtype, keys, weights, scale):
    q, k, v, grad_out = one_query([math.copysign(1, scale) * key for key in keys], device, dtype)
    grad_q, grad_k, grad_v = gradients(q, k, v, grad_out, scale=scale)
    expected = torch.tensor(weights, device=device, dtype=dtype)[None, :, None, None]
    torch.testing.assert_close(grad_v, expected.expand_as(grad_v), rtol=1e-6, atol=0)
    if max(weights) == 1:
        assert not grad_q.any()
        assert not grad_k.any()


@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_random_huge_scores_pick_one_key(device, dtype, width):
    q, k, v = (randn(1, 300, 2, width, device=device, dtype=dtype, seed=n) for n in range(3))
    grad_out = small_integers(*q.shape, device=device, dtype=dtype)
    grad_q, grad_k, grad_v = gradients(q * 1e4, k * 1e4, v, grad_out, causal=True)
    rows = (q * 1e4)[0], (k * 1e4)[0], v[0], grad_out[0], q.new_zeros(300, 2)
    exact = differentiate(*(x.double() for x in rows), causal=True)
    assert torch.equal(grad_v[0].double(), exact.v)
    assert not grad_q.any()
    assert not grad_k.any()


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (40, 3)}], ids=str)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_a_shift_of_some_rows_logits_changes_nothing(device, dtype, mask, with_sinks):
    """Small integers and a scale of 1/16 keep every logit exact, with a shift of 2^19 too."""
    lengths = [(3, 150), (2, 2), (0, 5), (140, 140), (9, 4)]
    offsets_q, offsets_k = (
        int32([0, *counts], device).cumsum(0).int() for counts in zip(*lengths, strict=True)
    )
    q, k, v, grad_out = (
        small_integers(int(offsets[-1]), heads, 64, device=device, dtype=dtype, seed=n)
        for n, (offsets, heads) in enumerate(
            [(offsets_q, 4), *[(offsets_k, 2)] * 2, (offsets_q, 4)]
        )
    )
    q[..., 0], k[..., 0] = 0, 2**12
    options = mask | {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k, "scale": 1 / 16}
    sinks = torch.arange(4.0, device=device)
    near = gradients(q, k, v, grad_out, **options, **{"sinks": sinks} if with_sinks else {})

    if with_sinks:
        q[:, 1::2, 0] = 2**11
        options["sinks"] = sinks.detach() + sinks.detach() % 2 * 2**19
    else:
        q[::3, :, 0] = 2**11
    far = gradients(q, k, v, grad_out, **options)
    for n, (actual, expected) in enumerate(zip(far, near, strict=True)):
        if n < 2:  # The shift's own column has gradients of its own.
            actual, expected = actual[..., 1:], expected[..., 1:]
        error = (actual.double() - expected.double()).norm() / expected.double().norm()
        assert error < max(torch.finfo(dtype).eps, 1e-6), n


def test_an_lse_over_more_keys_is_not_taken_for_rounding(device, dtype):
    """Ring attention gives each call the LSE of all ranks' keys."""
    q, k, v, grad_out = one_query([8.0] * 4, device, dtype)
    out, lse = pagewarp.attention(q, k, v, scale=0.5, return_lse=True)
    grad_v = torch.empty_like(v[:, :1])
    backward_into((None, None, grad_v), grad_out, q, k[:, :1], v[:, :1], out, lse, True, scale=0.5)
    torch.testing.assert_close(grad_v, torch.full_like(grad_v, 0.25), rtol=0.01, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_one_key_beside_a_sink_carries_the_rounding_of_the_output(device, seed):
    """dS is P (dP - grad_out · out), and with P near 1 little is left of that difference."""
    q, k, v, grad_out = (randn(1, 64, 4, 64, device=device, seed=4 * seed + n) for n in range(4))
    options = {"chunk": 1, "sinks": torch.arange(-3.0, 1, device=device)}
    grad_q, grad_k, *_ = gradients(q, k, v, grad_out, **options)
    rows = q[0], k[0], v[0], grad_out[0], q.new_zeros(64, 4)
    exact = differentiate(*(x.double() for x in rows), chunk=1, sinks=options["sinks"].detach())
    rounding = torch.finfo(q.dtype).eps / 2
    of_out = rounding * (grad_out[0] * exact.out).abs().sum(-1, keepdim=True) * 64**-0.5
    for actual, expected, other in (grad_q, exact.q, k), (grad_k, exact.k, q):
        allowed = 2 * rounding * expected.abs() + of_out * other[0].abs()
        assert ((actual[0] - expected).abs() <= allowed).all()
