"""Attention's gradients, for every shape, layout, mask and option."""

import math
from dataclasses import replace

import pytest
import torch

from support.cases import Case
from support.gradients import BACKWARD_WIDTHS, Backward, check
from support.memory import Guarded

RAGGED = ((131, 131), (0, 9), (5, 0), (1, 70), (97, 203), (150, 66))
WIDTHS = [(n, n) for n in (8, 40, 64, 72, 96, 128, 136, 192, 256)]
WIDTHS += [(192, 128), (64, 256), (128, 64)]
WIDTHS += [(264, 264), (384, 384), (512, 512), (64, 512), (512, 64)]


def each(widths):
    return pytest.mark.parametrize("widths", widths, ids=[f"{k}/{v}" for k, v in widths])


@each(WIDTHS)
def test_widths(device, dtype, widths):
    check(Case(RAGGED, widths=widths, causal=dtype != torch.float16, spare=3), device, dtype)


@pytest.mark.parametrize("group", [1, 3, 4, 7, 32])
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_group_sizes(device, group, width):
    kv_heads = 1 if group == 32 else 2
    case = Case(((70, 140), (1, 9), (50, 50)), (group * kv_heads, kv_heads), (width, width))
    check(replace(case, causal=True, sinks="float32"), device, with_lse=True)


@each(BACKWARD_WIDTHS)
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_the_edges_of_tiles(device, widths, causal):
    edges = [edge + step for edge in (48, 64, 80, 96, 128, 256) for step in (-1, 0, 1)]
    lengths = [*zip(edges, edges, strict=True), *zip(edges, reversed(edges), strict=True)]
    check(Case(tuple(lengths), (1, 1), widths, causal=causal), device)


MASKS = {
    "none": {},
    "causal": {"causal": True},
    "sliding": {"causal": True, "window": (70, -1)},
    "left": {"window": (33, -1)},
    "right": {"window": (-1, 45)},
    "both": {"window": (140, 17)},
    "narrow": {"window": (1, 1)},
    "itself": {"window": (0, 0)},
    "huge": {"window": (1, 2**31 - 1)},
    "chunk": {"chunk": 100},
    "small-chunks": {"chunk": 7},
    "causal-chunk": {"causal": True, "chunk": 128},
    "chunk-and-window": {"chunk": 150, "window": (60, 20)},
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_masks(device, mask, width):
    lengths = (270, 270), (90, 400), (330, 140), (4, 2)
    check(Case(lengths, (2, 1), (width, width), spare=1, **MASKS[mask]), device)


LOGITS = {
    "softcap": {"softcap": 30.0, "scale": 0.5},
    "tight-softcap": {"softcap": 1.5},
    "softcap-negative-scale": {"softcap": 5.0, "scale": -0.2, "sinks": "float32"},
    "softcap-zero-scale": {"softcap": 5.0, "scale": 0.0},
    "large-scale": {"scale": 1.0},
    "zero-scale": {"scale": 0.0},
    "negative-scale": {"scale": -0.1},
    "sinks": {"sinks": "float32"},
    "sinks-as-q": {"sinks": "as_q"},
}


@each(BACKWARD_WIDTHS)
@pytest.mark.parametrize("name", LOGITS)
def test_softcap_scales_and_sinks(device, widths, name):
    dtype = torch.float16 if name in ("softcap", "negative-scale", "sinks") else torch.bfloat16
    case = Case(((140, 140), (70, 33), (3, 0)), widths=widths, causal=True, spare=2)
    check(replace(case, **LOGITS[name]), device, dtype)


def test_sinks_that_are_off_or_take_everything(device):
    sinks = torch.tensor([-math.inf, -1e4, 0.0, 1e4], device=device)
    case = Case(((70, 70), (40, 9), (3, 0)), causal=True)
    gradients = check(case, device, sinks=sinks)
    assert not gradients.sinks[[0, 1, 3]].any()
    assert not gradients.q[:, 3].any()


@each(BACKWARD_WIDTHS)
@pytest.mark.parametrize("sinks", [None, "float32"])
def test_gradients_through_the_lse(device, widths, sinks):
    case = Case(RAGGED, widths=widths, causal=True, spare=2, sinks=sinks)
    check(case, device, with_lse=True)


@pytest.mark.parametrize("keys", ["packed", "dense"])
@pytest.mark.parametrize("queries", ["packed", "dense"])
@pytest.mark.parametrize("strides", ["compact", "head_major", "gaps", "halves"])
def test_layouts(device, queries, keys, strides):
    layout = {"queries": queries, "keys": keys, "strides": strides, "spare": 5, "left_pad": 21}
    case = Case(RAGGED, window=(90, 5), sinks="as_q", **layout)
    check(case, device, with_lse=True)


def test_a_full_dense_batch(device, dtype):
    check(Case(((200, 200),) * 3, queries="dense", keys="dense", causal=True), device, dtype)


def test_axes_of_one_entry_with_unusable_strides(device):
    for lengths in (40, 90), (1, 90):
        case = Case((lengths,), (1, 1), queries="dense", keys="dense", strides="odd_units")
        check(case, device, with_lse=True)


def test_gradients_that_are_slices_of_one_buffer(device):
    backward = Backward(Case(((150, 150), (33, 33)), (4, 2), causal=True, spare=2), device)
    packed = Guarded((len(backward.arguments["q"]), 8, 64), device)
    slices = zip(("grad_q", "grad_k", "grad_v"), packed.tensor.split([4, 2, 2], 1), strict=True)
    assert backward.run(**dict(slices), deterministic=True).same_bits(backward.check())
    packed.assert_intact()


@each([(320, 256), (512, 448)])
def test_values_that_are_the_first_columns_of_the_keys(device, widths):
    """The forward pass takes such a call for latent attention."""
    check(Case(RAGGED, (2, 1), widths, causal=True, latent="native"), device, with_lse=True)


def test_hints_change_no_gradient(device):
    backward = Backward(Case(RAGGED, causal=True), device)
    plan = torch.full((128,), 77, dtype=torch.int32, device=device)
    hints = {"plan": plan, "max_seqlen_q": 1, "shared_prefix_len": 16, "batch_invariant": True}
    assert backward.run(**hints, deterministic=True).same_bits(backward.check())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256, 512])
