"""`flash_attn_with_kvcache` with new keys and values."""

import itertools
import math

import pytest
import torch

from pagewarp.flash_attn import flash_attn_with_kvcache, get_scheduler_metadata
from support.appends import rotary_tables, rotated
from support.memory import int32, randn, same_bits
from support.reference import Expected, as_rows, expect

CAPACITY, PAGE = 48, 8
USED, PADS, ROWS = (21, 0, -1, 40), (4, 0, 0, 17), (3, 0, 4, 1)


class Step:
    """A call with its cache, in which every slot that holds no key is NaN."""

    def __init__(
        self, device, dtype=torch.bfloat16, queries=3, new=3, paged=True, pairs=0, **options
    ):
        """`queries` and `new` are a count for a dense tensor, or counts for a packed one."""
        self.device, self.dtype, self.seeds = device, dtype, itertools.count()
        self.arguments = options | {
            "cache_seqlens": int32(USED, device),
            "cache_leftpad": int32(PADS, device),
            "cache_batch_idx": int32(ROWS, device),
        }
        self.queries = self._add_tokens("q", "cu_seqlens_q", queries, 6, 64)
        self.new_keys = self._add_tokens("k", "cu_seqlens_k_new", new, 2, 64)
        self.new_values = self._add_tokens("v", "cu_seqlens_k_new", new, 2, 32)
        if pairs:
            # Multiples of 1/8, like the tokens, so that a rotation is exact in float32.
            cos, sin = ((8 * x).round() / 8 for x in rotary_tables(CAPACITY, pairs, device, dtype))
            self.arguments |= {"rotary_cos": cos, "rotary_sin": sin}

        self.rows = [self._draw(len(USED) + 1, CAPACITY, 2, width) for width in (64, 32)]
        unused = torch.ones(len(USED) + 1, CAPACITY, dtype=torch.bool, device=device)
        for row, pad, used in zip(ROWS, PADS, USED, strict=True):
            unused[row, pad : max(used, 0)] = False
        for rows in self.rows:
            rows[unused] = math.nan
        self.paged = paged
        self.arguments["k_cache"], self.arguments["v_cache"] = map(self._stored, self.rows)
        if paged:
            table = torch.arange(unused.numel() // PAGE).flip(0).view(len(unused), -1)
            table[ROWS[USED.index(-1)]] = -1
            self.arguments["page_table"] = int32(table, device)

    def run(self, **changes):
        return flash_attn_with_kvcache(**self.arguments | changes)

    def check(self, results=None):
        inputs = {name: self.arguments[name].clone() for name in ("q", "k", "v", "cache_seqlens")}
        out, lse, *_ = results or self.run(return_softmax_lse=True)
        assert all(same_bits(self.arguments[name], was) for name, was in inputs.items())
        Expected.join(list(map(self._append_and_expect, range(len(USED))))).check(
            *as_rows(out, lse)
        )
        self.assert_cache_is_as_expected()

    def assert_cache_is_as_expected(self):
        for name, rows in zip(("k_cache", "v_cache"), self.rows, strict=True):
            torch.testing.assert_close(
                self.arguments[name], self._stored(rows), rtol=0, atol=0, equal_nan=True
            )

    def _draw(self, *shape):
        values = randn(*shape, device=self.device, dtype=self.dtype, seed=next(self.seeds))
        return (8 * values).round() / 8

    def _stored(self, rows):
        return rows.view(-1, PAGE, *rows.shape[2:]).flip(0) if self.paged else rows.clone()

    def _add_tokens(self, name, offsets, counts, heads, width):
        """Returns each sequence's tokens."""
        if isinstance(counts, int):
            self.arguments[name] = self._draw(len(USED), counts, heads, width)
            return self.arguments[name].unbind()
        self.arguments[offsets] = int32([0, *itertools.accumulate(counts)], self.device)
        self.arguments[name] = self._draw(sum(counts), heads, width)
        return self.arguments[name].split(counts)

    def _append_and_expect(self, entry):
        given, used, row = self.arguments, USED[entry], ROWS[entry]
        q, k, v = self.queries[entry], self.new_keys[entry], self.new_values[entry]
        mask = {
            "causal": given.get("causal", False),
            "window": given.get("window_size", (-1, -1)),
            "chunk": given.get("attention_chunk", 0),
        }
        if used < 0:
            return expect(q, k[:0], v[:0], **mask)
        if "rotary_cos" in given:
            first = int(given.get("rotary_seqlens", USED)[entry])
            masked = mask != {"causal": False, "window": (-1, -1), "chunk": 0}
            how = given["rotary_cos"], given["rotary_sin"], given.get("rotary_interleaved", True)
            q = rotated(q, [first + n * masked for n in range(len(q))], *how).to(self.dtype)
            k = rotated(k, [first + n for n in range(len(k))], *how).to(self.dtype)
        end = used + len(k)
        for rows, new in zip(self.rows, (k, v), strict=True):
            rows[row, used:end] = new
        return expect(q, *(rows[row, PADS[entry] : end] for rows in self.rows), **mask)


RAGGED = {"queries": (5, 2, 1, 0), "new": (5, 0, 1, 8)}
STEPS = {
    "decode": {"queries": 1, "new": 1, "causal": True},
    "dense-cache": {"paged": False, "new": 7},
    "packed": {**RAGGED, "causal": True},
    "packed-keys-only": {"new": RAGGED["new"], "pairs": 8, "causal": True},
    "rotary-causal": {"pairs": 32, "causal": True},
    "rotary-unmasked": {"pairs": 16, "rotary_interleaved": False, "paged": False},
    "rotary-window": {**RAGGED, "pairs": 24, "rotary_interleaved": False, "window_size": (9, 1)},
    "rotary-chunk": {"queries": RAGGED["queries"], "pairs": 32, "attention_chunk": 16},
    "rotary-24-columns": {"queries": 1, "new": 1, "pairs": 12, "rotary_interleaved": False},
    "rotary-42-columns": {**RAGGED, "pairs": 21, "causal": True, "rotary_interleaved": False},
    "rotary-6-columns": {"pairs": 3, "causal": True, "paged": False},
    "rotary-2-columns": {"pairs": 1},
}


@pytest.mark.parametrize("name", STEPS)
def test_steps(device, dtype, name):
    Step(device, dtype, **STEPS[name]).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("columns", [2, 6, 24, 42])
def test_rotary_widths_that_end_inside_a_vector(device, columns):
    Step(device, **STEPS[f"rotary-{columns}-columns"]).check()


@pytest.mark.memcheck
def test_positions_of_the_callers_own(device):
    first = int32([2, 43, 1000, 0], device)
    Step(device, **RAGGED, pairs=16, causal=True, rotary_seqlens=first).check()


def test_out_and_a_plan(device):
    step = Step(device, **RAGGED, pairs=16, causal=True)
    lengths = {name: step.arguments[name] for name in ("cu_seqlens_q", "cu_seqlens_k_new")}
    plan = get_scheduler_metadata(
        len(USED), 5, CAPACITY, 6, 2, 64, int32(USED, device), max_seqlen_k_new=8, **lengths
    )
    out = step.arguments["q"].new_full((8, 6, 32), math.nan)
    results = step.run(out=out, scheduler_metadata=plan, return_softmax_lse=True)
    assert results[0] is out
    step.check(results)


def test_one_length_and_gaps_in_the_new_rows(device):
    q, k, v, k_cache, v_cache = (
        randn(2, n, 2, 128, device=device, seed=n) for n in (1, 2, 2, 9, 9)
    )
    caches = k_cache[..., :64].clone(), v_cache[..., :64].clone()
    out = flash_attn_with_kvcache(q[..., ::2], *caches, k[..., ::2], v[..., 1::2], cache_seqlens=7)
    assert same_bits(caches[0], torch.cat([k_cache[:, :7, :, :64], k[..., ::2]], 1))
    assert same_bits(caches[1], torch.cat([v_cache[:, :7, :, :64], v[..., 1::2]], 1))
    assert same_bits(out, flash_attn_with_kvcache(q[..., ::2], *caches))


def test_a_refused_call_leaves_the_cache_alone(device, monkeypatch):
    monkeypatch.setenv("PAGEWARP_VALIDATE", "1")
    step = Step(device, pairs=16, causal=True, new=1)
    given = step.arguments
    old_page_missing = given["page_table"].clone()
    old_page_missing[ROWS[0], 1] = -1
    faults = [
        ("k", None),
        ("v", None),
        ("k", given["k"][:3]),
        ("k", given["k"].half()),
        ("v", given["v"][..., :16]),
        ("v_cache", given["v_cache"].half()),
        ("cache_seqlens", None),
        ("cache_seqlens", int32([21, 0, -1, CAPACITY], device)),
        ("cache_seqlens", int32([21, 0, -1, CAPACITY - 1], device)),  # Queries past the tables.
        ("cu_seqlens_k_new", int32([0, 1], device)),
        ("rotary_sin", None),
        ("rotary_seqlens", int32([0], device)),
        ("rotary_seqlens", int32([0, -1, 0, 0], device)),
        ("page_table", old_page_missing),
        ("cache_leftpad", int32([23, 0, 0, 0], device)),
        ("softmax_scale", math.nan),
        ("scheduler_metadata", int32([0], device)),
        ("out", given["q"]),
        ("sm_margin", 1000 if device == "cuda" else -1),
    ]
    for name, value in faults:
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            step.run(**{name: value})
    step.assert_cache_is_as_expected()


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    step = Step("cuda", **RAGGED, pairs=16, causal=True)
    step.arguments["cache_seqlens"].fill_(-1)
    step.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step.run(return_softmax_lse=True)
    step.arguments["cache_seqlens"].copy_(int32(USED, "cuda"))
    graph.replay()
    step.check(results)


@pytest.mark.parametrize("with_out", [False, True])
def test_compile(device, with_out):
    step = Step(device, pairs=16, causal=True)
    out = step.arguments["q"].new_empty(4, 3, 6, 32) if with_out else None
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    step.check(compiled(**step.arguments, out=out, return_softmax_lse=True))


def test_a_gradient_for_the_new_keys_is_refused(device):
    step = Step(device)
    out = step.run(k=step.arguments["k"].clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_attention_always_reads_what_was_just_appended(tokens):
    """The append's stores and the TMA loads of the next grid are in different proxies."""
    rounds, shape = 200, (16, tokens, 2, 128)
    q = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    k, v = torch.zeros(2, 16, 256, 2, 128, dtype=torch.bfloat16, device="cuda")
    values = [torch.full_like(q, n) for n in range(rounds)]
    empty, outs = int32([0] * 16, "cuda"), q.new_empty(rounds, *shape)

    def run():
        for new, out in zip(values, outs, strict=True):
            flash_attn_with_kvcache(q, k, v, q, new, cache_seqlens=empty, out=out)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for _ in range(25):
        graph.replay()
        assert torch.equal(outs, torch.stack(values))
