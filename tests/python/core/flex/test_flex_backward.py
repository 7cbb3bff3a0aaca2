"""The gradients under a custom mask, ALiBi and dropout, with `deterministic` and without."""

from dataclasses import replace

import pytest
import torch

import pagewarp
from support.cases import Case
from support.flex_cases import (
    BLOCKS,
    COMPANY,
    EVERY,
    FEATURES,
    LONG_FEATURES,
    MAIN_WIDTHS,
    MASKS,
    RAGGED,
    SHARING,
    SHORT,
    WIDTHS,
    Widths,
    each_feature,
    each_kernel,
    each_width,
)
from support.gradients import Backward, check
from support.masks import MaskSpec, from_runs

FEW_KEYS = "1-intervals", "2-intervals"  # Some of their rows see two or three.


@each_width([*WIDTHS, (40, 24)])
def test_widths_and_types(device: str, dtype: torch.dtype, widths: Widths) -> None:
    check(Case(SHORT, (2, 1), widths, spare=3, **EVERY), device, dtype)


@each_kernel()
@each_feature
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_each_feature_alone(backend: str, widths: Widths, feature: str, causal: bool) -> None:
    case = Case(RAGGED, widths=widths, causal=causal, spare=1, **FEATURES[feature])
    check(case, backend, torch.float16 if causal else torch.bfloat16)


@each_kernel()
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend: str, widths: Widths, mask: str) -> None:
    seed = 1 if mask in FEW_KEYS else 0  # The next test has their first seed.
    case = Case(BLOCKS, (1, 1), widths, "dense", "dense", mask=MASKS[mask], seed=seed)
    backward = Backward(case, backend)
    gradients = backward.check()
    assert not gradients.q[0, ~backward.call.flexes[0].shown[0].any(-1)].any()


