"""FP8 caches, under 16-bit and FP8 queries."""

import math
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.cases import DESCALES, Call, Case
from support.memory import FP8, bits_of, int32, randn, same_bits
from support.model_cases import MIXED, STEPS

WIDTHS = [(16, 16), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
QUERIES = {
    "bfloat16": ("cache", torch.bfloat16),
    "float16": ("cache", torch.float16),
    "e4m3": ("all", torch.bfloat16),
}
each_query_type = pytest.mark.parametrize("queries", QUERIES)


def call_of(case, device, queries):
    fp8, dtype = QUERIES[queries]
    return Call(replace(case, fp8=fp8), device, dtype)


def fp8_full(shape, value, device):
    return torch.full(shape, value, dtype=FP8, device=device)


def query_tensor(values, queries, device):
    fp8, dtype = QUERIES[queries]
    return values.to(FP8 if fp8 == "all" else dtype).to(device)


@each_query_type
@pytest.mark.parametrize("keys", [16, 3])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_every_width(device, widths, step, keys, queries):
    case = Case(STEPS[step], (4, 2), widths, keys=keys, causal=True, descales="tensor")
    call_of(case, device, queries).check()


LAYOUTS = {
    "dense": {"queries": "dense", "keys": "dense", "causal": False},
    "packed": {"spare": 2},
    "pages-1": {"keys": 1},
    "pages-256": {"keys": 256},
    "left-pad": {"keys": 16, "left_pad": 21},
    "head-major": {"keys": 16, "strides": "head_major"},
    "gaps": {"keys": 3, "strides": "gaps"},
    "halves": {"keys": 16, "strides": "halves", "heads": (7, 1)},
}


@each_query_type
@pytest.mark.parametrize(("step", "widths"), [("decode", (128, 128)), ("mixed", (192, 128))])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_without_descales(device, name, step, widths, queries):
    case = replace(Case(STEPS[step], widths=widths, causal=True), **LAYOUTS[name])
    call_of(case, device, queries).check()


@each_query_type
@pytest.mark.parametrize(("keys", "width"), [("packed", 128), (16, 256)])
def test_a_prompt_long_enough_for_multicast(device, keys, width, queries):
    case = Case(((1030, 1030),), (4, 1), (width, width), keys=keys, causal=True, descales="tensor")
    call_of(case, device, queries).check()


@each_query_type
@pytest.mark.parametrize("step", ["decode", "mixed"])
@pytest.mark.parametrize("keys", ["packed", "dense", 16])
def test_a_descale_for_each_entry_and_head(device, keys, step, queries):
    """An entry is a place in the batch, and not a row of the cache."""
    layout = {"keys": keys, "batch_idx": keys != "packed", "spare": 1}
    case = Case(STEPS[step], (6, 3), causal=True, descales="entries", softcap=20.0, **layout)
    call_of(case, device, queries).check()


@each_query_type
@pytest.mark.parametrize("name", DESCALES)
def test_descales_of_zero_and_below(device, name, queries):
    call = call_of(Case(MIXED, keys=16, causal=True, descales="entries"), device, queries)
    call.arguments[name][::2, 0] = 0
    call.arguments[name][:, 1] *= -1
    call.check()


@each_query_type
@pytest.mark.parametrize("step", ["decode", "mixed"])
@pytest.mark.parametrize("width", [64, 128])
def test_sinks_of_the_outputs_type(device, width, step, queries):
    case = Case(STEPS[step], widths=(width, width), keys=16, causal=True, sinks="as_q")
    call_of(case, device, queries).check()


@pytest.mark.parametrize("size", [2.0**-60, 2.0**-20, 2.0**-6, 2.0**14, 2.0**17, 2.0**60])
@pytest.mark.parametrize("option", [{}, {"softcap": 20.0}, {"alibi": "heads"}], ids=str)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_a_prompt_in_bfloat16_outside_float16(device, width, option, size):
    """Every third token is of that size. The scale suits those, or else the others."""
    case = Case(((200, 500), (1, 300)), widths=(width, width), keys=16, fp8="cache", **option)
    q, k, v = case.draw(device, torch.bfloat16)
    q[::3] *= size
    Call(replace(case, scale=0.09 / max(size, 1)), device, values=(q, k, v)).check()
    q[1::3] = 0
    q[2::3] = 0
    Call(replace(case, scale=0.09 / size), device, values=(q, k, v)).check()


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40, math.inf, math.nan])
@pytest.mark.parametrize("tokens", [4, 200])
def test_a_rows_bits_do_not_depend_on_its_neighbours_size(device, tokens, size):
    q = randn(1, tokens, 2, 128, device=device, dtype=torch.bfloat16, seed=0)
    k, v = randn(2, 1, 500, 1, 128, device=device, dtype=torch.bfloat16, seed=1).to(FP8)
    alone = pagewarp.attention(q, k, v)
    q[:, ::3] *= size
    beside = pagewarp.attention(q, k, v)
    assert same_bits(beside[:, 1::3], alone[:, 1::3])


