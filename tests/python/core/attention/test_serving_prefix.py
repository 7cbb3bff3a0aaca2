"""`shared_prefix_len`: the first keys of a batch are attended to once, by all its rows together."""

from dataclasses import replace

import pytest
import torch

import pagewarp
from support.cases import KERNEL_WIDTHS, Call, Case, check
from support.memory import same_bits

PREFIX = 1003  # A multiple of no page or block.
DECODING = ((1, 1004), (1, 1300), (1, 2900), (1, 1024))
BASE = Case(DECODING, (8, 2), keys=16, causal=True, shared_prefix_len=PREFIX)

CASES = {
    "empty-first-row": {"lengths": ((1, 0), (0, 2000), *DECODING)},
    "padded": {"spare": 3, "batch_idx": True},
    # The second is longer than the prefix's whole blocks, which does not make it a sharer.
    "short-sequences": {"lengths": ((1, 40), (1, 1000), *DECODING)},
    "queries-inside": {"lengths": ((40, 1030), (3, 1005), (3, 1006), *DECODING)},
    "no-sharer": {"lengths": ((1, 500), (2, 1004))},
    "one-sequence": {"lengths": ((1, 1500),)},
    "dense": {"lengths": ((3, 1100), (1, 1500), (2, 2000)), "queries": "dense", "strides": "gaps"},
    "head-major": {"lengths": ((4, 1100),) * 3, "queries": "dense", "strides": "head_major"},
    "dense-run": {"lengths": ((20, 1100),) * 3, "queries": "dense"},
    "dense-gaps": {"lengths": DECODING * 9, "queries": "dense", "strides": "gaps"},
    "mixed": {"lengths": ((130, 1200), *DECODING, (60, 5500))},
    "wrong-hint": {"lengths": ((130, 1200), *DECODING), "max_seqlen_q": 1},
    "not-causal": {"lengths": ((5, 1100), (40, 1300)), "causal": False},
    "window": {"window": (500, 0)},
    "chunk": {"chunk": 768},
    "sinks": {"sinks": "float32", "spare": 1},
    "softcap": {"softcap": 5.0, "scale": -0.3},
    "less-than-a-block": {"shared_prefix_len": 50},
    "less-than-a-page": {"keys": 256, "shared_prefix_len": 200},
    "few-workers": {"sm_margin": 111},
}


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", CASES)
def test_a_shared_prefix(device, name, width):
    check(replace(BASE, widths=(width, width), **CASES[name]), device)


@pytest.mark.parametrize("page", [3, 16])
@pytest.mark.parametrize("widths", KERNEL_WIDTHS, ids=str)
def test_every_kernel(device, widths, page):
    check(replace(BASE, widths=widths, keys=page), device, torch.float16)


@pytest.mark.parametrize(
    ("tokens", "width", "queries"), [(1, 64, "dense"), (1, 128, "packed"), (8, 128, "dense")]
)
def test_a_prefix_under_many_tiles(device, tokens, width, queries):
    """The prefix's tiles are queued and split, and go to clusters if they are many or even."""
    batch, keys = (70, 7680) if device == "cuda" else (25, 3200)
    lengths = tuple((tokens, keys + 10 + 5 * n) for n in range(batch))
    case = Case(lengths, (4, 1), (width, width), queries, 16, causal=True, shared_prefix_len=keys)
    call = Call(case, device)
    call.check()
    if device == "cuda":
        assert "shared prefix" in call.describe()
        assert ("multicast" in call.describe()) == (tokens == 8 or width == 64)


@pytest.mark.gpu
def test_only_the_first_sharers_pages_are_read(monkeypatch):
    monkeypatch.delenv("PAGEWARP_VALIDATE", raising=False)
    call = Call(replace(BASE, shared_prefix_len=1000), "cuda")
    table = call.arguments["page_table"].clone()
    table[1:, : 896 // 16] = -1
    assert same_bits(call.run(page_table=table), call.run())


@pytest.mark.gpu
def test_a_prefix_that_saves_too_few_reads_is_ignored():
    call = Call(BASE.worth_sharing(), "cuda")
    call.arguments["shared_prefix_len"] = 900
    assert "shared prefix" not in call.describe()
    assert same_bits(call.run(), call.run(shared_prefix_len=0))


def test_validation_names_a_page_that_is_not_shared(device):
    call = Call(BASE, device)
    table = call.arguments["page_table"].clone()
    table[2, 61] = table[2, 62]
    with pytest.raises(ValueError, match=r"^page_table\[2, 61\] .* shared_prefix_len is 1003"):
        call.run(page_table=table, validate=True)


def test_a_plan_made_without_the_prefix_still_serves(device):
    call = Call(BASE, device)
    plan = pagewarp.plan(call.arguments["seqused_k"], group_size=4)
    assert same_bits(call.run(plan=plan), call.run())


def test_a_prefix_changes_no_invariant_bit(device):
    call = Call(replace(BASE, batch_invariant=True), device)
    assert same_bits(call.run(), call.run(shared_prefix_len=0))
