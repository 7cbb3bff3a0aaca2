"""Block-sparse GQA: each query token, or each of its KV heads, lists the blocks that it sees."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pagewarp
from support.cases import Call, Case, check
from support.memory import int32, random_qkv, same_bits
from support.model_cases import DECODE, MIXED, STEPS, case_of

MODELS = {
    "minimax-m3": {"heads": (64, 4), "widths": (128, 128), "keys": 128, "blocks": (128, 4, 2)},
    "qwen4-exp": {"heads": (16, 2), "widths": (256, 256), "keys": 16, "blocks": (4, 1, 30)},
    "expanded-mla": {"heads": (4, 4), "widths": (192, 128), "keys": "dense", "blocks": (1, 1, 99)},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("model", MODELS)
def test_models(device, model, step):
    check(Case(STEPS[step], causal=True, **MODELS[model]), device)


@pytest.mark.parametrize("queries", ["packed", "dense"])
@pytest.mark.parametrize("keys", ["packed", "dense", 1, 24])
@pytest.mark.parametrize("strides", ["gaps", "head_major"])
def test_layouts(device, queries, keys, strides):
    options = {"queries": queries, "keys": keys, "strides": strides, "spare": 2, "left_pad": 5}
    check(Case(MIXED, causal=True, blocks=(16, 2, 7), **options), device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": (50, 3)},
        {"causal": True, "chunk": 40},
        {"softcap": 2.0, "sinks": "as_q", "scale": 0.3},
        {"keys": 16, "batch_idx": True, "batch_invariant": True},
        {"keys": 16, "fp8": "cache", "descales": "entries"},
        {"keys": 16, "fp8": "all", "descales": "heads"},
        {"heads": (200, 2), "widths": (16, 24)},
    ],
    ids=str,
)
def test_with_other_options(device, options):
    check(Case(MIXED, blocks=(7, 2, 20), **options), device, torch.bfloat16)


@pytest.mark.parametrize("width", [128, 256])
def test_types(device, dtype, width):
    check(Case(MIXED, causal=True, widths=(width, width), blocks=(32, 2, 5)), device, dtype)


@pytest.mark.parametrize("width", [128, 256])
@pytest.mark.parametrize(
    ("fp8", "query_type"),
    [("cache", torch.bfloat16), ("cache", torch.float16), ("all", torch.bfloat16)],
    ids=str,
)
def test_an_fp8_cache(device, width, fp8, query_type):
    case = Case(MIXED, causal=True, widths=(width, width), keys=16, fp8=fp8, blocks=(32, 2, 12))
    check(case, device, query_type)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 40, 90, 133])
@pytest.mark.parametrize("sm_margin", [0, 100])
def test_long_lists_are_shared_among_ctas(tokens, sm_margin):
    case = Case(
        ((tokens, 5000),),
        causal=True,
        heads=(32, 2),
        widths=(128, 128),
        keys=128,
        blocks=(128, 2, 30),
        sinks="float32",
        spare=1,
        sm_margin=sm_margin,
    )
    check(case, "cuda")


def test_latent_attention_on_the_cpu():
    check(case_of("latent", DECODE, blocks=(8, 1, 20)), "cpu")


def test_nan_in_a_block_reaches_only_the_heads_that_list_it(device):
    q, k, v = random_qkv((1, 2, 4, 64), (1, 64, 2, 64), device)
    lists = int32([[[[0, 1], [3, 0]], [[2, 0], [1, -1]]]], device)
    clean = pagewarp.attention(q, k, v, block_indices=lists, block_size=16)
    k[:, 32:48], v[:, 32:48] = math.nan, math.nan
    out = pagewarp.attention(q, k, v, block_indices=lists, block_size=16)
    assert out[0, 1, :2].isnan().all()
    out[0, 1, :2] = clean[0, 1, :2]
    assert same_bits(out, clean)


@pytest.mark.parametrize("size", [1, 16, 2**28])
def test_an_entry_that_names_no_block_is_skipped(device, size):
    """16 blocks of 2^28 keys would start at key 0, in 32 bits."""
    q, k, v = random_qkv((1, 1, 4, 64), (1, 16, 2, 64), device)
    wild, clean, none = (
        pagewarp.attention(q, k, v, block_indices=int32([[[row]]], device), block_size=size)
        for row in ([-1] * 128 + [2**31 - 1, 0, -(2**31), 16], [0], [])
    )
    assert same_bits(wild, clean)
    assert clean.any()
    assert not none.any()


def test_a_block_that_repeats_counts_each_time(device):
    v = torch.tensor([0.0, 0, 4, 4], device=device).bfloat16().view(1, 4, 1, 1).repeat(1, 1, 1, 8)
    lists = int32([[[[1, 0, 1, 1]]]], device)
    assert (pagewarp.attention(0 * v[:, :1], v, v, block_indices=lists, block_size=2) == 3).all()


def test_rows_outside_an_empty_batch_are_zero(device):
    q, k, v = random_qkv((3, 4, 64), (5, 2, 64), device)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32([1], device))
    lists = int32([[[0]]] * 3, device)
    assert not pagewarp.attention(q, k, v, **offsets, block_indices=lists, block_size=4).any()


def test_the_backward_pass_is_refused(device):
    call = Call(Case(((5, 40),), blocks=(8, 1, 2)), device)
    out = call.run(q=call.arguments["q"].detach().requires_grad_())
    with pytest.raises(NotImplementedError, match=r"with a block_indices has no backward pass"):
        out.sum().backward()


@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 400)), min_size=1, max_size=3),
    blocks=st.tuples(st.integers(1, 130), st.integers(1, 2), st.integers(0, 12)),
    queries=st.sampled_from(["packed", "dense"]),
    keys=st.sampled_from(["packed", "dense", 1, 16, 100]),
    causal=st.booleans(),
    spare=st.integers(0, 2),
)
def test_random_calls(device, lengths, **options):
    check(Case(tuple(lengths), **options), device)