@each_query_type
@pytest.mark.parametrize("tokens", [1, 200])
def test_every_code_in_v(device, tokens, queries):
    """With one key the result is its value, and 16 bits hold every e4m3 exactly."""
    v = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(1, 1, 2, 128)
    q = query_tensor(torch.zeros(1, tokens, 2, 128), queries, device)
    out = pagewarp.attention(q, fp8_full(v.shape, 1, device), v)
    torch.testing.assert_close(out, v.to(out.dtype).expand_as(out), rtol=0, atol=0, equal_nan=True)


@each_query_type
@pytest.mark.parametrize("tokens", [1, 130])
def test_every_code_in_k(device, tokens, queries):
    """Sequence n has one key, with code n in one column, so its LSE is that code's value."""
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    k = fp8_full((256, 1, 1, 64), 0, device)
    bits_of(k)[codes.long(), 0, 0, codes.long() % 64] = codes
    q = query_tensor(torch.ones(256, tokens, 1, 64), queries, device)
    _, lse = pagewarp.attention(q, k, fp8_full(k.shape, 1, device), scale=1.0, return_lse=True)
    values = codes.view(FP8).float()[:, None, None].expand_as(lse)
    numbers = ~values.isnan()
    torch.testing.assert_close(lse[numbers], values[numbers], rtol=2**-16, atol=2**-16)
    assert not lse[~numbers].isfinite().any()


@each_query_type
@pytest.mark.parametrize(
    ("tokens", "keys", "invariant"),
    [
        (1, 131072, False),
        (1, 1 << 20, False),
        (1, 131072, True),
        (300, 131072, False),
        (300, 131072, True),
    ],
)
def test_long_sums_keep_their_bits(device, tokens, keys, invariant, queries):
    """Every key has the weight 1, in one page that the table repeats.

    Batch invariance keeps a chunk of 300 queries from being split.
    """
    if device == "cpu":
        keys //= 16  # Its sums are float32 throughout, and these many take seconds.
    ones = fp8_full((1, 256, 1, 128), 1, device)
    q = query_tensor(torch.zeros(1, tokens, 2, 128), queries, device)
    table = int32([[0] * (keys // 256)], device)
    out, lse = pagewarp.attention(
        q, ones, ones, page_table=table, batch_invariant=invariant, return_lse=True
    )
    assert same_bits(out, torch.ones_like(out))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), rtol=2**-20, atol=0)


@each_query_type
@pytest.mark.parametrize("tokens", [1, 300])
def test_long_sums_of_random_values(device, tokens, queries):
    keys = 131072 if device == "cuda" else 2048
    case = Case(((tokens, keys),), (1, 1), keys=256, causal=True, batch_invariant=tokens > 1)
    call_of(case, device, queries).check()
