"""Latent attention (MLA), where the values are also most of each key."""

import pytest
import torch

from support.cases import Call, check
from support.memory import same_bits
from support.model_cases import DECODE, MIXED, case_of

FORMS = ["native", "slices", "separate"]


@pytest.mark.parametrize("form", ["native", "separate"])
@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("heads", [16, 20, 64, 128])
def test_decoding(device, heads, rows, form):
    lengths = tuple((rows, keys) for keys in (300, 3, 0, 129))
    check(
        case_of("latent", lengths, heads=(heads, 1), keys=64, queries="dense", latent=form), device
    )


# On 8 SMs each of these sequences gets one, unless the last is long or there are more of them.
LIKE = (1, 700), (1, 641), (0, 90), (1, 0), (2, 690), (1, 660), (1, 650)
WHOLE = {
    "like": {"lengths": LIKE},
    "one-long": {"lengths": (*LIKE, (1, 3000))},
    "too-many": {"lengths": LIKE * 2},
    "padded": {"lengths": LIKE, "queries": "dense", "spare": 3},
    "wrong-hint": {"lengths": (*LIKE, (5, 300))},
    "window": {"lengths": (*LIKE, (1, 3000)), "window": (600, 0), "left_pad": 21},
    "two-kv-heads": {"lengths": LIKE[:4], "heads": (64, 2)},
    "all-sms": {"lengths": tuple((1, 500 + n) for n in range(96)), "sm_margin": 0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WHOLE)
def test_sequences_of_like_lengths(name):
    options = {"heads": (32, 1), "keys": 64, "max_seqlen_q": 2, "sm_margin": 124} | WHOLE[name]
    check(case_of("latent", **options), "cuda")


@pytest.mark.parametrize("form", ["slices", "separate"])
@pytest.mark.parametrize("keys", [1, 16, 64, 100, "dense", "packed"])
def test_layouts(device, keys, form):
    lengths = *DECODE, (2, 65), (9, 200)
    check(case_of("latent", lengths, keys=keys, latent=form, spare=1), device, torch.float16)


@pytest.mark.parametrize(
    ("heads", "chunk", "page"), [(16, 70, 64), (16, 70, 1), (20, 33, 100), (128, 9, 16)]
)
def test_chunked_prefill(device, heads, chunk, page):
    lengths = (chunk, 400), (1, 130), (chunk - 2, chunk - 2)
    check(case_of("latent", lengths, heads=(heads, 1), keys=page), device)


@pytest.mark.parametrize("page", [16, 3])
@pytest.mark.parametrize(
    ("widths", "form"),
    [
        ((320, 256), "separate"),
        ((320, 256), "native"),
        ((288, 256), "slices"),
        ((272, 264), "native"),
        ((128, 64), "separate"),
        ((16, 8), "slices"),
    ],
    ids=str,
)
def test_other_widths_and_two_kv_heads(device, widths, form, page):
    check(case_of("latent", MIXED, heads=(6, 2), widths=widths, latent=form, keys=page), device)


@pytest.mark.parametrize(
    "layout",
    [{"strides": "gaps"}, {"left_pad": 21, "batch_idx": True}, {"causal": False, "scale": -0.05}],
    ids=["gaps", "left-pad", "not-causal"],
)
def test_options(device, dtype, layout):
    check(case_of("latent", ((1, 300), (5, 140)), **layout), device, dtype)


def test_the_forms_give_the_same_bits(device):
    native, *others = (Call(case_of("latent", DECODE, latent=f), device).run() for f in FORMS)
    assert all(same_bits(native, other) for other in others)


def test_a_prefix_whose_states_leave_no_room_to_split_a_chunk(device):
    lengths = ((1, 130),) * 92 + ((2, 6000),)
    check(case_of("latent", lengths, heads=(128, 1), shared_prefix_len=128), device)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("descales", [None, "tensor", "entries"])
@pytest.mark.parametrize("query_type", [torch.bfloat16, torch.float16], ids=str)
def test_an_fp8_cache(device, form, descales, query_type):
    """The descales of `k` and `v` differ, so it shows which of them the first columns take."""
    lengths = *DECODE, (9, 200)
    check(
        case_of("latent", lengths, latent=form, fp8="cache", descales=descales), device, query_type
    )


def test_an_fp8_cache_of_other_widths_and_two_kv_heads(device):
    options = {"heads": (6, 2), "widths": (272, 256), "fp8": "cache", "descales": "heads"}
    check(case_of("latent", MIXED, keys=3, strides="gaps", **options), device)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, "cache"])
@pytest.mark.parametrize(
    ("lengths", "heads"),
    [
        ([(1, 4096)], 16),
        ([(1, 9000), (1, 70), (2, 5000)], 20),
        ([(1, 3000)] * 3, 128),
        ([(1, 1600)] * 67, 128),
        (MIXED, 128),
    ],
    ids=["one", "few", "few-wide", "one-past-a-round", "mixed-wide"],
)
def test_batches_that_fill_the_gpu_unevenly(lengths, heads, fp8):
    check(case_of("latent", tuple(lengths), heads=(heads, 1), fp8=fp8), "cuda")