@pytest.mark.parametrize(
    ("lengths", "heads", "mask"),
    [
        (((4000, 4000),), 8, "causal"),
        (((2049, 2049),), 7, "none"),
        (((2000, 3100), (70, 70), (2300, 2100)), 7, "causal"),
        (((3000, 3000), (0, 500)), 8, "both"),
    ],
    ids=["causal", "full", "ragged", "window"],
)
def test_long_sequences_of_one_kv_head(width, lengths, heads, mask):
    check(Case(lengths, (heads, 1), (width, width), spare=1, **MASKS[mask]), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_more_blocks_than_sms(width):
    lengths = tuple((n, n) for n in (700, 129, 1024, 1, 513, 300))
    check(Case(lengths, (16, 8), (width, width), causal=True), "cuda", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256, 512])
@pytest.mark.parametrize(
    ("lengths", "heads", "options"),
    [
        (((9001, 77),), (2, 2), {}),
        (((17_000, 300), (5, 200), (4100, 16)), (3, 1), {}),
        (((9001, 130),), (2, 1), {"dropout": 0.1, "alibi": "heads"}),
    ],
    ids=["one-block", "ragged", "flex"],
)
def test_many_queries_over_few_keys(width, lengths, heads, options):
    """Several SMs share the queries of one block and head."""
    backward = Backward(Case(lengths, heads, (width, width), **options), "cuda")
    fixed = backward.check()
    assert backward.through_autograd(deterministic=True).same_bits(fixed)


@pytest.mark.memcheck
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_unguarded(device, width, deterministic):
    """Without guards, the sanitizer sees a read one element out of bounds."""
    packed = Case(RAGGED, (6, 2), causal=True, sinks="float32")
    dense = Case(((70, 150),) * 2, (1, 1), queries="dense", keys="dense", softcap=30.0)
    for case, narrower in (packed, 0), (dense, 24):
        case = replace(case, widths=(width - narrower, width - narrower), guard=0)
        backward = Backward(case, device, with_lse=True)
        backward.expected().check(backward.in_use(backward.run(deterministic=deterministic)))
