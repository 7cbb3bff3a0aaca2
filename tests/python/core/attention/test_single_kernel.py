"""One sequence with at most 16 query rows for each KV head, which has a GPU kernel of its own."""

from dataclasses import replace

import pytest
import torch

from support.cases import Call, Case
from support.traffic import replayable

BASE = Case(((2, 1500),), (16, 2), (128, 128), keys=16, causal=True)
OPTIONS = {
    "window": {"window": (127, 1), "causal": False},
    "narrow-window": {"window": (0, 0)},
    "chunk": {"chunk": 515},
    "chunk-between-rows": {"chunk": 1499},
    "softcap": {"softcap": 5.0, "scale": 0.3},
    "negative-scale": {"scale": -0.1},
    "zero-scale": {"scale": 0.0},
    "sinks": {"sinks": "float32"},
    "left-pad": {"left_pad": 77, "batch_idx": True},
    "dense-padding": {"heads": (8, 2), "queries": "dense", "spare": 2},
    "packed-padding": {"heads": (4, 2), "keys": "packed", "spare": 1},
    "no-queries": {"lengths": ((0, 300),), "heads": (4, 2), "spare": 1},
    "halves": {"strides": "halves"},
    "head-major": {"strides": "head_major"},
    "gaps": {"strides": "gaps"},
    "margin": {"sm_margin": 125},
    "one-sm": {"sm_margin": 131},
}


def check_on_single_kernel(case, device, dtype=torch.bfloat16):
    call = Call(case, device, dtype)
    if device == "cuda":
        assert "one sequence" in call.describe()
    call.check()
    return call


@pytest.mark.parametrize("keys", ["packed", "dense", 1, 12, 512])
@pytest.mark.parametrize("widths", [(64, 64), (48, 16), (8, 128), (72, 40), (128, 128)], ids=str)
def test_widths_and_layouts(device, widths, keys):
    check_on_single_kernel(replace(BASE, widths=widths, keys=keys), device)


@pytest.mark.parametrize("width", [64, 128])
def test_types(device, dtype, width):
    check_on_single_kernel(replace(BASE, widths=(width, width)), device, dtype)


@pytest.mark.parametrize("option", OPTIONS)
def test_options(device, option):
    check_on_single_kernel(replace(BASE, **OPTIONS[option]), device)


@pytest.mark.parametrize("keys", [0, 1, 15, 16, 17, 128, 129, 2049, 20_000])
@pytest.mark.parametrize("sinks", [None, "as_q"])
def test_lengths(device, keys, sinks):
    check_on_single_kernel(replace(BASE, lengths=((2, keys),), sinks=sinks), device)


@pytest.mark.parametrize(
    ("queries", "heads"),
    [(1, (1, 1)), (1, (16, 1)), (1, (28, 4)), (5, (9, 3)), (16, (2, 2)), (1, (140, 140))],
    ids=str,
)
def test_rows_and_heads(device, queries, heads):
    check_on_single_kernel(replace(BASE, lengths=((queries, 700),), heads=heads), device)


def test_a_graph_follows_the_length(device):
    call = Call(replace(BASE, lengths=((1, 5000),)), device)
    replay = replayable(call.run, device)
    for keys in 5000, 1, 0, 4097, 130:
        call.arguments["seqused_k"].fill_(keys)
        q, k, v = call.values
        case = replace(call.case, lengths=((1, keys),))
        expected = Call(case, device, values=[q, k[:keys], v[:keys]]).check()[0]
        assert torch.equal(replay(), expected)