@each_kernel()
@pytest.mark.parametrize("mask", FEW_KEYS)
def test_a_row_of_few_keys_carries_three_roundings(backend: str, widths: Widths, mask: str) -> None:
    """Those of `out`, P and dS. In such a row they can add up to over twice PyTorch's error."""
    backward = Backward(Case(BLOCKS, (1, 1), widths, "dense", "dense", mask=MASKS[mask]), backend)
    exact, gradients = backward.expected().exact, backward.in_use(backward.run())
    q, k, v, grad_out = (x[:, 0].double() for x in (*backward.call.values, backward.grad_rows))
    scale, rounding = widths[0] ** -0.5, 2.0**-8
    logits = (scale * q @ k.T).masked_fill(~backward.call.flexes[0].shown[0], -torch.inf)
    weights = logits.softmax(-1).nan_to_num(0)
    products = grad_out * exact.out[:, 0]
    grad_logits = weights * (grad_out @ v.T - products.sum(-1, keepdim=True))
    # A row's roundings of `out` are independent, and so are the rows.
    of_out = weights * products.norm(dim=-1, keepdim=True)
    squares = (2 * scale * rounding) ** 2 * (grad_logits**2 + of_out**2)
    for name, spread in ("q", squares @ k**2), ("k", squares.T @ q**2):
        actual, expected = (getattr(x, name)[:, 0] for x in (gradients, exact))
        assert ((actual - expected).abs() <= rounding * expected.abs() + 2 * spread.sqrt()).all()


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("sharing", SHARING)
def test_what_a_mask_varies_by(backend: str, widths: Widths, sharing: str) -> None:
    check(Case(RAGGED, widths=widths, spare=2, mask=SHARING[sharing]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("group", [1, 3, 4, 8], ids="group-{}".format)
@pytest.mark.parametrize("feature", ["intervals", "all"])
def test_group_sizes(backend: str, widths: Widths, group: int, feature: str) -> None:
    check(Case(SHORT, (2 * group, 2), widths, **FEATURES[feature]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("feature", ["intervals", "alibi", "all"])
@pytest.mark.parametrize("other", COMPANY)
def test_with_other_options(backend: str, widths: Widths, feature: str, other: str) -> None:
    check(Case(RAGGED, (2, 1), widths, **FEATURES[feature], **COMPANY[other]), backend)


@each_kernel(MAIN_WIDTHS)
@each_feature
def test_a_window_with_more_keys_than_queries(backend: str, widths: Widths, feature: str) -> None:
    """The first live key is no multiple of a block, a word or a patch."""
    case = Case(((90, 700), (3, 411)), (2, 1), widths, window=(133, 7), **FEATURES[feature])
    check(case, backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("sinks", [None, "float32"], ids=["no-sinks", "sinks"])
def test_gradients_through_the_lse(backend: str, widths: Widths, sinks: str | None) -> None:
    """Dropout has no part in the LSE, and an empty row's is its sink's logit."""
    mask = MaskSpec(varies="head", empty_rows=((0, 3), (60, 140)))
    case = Case(RAGGED, widths=widths, sinks=sinks, **EVERY | {"mask": mask})
    check(case, backend, with_lse=True)


@pytest.mark.parametrize("width", [64, 128, 256, 512])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_huge_lse_counts_only_the_keys_that_are_shown(
    device: str, dtype: torch.dtype, width: int, sign: int
) -> None:
    """Keys 1 and 200 tie at 10^8. Others would beat them or tie too, and the last row sees none."""
    q, k = (torch.zeros(1, n, 1, width, dtype=dtype, device=device) for n in (2, 300))
    q[..., 0], k[..., 0] = 1e4, sign * 1e4
    k[0, [2, 150]] = 3e4
    mask = from_runs(((1, 2), (200, 201)), 2, 300, device)
    mask.intervals[0, 0, 1] = 0
    v = torch.ones_like(k).requires_grad_()
    pagewarp.attention(q, k, v, mask=mask, scale=1.0).backward(torch.ones_like(q))
    expected = torch.zeros_like(v)
    expected[0, [1, 200]] = 0.5
    torch.testing.assert_close(v.grad, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_an_lse_that_alibi_makes_huge(device: str, dtype: torch.dtype, width: int) -> None:
    """The query sits on key 200, and sees only the two at a distance of 100 and two beyond."""
    q, k = (torch.zeros(1, n, 1, width, dtype=dtype, device=device) for n in (110, 310))
    mask = from_runs(((99, 101), (300, 302)), 110, 310, device)
    v, grad_out = torch.ones_like(k).requires_grad_(), torch.zeros_like(q)
    grad_out[0, 0] = 1
    slopes = torch.tensor([2.0**20], device=device)
    pagewarp.attention(q, k, v, mask=mask, alibi_slopes=slopes).backward(grad_out)
    expected = torch.zeros_like(v)
    expected[0, [100, 300]] = 0.5
    torch.testing.assert_close(v.grad, expected, rtol=1e-6, atol=0)


LONG = LONG_FEATURES | {
    "unseen-keys": {"mask": MaskSpec("runs", runs=((135, 300), (1200, 1700)), fray=40)},
}


@pytest.mark.gpu
@each_width()
@pytest.mark.parametrize("name", LONG)
def test_long_sequences(widths: Widths, name: str) -> None:
    case = Case(((2100, 2300),), (4, 1), widths, causal=name in ("dropout", "documents"))
    check(replace(case, **LONG[name]), "cuda")


@pytest.mark.gpu
@each_width([*MAIN_WIDTHS, (512, 512)])
@pytest.mark.parametrize("name", ["documents", "tiles", "empty-rows", "unseen-keys", "all"])
def test_many_blocks_for_each_sm(widths: Widths, name: str) -> None:
    """An ordered sum must not wait for a block that has nothing to add, or that has no SM yet."""
    lengths = tuple((n, n) for n in (700, 129, 1024, 1, 513, 300))
    backward = Backward(Case(lengths, (8, 4), widths, sm_margin=120, **LONG[name]), "cuda")
    first = backward.check()
    assert all(backward.run(deterministic=True).same_bits(first) for _ in range(5))


def test_threads_sum_in_one_order_past_hidden_tiles() -> None:
    backward = Backward(Case(((400, 900),), (2, 1), mask=MaskSpec("tiles", 3)), "cpu")
    first, threads = backward.run(), torch.get_num_threads()
    try:
        torch.set_num_threads(5)
        assert all(backward.run().same_bits(first) for _ in range(5))
    finally:
        torch.set_num_threads(threads)
