"""Many rows of few heads, whose neighbours a GPU takes through the union of their lists."""

import math

import pytest
import torch

import pagewarp
from support.memory import int32, poison_free_memory, randn, same_bits
from support.records import FORMS
from support.sparse_cases import Keys, SparseCall
from support.traffic import replayable

pytestmark = pytest.mark.gpu


def counts_for(rows, *counts):
    return [counts[row % len(counts)] for row in range(rows)]


@pytest.mark.parametrize(("form", "width"), FORMS)
@pytest.mark.parametrize(("rows", "heads"), [(513, 32), (531, 16), (1029, 8), (1100, 3), (600, 20)])
def test_neighbours_share_some_keys(form, width, rows, heads):
    keys = Keys(counts_for(rows, 200, 0, 1, 150, 97, 64, 0), pages=8, unused="anywhere")
    window = Keys(counts_for(rows, 0, 40, 3), top=40, pages=30, page_size=2, unused="counts")
    call = SparseCall(
        "cuda", keys, window, form=form, width=width, heads=heads, sinks=torch.float32,
        strides="gaps",
    )  # fmt: skip
    poison_free_memory("cuda")
    call.check()


@pytest.mark.parametrize(("rows", "heads", "top"), [(1025, 8, 2048), (540, 16, 8192)])
def test_the_longest_unions(rows, heads, top):
    """The first tile's lists fill the hash table as far as it goes."""
    keys = Keys([top] * 8 + counts_for(rows - 16, 3, 0) + [top] * 8, top=top, pages=1000)
    call = SparseCall("cuda", keys, heads=heads)
    call.check()
    call.arguments["sm_margin"] = 120
    call.check()


def test_a_slot_that_repeats_counts_each_time():
    cache = torch.tensor([0.0, 4.0], device="cuda").bfloat16()[None, :, None].repeat(1, 1, 512)
    lists = [[1, 0, 1, 1], [1, 0, -1, -1], [0, -1, 0, -1], [-1, -1, -1, 1]]
    lists += [[1, 0, -1, -1]] * 4
    out = pagewarp.sparse_attention(cache.new_zeros(512, 16, 512), cache, int32(lists * 64, "cuda"))
    assert (out == out.new_tensor([3, 2, 0, 4, 2, 2, 2, 2] * 64)[:, None, None]).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("width", [512, 576])
@pytest.mark.parametrize(("column", "value"), [(0, math.nan), (300, math.inf), (-1, math.nan)])
def test_a_wild_key_reaches_only_the_rows_that_select_it(width, column, value):
    call = SparseCall("cuda", Keys([100] * 520), width=width)
    clean = call.run()
    call.arguments["cache"][0, 7, column] = value
    out, selects = call.run(), (call.arguments["slots"] == 7).any(1)
    assert out[selects].isnan().flatten(1).any(1).all()
    assert same_bits(out[~selects], clean[~selects])


def test_a_wild_query_reaches_no_other_row():
    call = SparseCall("cuda", Keys([100] * 520))
    clean = call.run()
    call.arguments["q"][::2, 0] = math.nan
    out = call.run()
    assert out[::2, 0].isnan().all()
    assert same_bits(out[1::2], clean[1::2])
    assert same_bits(out[:, 1:], clean[:, 1:])


def test_a_graph_replays_with_other_lists():
    q, cache = randn(512, 16, 576, device="cuda"), randn(9, 64, 576, device="cuda", seed=1)
    slots = torch.zeros(512, 70, dtype=torch.int32, device="cuda")
    replay = replayable(lambda: pagewarp.sparse_attention(q, cache, slots), "cuda")
    for _ in range(3):
        slots.copy_(torch.rand(512, 600, device="cuda").argsort()[:, :70])
        assert same_bits(replay(), pagewarp.sparse_attention(q, cache, slots))


def test_batch_invariance_keeps_the_lists_apart():
    call = SparseCall("cuda", Keys([200] * 520))
    last = {name: call.arguments[name][-1:] for name in ("q", "slots")}
    assert same_bits(call.run(**last, batch_invariant=True), call.run(batch_invariant=True)[-1:])
