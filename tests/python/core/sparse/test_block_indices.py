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
def test_models(cpu, model, step):
    check(Case(STEPS[step], causal=True, **MODELS[model]), cpu)


@pytest.mark.parametrize("queries", ["packed", "dense"])
@pytest.mark.parametrize("keys", ["packed", "dense", 1, 24])
@pytest.mark.parametrize("strides", ["gaps", "head_major"])
def test_layouts(cpu, queries, keys, strides):
    options = {"queries": queries, "keys": keys, "strides": strides, "spare": 2, "left_pad": 5}
    check(Case(MIXED, causal=True, blocks=(16, 2, 7), **options), cpu)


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
def test_with_other_options(cpu, options):
    check(Case(MIXED, blocks=(7, 2, 20), **options), cpu, torch.bfloat16)


@pytest.mark.parametrize("value_type", [torch.float16, torch.float32], ids=str)
def test_types(cpu, value_type):
    check(Case(MIXED, causal=True, blocks=(32, 2, 5)), cpu, value_type)


def test_latent_attention(cpu):
    check(case_of("latent", DECODE, blocks=(8, 1, 20)), cpu)


def test_nan_in_a_block_reaches_only_the_heads_that_list_it(cpu):
    q, k, v = random_qkv((1, 2, 4, 64), (1, 64, 2, 64), cpu)
    lists = int32([[[[0, 1], [3, 0]], [[2, 0], [1, -1]]]], cpu)
    clean = pagewarp.attention(q, k, v, block_indices=lists, block_size=16)
    k[:, 32:48], v[:, 32:48] = math.nan, math.nan
    out = pagewarp.attention(q, k, v, block_indices=lists, block_size=16)
    assert out[0, 1, :2].isnan().all()
    out[0, 1, :2] = clean[0, 1, :2]
    assert same_bits(out, clean)


@pytest.mark.parametrize("size", [1, 16, 2**28])
def test_an_entry_that_names_no_block_is_skipped(cpu, size):
    """16 blocks of 2^28 keys would start at key 0, in 32 bits."""
    q, k, v = random_qkv((1, 1, 4, 64), (1, 16, 2, 64), cpu)
    wild, clean, none = (
        pagewarp.attention(q, k, v, block_indices=int32([[[row]]], cpu), block_size=size)
        for row in ([-1] * 128 + [2**31 - 1, 0, -(2**31), 16], [0], [])
    )
    assert same_bits(wild, clean)
    assert clean.any()
    assert not none.any()


def test_a_block_that_repeats_counts_each_time(cpu):
    v = torch.tensor([0.0, 0, 4, 4], device=cpu).bfloat16().view(1, 4, 1, 1).repeat(1, 1, 1, 8)
    lists = int32([[[[1, 0, 1, 1]]]], cpu)
    assert (pagewarp.attention(0 * v[:, :1], v, v, block_indices=lists, block_size=2) == 3).all()


def test_rows_outside_an_empty_batch_are_zero(cpu):
    q, k, v = random_qkv((3, 4, 64), (5, 2, 64), cpu)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32([1], cpu))
    lists = int32([[[0]]] * 3, cpu)
    assert not pagewarp.attention(q, k, v, **offsets, block_indices=lists, block_size=4).any()


def test_the_backward_pass_is_refused(cpu):
    call = Call(Case(((5, 40),), blocks=(8, 1, 2)), cpu)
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
def test_random_calls(lengths, **options):
    check(Case(tuple(lengths), **options), "cpu")
