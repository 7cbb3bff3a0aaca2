"""Seeded random combinations of everything that the other backward tests vary one at a time."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pagewarp
from support.cases import Case
from support.gradients import check
from support.random_cases import cases


@pytest.mark.parametrize("keys", ["dense", "packed"])
@given(data=st.data())
def test_any_case_has_the_gradients_of_the_reference(device, dtype, keys, data):
    # The CPU's tiles are the same at every size, and its float64 reference is slow.
    sizes = {"most_queries": 60, "most_keys": 200} if device == "cpu" else {}
    case = replace(data.draw(cases(st.just(keys), **sizes)), batch_idx=False)
    check(case, device, dtype, with_lse=data.draw(st.booleans()))


def test_a_few_large_terms_add_up_in_float32():
    """Each of the last four keys takes most of the weight of 24 rows or more."""
    lengths = (19, 67), (30, 0), (41, 4)
    case = Case(
        lengths, (24, 3), (200, 200), strides="odd_units", spare=19, window=(2, 2), seed=292
    )
    check(case, "cpu", torch.float32, with_lse=False)


def test_float32_weights_sum_to_one_whatever_the_lse_rounds_to():
    """Every logit is 1000, where float32 holds the LSE only to 6e-5. Each weight is then 1/3."""
    q, k = torch.full((1, 1, 1, 8), 125.0), torch.ones(1, 3, 1, 8)
    v = torch.zeros_like(k, requires_grad=True)
    pagewarp.attention(q, k, v, scale=1.0).sum().backward()
    assert (v.grad.double() - 1 / 3).abs().max() <= 2**-24


def test_a_logit_that_overflows_to_minus_infinity_has_no_weight():
    q, k = torch.ones(1, 1, 1, 8), torch.tensor([1, -3e38]).view(1, 2, 1, 1).repeat(1, 1, 1, 8)
    v = torch.zeros_like(k, requires_grad=True)
    pagewarp.attention(q, k, v).sum().backward()
    assert v.grad[0, :, 0, 0].tolist() == [1, 0]
