"""The engines' call that writes at slots and attends has the bits of the two that it joins."""

from itertools import accumulate

import pytest
import torch

import pagewarp
from pagewarp._core.packing import append_and_attend
from support.memory import FP8, bits_of, int32, randn, same_bits
from support.traffic import replayable

WIDTHS = (64, 64), (48, 16), (128, 128), (256, 256), (192, 80), (192, 128)
LENGTHS = 700, 3, 129, 64, 257


class Step:
    """Sequences of `lengths` keys, whose last `queries` are new and not yet in the cache.

    As in an engine, q and the new tokens are columns of one product, and so are the two caches.
    """

    def __init__(
        self, device, queries, lengths=None, *, heads=(8, 2), widths=(64, 64), page=16,
        dtype=torch.bfloat16, descales=None, shared=0, spare_rows=0,
    ):  # fmt: skip
        lengths = lengths or [count + LENGTHS[n % 5] for n, count in enumerate(queries)]
        batch, columns = len(queries), -(-max(lengths) // page)
        order = torch.randperm(batch * columns, generator=torch.Generator().manual_seed(0))
        table = order.view(batch, columns)
        table[:, : shared // page] = table[0, : shared // page]
        places = (table[..., None] * page + torch.arange(page)).flatten(1)
        spans = zip(places, queries, lengths, strict=True)
        self.slots = torch.cat([row[end - count : end] for row, count, end in spans]).to(device)

        shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
        sizes = [count * width for count, width in shapes]
        self.projected = randn(sum(queries) + spare_rows, sum(sizes), device=device, dtype=dtype)
        parts = zip(self.projected.split(sizes, -1), shapes, strict=True)
        self.q, self.k, self.v = (part.unflatten(-1, shape) for part, shape in parts)

        # A thousand rows, repeated, are as good as all different and much quicker to draw.
        rows = randn(1021, heads[1], sum(widths), device=device, dtype=dtype, seed=1)
        rows = rows[torch.arange(batch * columns * page, device=device) % len(rows)]
        self.cache = rows.unflatten(0, (-1, page)).to(dtype if descales is None else FP8)
        self.widths = widths
        self.descales = {
            name: torch.tensor(value, device=device)
            for name, value in zip(("k_descale", "v_descale"), descales or (), strict=False)
        }
        self.options = {
            "causal": True,
            "cu_seqlens_q": int32([0, *accumulate(queries)], device),
            "seqused_k": int32(lengths, device),
            "page_table": int32(table, device),
            "max_seqlen_q": max(queries),
        }

    def _options(self):
        shape = len(self.options["seqused_k"]), self.k.shape[-2]
        return self.options | {name: x.expand(shape) for name, x in self.descales.items()}

    def one_call(self, cache, **changes):
        new = {"new_k": self.k, "new_v": self.v, "slot_mapping": self.slots}
        caches = cache.split(self.widths, -1)
        return append_and_attend(self.q, *caches, **self._options() | new | changes)

    def two_calls(self, cache, **changes):
        caches, tokens = cache.split(self.widths, -1), len(self.slots)
        descales = {name: x.expand(1, self.k.shape[-2]) for name, x in self.descales.items()}
        new = self.k[:tokens], self.v[:tokens]
        pagewarp.append_kv(*new, *caches, slot_mapping=self.slots, **descales)
        return pagewarp.attention(self.q, *caches, **self._options() | changes)

    def check(self, **changes):
        cache, expected_cache = self.cache.clone(), self.cache.clone()
        out, lse = self.one_call(cache, return_lse=True, **changes)
        expected, expected_lse = self.two_calls(expected_cache, return_lse=True, **changes)
        assert same_bits(cache, expected_cache)
        assert same_bits(out, expected)
        assert same_bits(lse, expected_lse)
        return cache


@pytest.mark.parametrize("page", [1, 16])
def test_1_to_40_sequences_decode(device, page):
    for tokens in range(1, 41):
        step = Step(device, [1] * tokens, page=page)
        assert not same_bits(step.check(), step.cache)


@pytest.mark.parametrize("queries", [(4,), (4, 1, 0, 3), (2,) * 20, (40,), (1, 30, 1)], ids=str)
@pytest.mark.parametrize("page", [1, 16])
def test_drafts_and_prompts(device, page, queries):
    Step(device, queries, page=page).check()


@pytest.mark.parametrize(("queries", "length"), [(1, 1), (1, 2049), (4, 4), (4, 130)])
@pytest.mark.parametrize("widths", WIDTHS[:3], ids=str)
def test_one_sequence_whose_kernel_makes_the_write(device, widths, queries, length):
    step = Step(device, [queries], [length], widths=widths)
    assert not same_bits(step.check(), step.cache)
    step.slots[0] = -1
    step.check()
    if device == "cuda":
        step.slots[0] = 2**32 + 5
        step.check()


def test_sequences_with_no_keys_but_their_own(device):
    Step(device, (1, 4, 0, 2), (1, 4, 0, 2)).check()


@pytest.mark.parametrize("descales", [None, (), (0.03, 0.7), ([0.03, 0.4], [0.7, 0.05])], ids=str)
@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_every_width_in_16_bits_and_fp8(device, widths, page, descales):
    Step(device, (1, 2, 1), widths=widths, page=page, descales=descales).check()


@pytest.mark.parametrize("heads", [(1, 1), (32, 8), (32, 1)], ids=str)
def test_types_and_heads(device, dtype, heads):
    Step(device, (1, 1, 1), heads=heads, widths=(128, 128), dtype=dtype).check()


@pytest.mark.parametrize(
    "options", [{"window": (100, 0)}, {"batch_invariant": True}, {"max_seqlen_q": 0}], ids=str
)
def test_options_of_attention(device, options):
    Step(device, (1, 2, 1)).check(**options)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("gaps", [False, True])
def test_slots_of_minus_one_are_skipped(device, index_type, gaps):
    step = Step(device, (1, 1, 2, 1))
    step.slots[1::2] = -1
    step.slots = step.slots.to(index_type)
    if gaps:
        step.slots = step.slots.repeat_interleave(2)[::2]
    step.check()
    step.slots.fill_(-1)
    assert same_bits(step.check(), step.cache)


@pytest.mark.parametrize("slot", [-2, "end", 2**31, 2**32 + 5, -(2**32) + 5])
def test_a_slot_out_of_range_is_refused_by_validation_and_otherwise_skipped(device, slot):
    step = Step(device, (1, 1, 1))
    step.slots[1] = len(step.cache) * 16 if slot == "end" else slot
    cache = step.cache.clone()
    with pytest.raises(ValueError, match=r"^slot_mapping\[1\] is"):
        step.one_call(cache, validate=True)
    assert same_bits(cache, step.cache)
    if device == "cuda":
        step.check()


def test_rows_past_the_last_slot_are_padding(device):
    step = Step(device, (1, 2, 1), spare_rows=4)
    step.projected[4:] = torch.nan
    step.check()
    step.slots = step.slots[:0]
    assert same_bits(step.check(), step.cache)


def test_new_tokens_need_not_be_those_of_the_queries(device):
    """As in cross-attention, whose first step writes all of an encoder's keys."""
    step, other = Step(device, (1, 1), (9, 20)), Step(device, (9, 20), (9, 20))
    step.k, step.v, step.slots = other.k, other.v, other.slots
    step.check(causal=False)


def test_a_dense_batch_has_a_descale_for_each_sequence(device):
    step = Step(device, (2, 2, 2), descales=())
    q, k, v, slots = (x.unflatten(0, (3, 2)) for x in (step.q, step.k, step.v, step.slots))
    descales = {"k_descale": randn(3, 2, device=device, dtype=torch.float32).exp()}
    options = step.options | descales | {"cu_seqlens_q": None}
    cache = step.cache.clone()
    out = append_and_attend(q, *cache.chunk(2, -1), new_k=k, new_v=v, slot_mapping=slots, **options)
    pagewarp.append_kv(k, v, *step.cache.chunk(2, -1), slot_mapping=slots, **descales)
    assert same_bits(cache, step.cache)
    assert same_bits(out, pagewarp.attention(q, *step.cache.chunk(2, -1), **options))


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("batch", [2, 33])
def test_a_sequence_reads_what_another_writes(device, page, batch):
    """The first sequence ends inside pages that all the others have too."""
    step = Step(device, [1] * batch, [500] + [900] * (batch - 1), page=page, shared=512)
    step.k[0] = 4 * step.q[-1, ::4]  # So that the last sequence attends to little else.
    unwritten = pagewarp.attention(step.q, *step.cache.chunk(2, -1), **step.options)
    cache = step.check()
    assert not same_bits(step.one_call(cache)[-1], unwritten[-1])
    torch.testing.assert_close(step.one_call(cache)[-1, ::4], step.v[0], atol=0.02, rtol=0)


def sharing_step(device, **options):
    """On a GPU, large enough that sharing pays."""
    batch, shared, heads = (16, 4096, (32, 8)) if device == "cuda" else (4, 256, (4, 1))
    lengths = [shared + 1 + 7 * n for n in range(batch)]
    return Step(
        device, [1] * batch, lengths, heads=heads, widths=(128, 128), shared=shared, **options
    )


def found_prefixes(step):
    table, lengths = step.options["page_table"], step.options["seqused_k"]
    return pagewarp.find_prefixes(table, lengths, step.cache.shape[1])


@pytest.mark.parametrize("descales", [None, (0.03, 0.7)], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("page", [1, 16])
def test_found_prefixes(device, page, descales):
    step = sharing_step(device, page=page, descales=descales)
    step.check(prefixes=found_prefixes(step))


def test_a_sequence_writes_into_a_found_prefix(device):
    step = sharing_step(device)
    step.slots[0] = step.options["page_table"][0, 3] * 16 + 5
    step.k[0] = 4 * step.q[-1, ::4]
    step.check(prefixes=found_prefixes(step))


@pytest.mark.parametrize("shares", [False, True])
def test_a_graph_follows_its_tokens_slots_and_lengths(device, shares):
    step = sharing_step(device) if shares else Step(device, (1, 1, 1, 1), (33, 700, 130, 5))
    cache, out = step.cache.clone(), torch.empty_like(step.q)
    table, lengths = step.options["page_table"], step.options["seqused_k"]

    def prefixes():
        return found_prefixes(step) if shares else None

    replay = replayable(lambda: step.one_call(cache, out=out, prefixes=prefixes()), device)
    bits_of(cache).copy_(bits_of(step.cache))
    for turn in range(3):
        step.projected.copy_(randn(*step.projected.shape, device=device, seed=2 + turn))
        assert replay() is out
        assert same_bits(out, step.two_calls(step.cache, prefixes=prefixes()))
        assert same_bits(cache, step.cache)
        lengths[1:] -= 1
        last = lengths.long() - 1
        step.slots.copy_(table.gather(1, last[:, None] // 16)[:, 0] * 16 + last % 16)
        step.slots[turn] = -1


def test_a_refused_call_names_the_argument_and_writes_nothing(device):
    step = Step(device, (1, 2, 1), descales=(0.03, 0.7))
    cache, rotary = step.cache.clone(), randn(800, 8, device=device)
    for name, value in (
        ("new_k", None),
        ("new_k", step.k[:, :1]),
        ("new_v", step.v[:3]),
        ("slot_mapping", step.slots.float()),
        ("slot_mapping", step.slots.repeat(2)),
        ("slot_mapping", step.slots[None]),
        ("slot_mapping", step.slots[0]),
        ("k_descale", torch.ones(3, 2, device=device)),
        ("cu_seqlens_k_new", step.options["cu_seqlens_q"]),
        ("rotary_cos", rotary),
        ("rotary_sin", rotary),
        ("rotary_seqlens", step.options["seqused_k"]),
        ("seqused_k", int32([1, 9999, 1], device)),
        ("out", step.q[:3].clone()),
        ("sm_margin", -1),
    ):
        with pytest.raises(ValueError, match=rf"^{name}\b.*expected"):
            step.one_call(cache, validate=True, **{name: value})
    assert same_bits(cache, step.cache)
