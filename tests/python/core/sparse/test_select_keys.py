"""The indexer's scores and its exact top-k."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pagewarp
from support.memory import FP8, int32, poison_free_memory, randn
from support.records import latent_cache, slots_of
from support.reference import expect
from support.selections import Selection, select_by_scale
from support.traffic import replayable

STEPS = {
    "decode": ((1, 700), (1, 1), (1, 0), (1, 64), (1, 65), (1, 129)),
    "speculative": ((3, 500), (3, 66), (3, 2)),
    "prefill": ((150, 150), (0, 9), (40, 333)),
}


def as_set(row):
    return {*row.tolist()} - {-1}


@pytest.mark.parametrize("exact", [False, True], ids=["random", "ties"])
@pytest.mark.parametrize("step", STEPS)
def test_steps(device, step, exact):
    Selection(device, STEPS[step], 64, exact=exact, spare=2).check()


@pytest.mark.parametrize("heads", [1, 4, 17, 64, 256])
def test_any_number_of_heads(device, heads):
    Selection(device, STEPS["speculative"], 50, heads=heads, exact=True).check()


@pytest.mark.parametrize("page_size", [4, 16, 100, 256])
def test_page_sizes_and_strides(device, page_size):
    Selection(device, STEPS["decode"], 32, page_size=page_size, gap=576).check()


@pytest.mark.parametrize("top", [1, 2048, 8192])
def test_sizes_of_the_selection(device, top):
    Selection(device, ((2, 20000), (3, top + 1)), top, heads=4, exact=True).check()


@pytest.mark.parametrize("rows", [1, 20, 40, 140])
def test_long_rows_in_batches_of_any_size(device, rows):
    """On a GPU they take clusters of 8, 4, 2 and 1 CTAs, which must list a row's keys alike."""
    call = Selection(
        device, ((1, 40000), *[(1, 600 + 37 * n) for n in range(rows - 1)]), 512, heads=8
    )
    first = {name: call.arguments[name][:1] for name in ("q", "weights", "seqused_k")}
    alone = call.run(**first, cu_seqlens_q=int32([0, 1], device), return_positions=True)
    assert torch.equal(call.check()[:1], alone.cpu())
    assert torch.equal(call.run(sm_margin=100), call.run())


