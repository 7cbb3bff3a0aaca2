"""Latent attention over lists of slots, in every format of the cache."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pagewarp
from support.memory import FP8, int32, poison_free_memory, randn, same_bits
from support.records import FORMS, latent_cache
from support.reference import as_rows, expect
from support.sparse_cases import NO_KEYS, Keys, SparseCall
from support.traffic import replayable

ROWS = 200, 97, 0, 1, 96, 193
each_form = pytest.mark.parametrize(("form", "width"), FORMS)


@each_form
@pytest.mark.parametrize("unused", ["last", "anywhere", "counts"])
def test_formats(device, form, width, unused):
    SparseCall(device, Keys(ROWS, unused=unused), form=form, width=width).check()


@each_form
@pytest.mark.parametrize("unused", ["last", "anywhere", "counts"])
def test_float32_on_the_cpu(form, width, unused):
    SparseCall(
        "cpu", Keys(ROWS, unused=unused), form=form, width=width, dtype=torch.float32
    ).check()


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "width"), [(None, 576), ("ds-v3.2", 576), ("ds-v4", 512)])
@pytest.mark.parametrize(
    ("rows", "heads"), [(1, 16), (3, 128), (30, 8), (75, 16), (70, 72), (280, 4)]
)
def test_long_lists_are_shared_among_ctas(form, width, rows, heads):
    """The last wave is cut evenly, as in stream-K, or not at all. Some shares hold no key."""
    selected = [(2048, 1999, 70, 0, 1024)[row % 5] for row in range(rows)]
    keys, window = Keys(selected, top=2048, pages=40), Keys([100] * rows, top=128, unused="counts")
    call = SparseCall(
        "cuda", keys, window, form=form, width=width, heads=heads, sinks=torch.float32
    )
    poison_free_memory("cuda")
    call.check()
    call.arguments["sm_margin"] = 125
    call.check()


@pytest.mark.parametrize("growth", [-4.0, 4.0, 1000.0])
def test_scores_that_keep_rising_or_falling(device, growth):
    """A block whose scores lie far above those before it rescales every column of the output."""
    cache = randn(6, 64, 576, device=device)
    cache[..., -1] = growth * torch.arange(6, device=device)[:, None]
    q = randn(1, 20, 576, device=device, seed=1) / 8
    q[..., -1] = torch.arange(20, device=device) % 4
    k = cache.view(384, 1, 576)
    slots = int32([range(384)], device)
    out, lse = pagewarp.sparse_attention(
        q, cache, slots, scale=1.0, batch_invariant=True, return_lse=True
    )
    expect(q, k, k[..., :512], scale=1.0).check(*as_rows(out, lse))


@each_form
def test_a_graph_replays_with_other_lists(device, form, width):
    call = SparseCall(
        device, Keys((600, 300), top=640, pages=12, unused="counts"), form=form, width=width
    )
    replay = replayable(call.run, device)
    for counts in [600, 300], [1, 0], [65, 299]:
        call.arguments["counts"].copy_(int32(counts, device))
        assert same_bits(replay(), call.run())


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [1, 8, 20, 64, 97, 128])
def test_any_number_of_heads(device, heads):
    SparseCall(device, Keys((130, 5)), form="ds-v3.2", heads=heads, sinks=torch.float32).check()


@each_form
@pytest.mark.parametrize("page_size", [1, 2, 7, 256])
def test_page_sizes_and_strides(device, form, width, page_size):
    keys = Keys((100, 33), pages=300 // page_size, page_size=page_size)
    SparseCall(device, keys, form=form, width=width, strides="gaps").check()


@each_form
@pytest.mark.parametrize("sinks", [None, torch.float32, torch.bfloat16], ids=str)
def test_a_second_cache_shares_the_softmax(device, form, width, sinks):
    window = Keys((128, 96, 0, 0, 5), top=128)
    compressed = Keys((150, 1, 40, 0, 0), pages=90, page_size=2, unused="counts")
    SparseCall(device, window, compressed, form=form, width=width, sinks=sinks, scale=0.07).check()


@pytest.mark.parametrize("form", [None, "ds-v3.2"])
def test_queries_in_two_parts(device, form):
    call = SparseCall(device, Keys(ROWS), form=form)
    latent, rotary = call.arguments["q"].split((512, 64), -1)
    head_major = latent.transpose(0, 1).contiguous().transpose(0, 1)  # As the engines have it.
    assert same_bits(call.run(qv=head_major, q=rotary.clone()), call.check()[0])


def test_records_may_be_typed_as_fp8(device):
    call = SparseCall(device, Keys(ROWS), form="ds-v3.2")
    assert same_bits(call.run(cache=call.arguments["cache"].view(FP8)), call.run())


def test_all_keys_give_dense_attention_in_float32():
    q, cache = randn(3, 16, 576, device="cpu"), randn(4, 64, 576, device="cpu", seed=1)
    k = cache.float().view(1, 256, 1, 576)
    dense = pagewarp.attention(q.float()[None], k, k[..., :512])[0]
    slots = int32(range(256), "cpu").expand(3, 256)
    torch.testing.assert_close(pagewarp.sparse_attention(q.float(), cache.float(), slots), dense)


@each_form
def test_a_list_that_starts_with_unused_entries(device, form, width):
    cache, keys = latent_cache(form, width, 1, 4, torch.tensor([2]), device)
    slots = int32([[-1] * 128 + [2], [-1] * 129], device)
    out, lse = pagewarp.sparse_attention(
        randn(2, 3, width, device=device), cache, slots, cache_format=form, return_lse=True
    )
    assert torch.equal(out[0], keys[2, :512].bfloat16().expand(3, 512))
    assert not out[1].any()
    assert (lse[:, 1] == -math.inf).all()


@pytest.mark.memcheck
@each_form
def test_an_entry_outside_the_cache_is_not_followed(device, form, width):
    """NaN lies on both sides of the cache."""
    cache, _ = latent_cache(form, width, 1, 2, torch.arange(2), device)
    q = randn(1, 4, width, device=device)
    wild, clean = (
        pagewarp.sparse_attention(q, cache, int32([row], device), cache_format=form)
        for row in ([0, 2, *NO_KEYS, 1, 3], [0, 1])
    )
    assert clean.isfinite().all()
    assert same_bits(wild, clean)


def test_a_slot_that_repeats_counts_each_time(device):
    cache = torch.tensor([0.0, 4.0], device=device).bfloat16()[None, :, None].repeat(1, 1, 512)
    out, lse = pagewarp.sparse_attention(
        cache.new_zeros(1, 1, 512), cache, int32([[1, 0, 1, 1]], device), return_lse=True
    )
    assert (out == 3).all()
    assert lse.item() == pytest.approx(math.log(4))


def test_a_count_is_brought_within_the_list(device):
    call = SparseCall(device, Keys((200, 0, 0)))
    slots = call.arguments["slots"][:1].expand(3, 200)
    counts = int32([2**31 - 1, -1, -(2**31)], device)
    assert same_bits(call.run(slots=slots, counts=counts), call.run())


def test_nan_in_a_selected_key_reaches_only_the_rows_that_select_it(device):
    call = SparseCall(device, Keys((50, 50, 50)))
    clean = call.run()
    call.arguments["slots"][1, 70] = 0
    out = call.run()
    assert out[1].isnan().all()
    assert same_bits(out[::2], clean[::2])


@each_form
def test_nothing_to_attend_to(device, form, width):
    options = {"form": form, "width": width, "sinks": torch.float32}
    SparseCall(device, Keys((0, 0), top=0), **options).check()
    SparseCall(device, Keys((0, 0), pages=0, unused="anywhere"), **options).check()
    out, lse = SparseCall(device, Keys(()), **options).run(return_lse=True)
    assert (out.shape, lse.shape) == ((0, 16, 512), (16, 0))


@each_form
def test_pages_past_32_bits(device, form, width):
    call = SparseCall(device, Keys((100,), pages=2), form=form, width=width)
    cache = call.arguments["cache"]
    strides = 2**32 // cache.element_size() + 64, *cache.stride()[1:]
    far = cache.new_empty_strided(cache.shape, strides).copy_(cache)  # Most is never touched.
    assert same_bits(call.run(cache=far), call.run())


def test_a_row_keeps_its_bits_in_any_batch(device):
    call = SparseCall(device, Keys((2000, *range(63)), top=2048, pages=40), form="ds-v3.2")
    first = {name: call.arguments[name][:1] for name in ("q", "slots")}
    assert same_bits(call.run(**first, batch_invariant=True), call.run(batch_invariant=True)[:1])


def test_halves_of_a_list_merge_into_the_whole():
    """As under context parallelism, where a rank has -1 for the others' keys."""
    call = SparseCall("cpu", Keys(ROWS), dtype=torch.float32)
    slots = call.arguments["slots"]
    parts = [call.run(slots=slots.where(slots % 2 == rank, -1), return_lse=True) for rank in (0, 1)]
    merged = pagewarp.merge_states(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, call.run(return_lse=True))


@given(data=st.data())
def test_random_calls(device, data):
    rows = data.draw(st.integers(1, 4))
    keys = st.builds(
        Keys,
        st.tuples(*[st.integers(0, 200)] * rows),
        top=st.integers(200, 300),
        pages=st.integers(70, 80),
        page_size=st.integers(3, 9),
        unused=st.sampled_from(["last", "anywhere", "counts"]),
    )
    form, width = data.draw(st.sampled_from(FORMS))
    SparseCall(
        device,
        data.draw(keys),
        data.draw(st.none() | keys),
        form=form,
        width=width,
        heads=data.draw(st.integers(1, 130)),
        sinks=data.draw(st.sampled_from([None, torch.float32])),
        scale=data.draw(st.sampled_from([None, 0.0, -0.1, 3.0])),
        strides=data.draw(st.sampled_from(["compact", "gaps", "head_major", "odd_units"])),
    ).check()
