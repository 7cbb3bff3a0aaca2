"""Calls with at most 16 query rows for each KV head, which have a GPU kernel of their own."""

from dataclasses import replace

import pytest
import torch

from support.cases import Call, Case, check
from support.memory import int32
from support.traffic import padded

LENGTHS = ((2, 1500), (1, 700), (0, 9), (2, 0), (2, 1031))
BASE = Case(LENGTHS, (16, 2), (128, 128), keys=16, causal=True, max_seqlen_q=2)
CACHES = {
    "16-bit": {},
    "fp8": {"fp8": "cache", "descales": "entries"},
    "fp8-q": {"fp8": "all", "descales": "heads"},
}
OPTIONS = {
    "window": {"window": (127, 1), "causal": False},
    "chunk": {"chunk": 515},
    "softcap": {"softcap": 5.0, "scale": 0.3},
    "negative-scale": {"scale": -0.1},
    "zero-scale": {"scale": 0.0},
    "sinks": {"sinks": "float32"},
    "left-pad": {"left_pad": 77, "batch_idx": True},
    "tree": {"tree": True, "tree_keys": 64},
    "padding": {"heads": (8, 2), "queries": "dense", "spare": 2},
    "prefix": {"shared_prefix_len": 640, "descales": None},
    "halves": {"strides": "halves"},
    "head-major": {"strides": "head_major"},
    "margin": {"sm_margin": 125},
}


def check_on_decode_kernel(case, device, dtype=torch.bfloat16, values=None):
    call = Call(case, device, dtype, values=values)
    if device == "cuda":
        assert "tiles of 16 x" in call.describe()
    call.check()


@pytest.mark.parametrize("keys", ["packed", 1, 8, 512])
@pytest.mark.parametrize("widths", [(64, 64), (48, 16), (128, 128), (256, 256), (192, 80)], ids=str)
@pytest.mark.parametrize("cache", CACHES)
def test_every_kernel_and_load_path(device, cache, widths, keys):
    check_on_decode_kernel(replace(BASE, widths=widths, keys=keys, **CACHES[cache]), device)


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("cache", ["16-bit", "fp8"])
def test_float16(device, cache, width):
    case = replace(BASE, widths=(width, width), **CACHES[cache])
    check_on_decode_kernel(case, device, torch.float16)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("cache", CACHES)
def test_options(device, cache, option):
    check_on_decode_kernel(replace(BASE, **CACHES[cache] | OPTIONS[option]), device)


@pytest.mark.parametrize("group", [1, 3, 7, 8, 9, 16])
def test_group_sizes(device, group):
    lengths = ((1, 1500), (1, 130), (1, 2000))
    check_on_decode_kernel(Case(lengths, (2 * group, 2), (72, 40), keys=16), device)


@pytest.mark.parametrize("batch", [254, 255, 600])
def test_more_sequences_than_threads(device, batch):
    lengths = tuple((1, 40 + 7 * n % 200) for n in range(batch))
    check_on_decode_kernel(Case(lengths, (4, 1), keys=16), device)


def test_a_hint_that_hides_a_prompt(device):
    check_on_decode_kernel(replace(BASE, lengths=((1, 300), (37, 400), (2, 90))), device)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**-20, 2.0**17, 2.0**60])
def test_bfloat16_queries_outside_float16_over_an_fp8_cache(device, size):
    """Every other head is of that size, and the scale suits the larger ones."""
    case = replace(BASE, fp8="cache", scale=0.09 / max(size, 1))
    q, k, v = case.draw(device, torch.bfloat16)
    q[:, ::2] *= size
    check_on_decode_kernel(case, device, values=(q, k, v))
    tiny = replace(case, scale=0.09 / size)
    q[:, 1::2] = 0
    check_on_decode_kernel(tiny, device, values=(q, k, v))


@pytest.mark.memcheck
@pytest.mark.parametrize(("widths", "keys"), [((48, 16), 16), ((128, 128), 1), ((208, 256), 8)])
@pytest.mark.parametrize("cache", CACHES)
def test_unguarded(device, cache, widths, keys):
    check(replace(BASE, widths=widths, keys=keys, guard=0, **CACHES[cache]), device)


@pytest.mark.memcheck
@pytest.mark.parametrize("sinks", [None, "float32"])
@pytest.mark.parametrize(("empty", "spare_rows"), [(4500, 0), (3, 300)])
def test_a_graphs_padding(device, empty, spare_rows, sinks):
    """More empty sequences than the CTAs' lanes look at, or more spare rows than there are CTAs."""
    call = Call(replace(BASE, lengths=((1, 70), (1, 300)), sinks=sinks, max_seqlen_q=1), device)
    given, rows = call.arguments, 2 + empty + spare_rows
    out, lse = call.run(
        q=padded(given["q"], rows, torch.nan),
        cu_seqlens_q=int32(range(3 + empty), device),
        seqused_k=padded(given["seqused_k"], 2 + empty, 0),
        page_table=padded(given["page_table"], 2 + empty, -1),
        out=given["q"].new_full((rows, *given["q"].shape[1:]), torch.nan),
        return_lse=True,
    )
    call.check_results(out[:2], lse[:, :2])
    assert not out[2:].any()
    assert (lse[:, 2:] == (given["sinks"][:, None] if sinks else -torch.inf)).all()


@pytest.mark.gpu
def test_a_chunk_among_empty_sequences_is_not_taken_for_decoding():
    call = Call(replace(BASE, lengths=((40, 500), *[(0, 0)] * 60), max_seqlen_q=40), "cuda")
    assert "prefill" in call.describe()
    call.check()