@pytest.mark.parametrize(("rows", "columns"), [(2100, 8), (150, 2**14)])
def test_rows_in_several_passes(device, rows, columns):
    """On a GPU, for their number and for the page table's width."""
    call = Selection(
        device, ((rows // 3, 300), (3, 200), (rows - rows // 3, 400)), 16, heads=3, exact=True
    )
    table = call.arguments["page_table"]
    call.arguments["page_table"] = torch.nn.functional.pad(table, (0, columns), value=-1)
    call.check()


@pytest.mark.gpu
def test_the_workspace_for_8192_rows_over_a_million_keys():
    call = Selection("cuda", ((8192, 8192),), 2048, heads=1, exact=True)
    table = torch.arange(2**14, device="cuda").remainder(128).int()[None]
    table = call.arguments["page_table"][0][table]  # The same 8192 keys, again and again.
    out = table.new_empty(8192, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call.run(page_table=table, seqused_k=int32([2**20], "cuda"), return_positions=True, out=out)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20
    best = call.scores(8191).repeat(128).sort(descending=True, stable=True).indices[:2048]
    assert as_set(out[-1]) == as_set(best)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_bad_offsets_lengths_and_pages_stay_within_the_tensors():
    call = Selection("cuda", ((5, 700), (3, 900)), 64)
    table = call.arguments["page_table"]
    for changes in (
        {"cu_seqlens_q": int32([7, -3, 2**31 - 1], "cuda")},
        {"cu_seqlens_q": int32([0, 8, 3], "cuda")},
        {"seqused_k": int32([2**31 - 1, -(2**31)], "cuda")},
        {"page_table": torch.full_like(table, 2**31 - 1)},
        {"cache": call.arguments["cache"][:0]},
    ):
        poison_free_memory("cuda")
        positions = call.run(**changes, return_positions=True)
        assert ((positions >= -1) & (positions < 64 * table.shape[1])).all()


def test_a_graph_replays_with_other_lengths(device):
    call = Selection(device, ((2, 9000), (1, 5000)), 128)
    replay = replayable(call.run, device)
    for lengths in [9000, 5000], [100, 4097], [0, 1]:
        call.arguments["seqused_k"].copy_(int32(lengths, device))
        assert torch.equal(replay(), call.run())


def test_a_length_for_each_row(device):
    """In DeepSeek-V4, the query at position p sees (p + 1) // 4 compressed keys."""
    call = Selection(device, ((9, 2), (6, 100), (3, 50)), 16, exact=True)
    call.pass_row_lengths([(p + 1) // 4 for p in (*range(9), *range(394, 400))] + [50, -3, 17])
    call.check()


def test_rows_outside_the_offsets_have_any_length(device):
    call = Selection(device, ((2, 100),), 16, spare=1)
    lengths = int32([2**31 - 1, 99, 100, 2**31 - 1], device)
    assert torch.equal(call.run(seqused_k=None, row_lengths=lengths), call.run())


def test_dense_queries(device):
    call = Selection(device, STEPS["speculative"], 64)
    dense = {name: call.arguments[name].unflatten(0, (3, 3)) for name in ("q", "weights")}
    dense["cu_seqlens_q"] = None
    expected = call.run().view(3, 3, 64)
    assert torch.equal(call.run(**dense), expected)
    lengths = int32([keys for _, keys in call.rows], device).view(3, 3).T.contiguous().T
    assert torch.equal(call.run(**dense, seqused_k=None, row_lengths=lengths), expected)


@pytest.mark.parametrize("order", ["shuffled", "rising", "falling"])
@pytest.mark.parametrize("first", [3.0, -3.0, 0.0])
def test_crowded_scores(device, first, order):
    """Consecutive float32 values, which a histogram of their leading bits cannot tell apart."""
    scores = (torch.tensor(first).view(torch.int32) + torch.arange(50000).int()).view(torch.float32)
    shuffled = scores[torch.randperm(50000, generator=torch.Generator().manual_seed(0))]
    scores = {"shuffled": shuffled, "rising": scores, "falling": scores.flip(0)}[order]
    assert as_set(select_by_scale(scores, 256, device)[0]) == as_set(scores.topk(256).indices)


def test_ties_go_to_the_earlier_key_in_any_batch(device):
    first = select_by_scale(torch.ones(5000), 64, device)
    assert as_set(first[0]) == {*range(64)}
    for rows in range(1, 21):
        assert (select_by_scale(torch.ones(5000), 64, device, rows=rows) == first).all()


def test_fewer_keys_than_top(device):
    (row,) = select_by_scale(torch.ones(10), 64, device).tolist()
    assert (sorted(row[:10]), row[10:]) == ([*range(10)], [-1] * 54)


@pytest.mark.parametrize("top", range(1, 9))
def test_the_order_of_special_scores(device, top):
    scores = torch.tensor([math.nan, -0.0, -math.inf, 0.0, -math.nan, math.inf, -1e-30, -0.0])
    assert as_set(select_by_scale(scores, top, device)[0]) == {*[5, 1, 3, 7, 6, 2, 0, 4][:top]}


def test_a_cache_that_was_never_written(device):
    """Engines warm up on such a cache."""
    call = Selection(device, ((2, 3000),), 64)
    cache = call.arguments["cache"]
    noise = torch.randint(256, cache.shape, generator=torch.Generator().manual_seed(0)).to(cache)
    for contents in noise, torch.full_like(noise, 0xFF):
        for row in call.run(cache=contents, return_positions=True):
            assert len(as_set(row) & {*range(3000)}) == 64


def test_nothing_to_select(device):
    assert Selection(device, (), 8).run().shape == (0, 8)
    assert (Selection(device, (), 8, spare=2).run() == -1).all()
    call = Selection(device, ((2, 0), (1, 0)), 8)
    assert (
        call.run(seqused_k=int32([0, -5], device), cache=call.arguments["cache"][:0]) == -1
    ).all()


def test_pages_past_32_bits(device):
    call = Selection(device, ((1, 100),), 8)
    cache = call.arguments["cache"]
    far = cache.new_empty_strided(cache.shape, (2**31 + 16, 132, 1)).copy_(cache)
    assert torch.equal(call.run(cache=far), call.run())


def test_a_cache_typed_as_fp8(device):
    call = Selection(device, STEPS["decode"], 8)
    assert torch.equal(call.run(cache=call.arguments["cache"].view(FP8)), call.run())


def test_the_slots_serve_sparse_attention(device):
    call = Selection(device, ((2, 300),), 40, exact=True)
    best = [call.scores(row).sort(descending=True, stable=True).indices[:40] for row in range(2)]
    slots = slots_of(call.arguments["page_table"][0].cpu(), torch.stack(best), 64)
    cache, keys = latent_cache("ds-v3.2", 576, len(call.arguments["cache"]), 64, slots, device)
    q = randn(2, 8, 576, device=device)
    out = pagewarp.sparse_attention(q, cache, call.run(), cache_format="ds-v3.2")
    for row, k in enumerate(keys[slots][:, :, None]):
        expect(q[row, None].double(), k, k[..., :512], dtype=q.dtype).check(out[row, None])


@given(
    lengths=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 600)), min_size=1, max_size=4),
    top=st.integers(1, 300),
    heads=st.integers(1, 70),
    page_size=st.sampled_from([4, 12, 64]),
    exact=st.booleans(),
    spare=st.integers(0, 2),
)
def test_random_calls(device, lengths, top, **options):
    Selection(device, lengths, top, **options).check()
