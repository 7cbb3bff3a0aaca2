"""One cache divided as vLLM's context-parallel ranks divide it. The ranks run in turn."""

from dataclasses import dataclass, field

import pytest
import torch

import pagewarp
from pagewarp.integrations.vllm.divided import (
    DividedLayer,
    DividedStep,
    Share,
    share_options,
)
from pagewarp.integrations.vllm.layer import Layer, append_latent, attend_latent
from support.traffic import CONTEXT, STEPS, Traffic, padded, replayable
from support.vllm_steps import new_cache, new_scales, new_step

# Ranks and interleave. Each leaves some rank without a key of a short sequence.
DIVISIONS = [(2, 1), (3, 4), (4, 16)]
REQUESTS, TOKENS = 6, 192
# Up to 64 queries a request, as the latent back end reads the cache for.
SHORT_STEPS = [(64, 1, 17, 0), (1, 1, 64, 33), *STEPS[2:]]


@dataclass
class InTurn:
    """An exchange whose merges are complete once every rank has had a turn."""

    rank: int
    ranks: int
    q: torch.Tensor
    parts: dict = field(default_factory=dict)

    def gather(self, q):
        return self.q

    def merge(self, out, lse):
        self.parts[self.rank] = out, lse
        out, lse = merged(self.parts.values())
        lse = lse.T.contiguous().T  # vLLM's is token-major.
        return out.chunk(self.ranks, 1)[self.rank], lse.chunk(self.ranks)[self.rank]


def merged(parts):
    return pagewarp.merge_states(*zip(*parts, strict=True))


def slots_on(share, traffic, batch):
    """A rank packs its tokens of a sequence into the first pages of that sequence's row."""
    mine = torch.arange(CONTEXT) // share.interleave % share.ranks == share.rank
    slots = torch.where(mine, traffic.slots.cpu()[:, mine.cumsum(0) - 1], -1)
    spans = zip(batch.rows, batch.lengths, batch.queries, strict=True)
    return torch.cat([slots[row, end - count : end] for row, end, count in spans]).to(batch.slots)


class Ranks:
    """Each has its own cache and slots. All buffers last, and are padded as for a full graph."""

    def __init__(self, traffic, ranks, interleave, cache):
        self.traffic = traffic
        self.shares = [Share(rank, ranks, interleave) for rank in range(ranks)]
        self.caches = [cache.clone() for _ in self.shares]
        self.step = None

    def load(self, batch):
        step = new_step(self.traffic, batch, REQUESTS, TOKENS)
        slots = [padded(slots_on(share, self.traffic, batch), TOKENS, -1) for share in self.shares]
        tensors = [padded(x, TOKENS, torch.nan) for x in (batch.q, batch.k, batch.v)]
        tensors += [torch.stack(slots), step.query_start_loc, step.seq_lens, step.block_table]
        if self.step is None:
            self.step, self._buffers = step, tensors
            self.q, self.k, self.v, self.slots = tensors[:4]
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)
        self.step.max_query_len = step.max_query_len

    def attend(self, scales, sinks=None, softcap=0.0, queries=None, **changes):
        ranks, parts = len(self.shares), {}
        queries = self.q if queries is None else queries
        out = self.q.new_full((*self.q.shape[:2], self.v.shape[2]), torch.nan)
        for share in self.shares * 2:
            rank, cache = share.rank, self.caches[share.rank]
            step = DividedStep(
                **vars(self.step) | changes, counts=self.step.seq_lens.new_empty(2, REQUESTS)
            )
            share.write_counts(step, step.counts)
            own_sinks = None if sinks is None else sinks.chunk(ranks)[rank]
            layer = Layer(self.q.shape[2], 0.2, None, softcap, own_sinks)
            layer.append(scales, self.k, self.v, cache, self.slots[rank])
            q, own = (x.chunk(ranks, 1)[rank] for x in (queries, out))
            divided = DividedLayer(layer, InTurn(rank, ranks, self.q, parts))
            divided.attend(scales, q, self.k, self.v, cache, step, own)
        return out

    def attend_latent(self, descale):
        step, parts = self.step, []
        for share, cache, slots in zip(self.shares, self.caches, self.slots, strict=True):
            append_latent(self.k[:, 0, :512], self.k[..., 512:], cache, slots, descale)
            words = torch.empty_like(slots, dtype=torch.int64)
            share.write_causal_words(step.query_start_loc, step.seq_lens, words)
            part = attend_latent(
                *self.q.split([512, 64], -1),
                cache,
                0.05,
                offsets=step.query_start_loc,
                lengths=share.count(step.seq_lens),
                table=step.block_table,
                longest_query=step.max_query_len,
                descale=descale,
                **share_options(words if step.max_query_len > 1 else None),
            )
            parts.append(part)
        return merged(parts)[0]


def plain(device, division, fp8=False, widths=(64, 64)):
    traffic = Traffic(device, 16, heads=(12, 1), widths=widths)
    return traffic, Ranks(traffic, *division, new_cache(traffic, fp8=fp8))


@pytest.mark.parametrize("division", DIVISIONS, ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_a_softcap_and_sinks_that_count_once(device, division, causal):
    traffic, ranks = plain(device, division, widths=(96, 64))
    options = {"causal": causal, "softcap": 2.0, "sinks": 2 + torch.randn(12, device=device)}
    for batch in map(traffic.advance, STEPS):
        ranks.load(batch)
        out = ranks.attend(new_scales(device, 3.0, 5.0), **options)
        traffic.check(batch, out, scale=0.2, **options)
        assert not out[len(batch.q) :].any()


def test_prompts_without_context_need_no_other_rank(device, monkeypatch):
    traffic, ranks = plain(device, (2, 1))
    monkeypatch.delattr(InTurn, "gather")
    ranks.load(batch := traffic.advance(STEPS[0]))
    out = ranks.attend(new_scales(device), has_context=False)
    traffic.check(batch, out, causal=True, scale=0.2)


def test_an_fp8_cache(device):
    traffic, ranks = plain(device, (2, 4), fp8=True)
    scales = new_scales(device, 0.03, 0.7)
    descales = scales._k_scale, scales._v_scale
    for batch in map(traffic.advance, STEPS):
        ranks.load(batch)
        # A step's own keys are read before they are rounded, so these come rounded.
        for tokens, descale in zip((ranks.k, ranks.v), descales, strict=True):
            tokens.copy_((tokens.float() / descale).to(torch.float8_e4m3fn).float() * descale)
        traffic.check(batch, ranks.attend(scales), descales, causal=True, scale=0.2)


def test_queries_that_a_model_has_quantised(device):
    traffic, ranks = plain(device, (2, 1), fp8=True)
    scales = new_scales(device)
    scales._q_scale.fill_(0.25)
    ranks.load(traffic.advance(STEPS[0]))
    codes = (ranks.q / 0.25).to(torch.float8_e4m3fn)
    ranks.q.copy_(codes.float() * 0.25)
    assert torch.equal(ranks.attend(scales, queries=codes), ranks.attend(scales))


@pytest.mark.parametrize(
    ("longest_query", "steps"), [(TOKENS, STEPS), (1, [(1, 1, 0, 1), *[(1, 0, 1, 1)] * 4])]
)
def test_one_full_graph_serves_every_padded_step(device, longest_query, steps):
    traffic, ranks = plain(device, (2, 2))
    batches, scales = list(map(traffic.advance, steps)), new_scales(device)
    ranks.load(batches[0])
    replay = replayable(lambda: ranks.attend(scales, max_query_len=longest_query), device)
    for batch in batches:
        ranks.load(batch)
        out = replay()
        traffic.check(batch, out, causal=True, scale=0.2)
        assert not out[len(batch.q) :].any()


@pytest.mark.parametrize(
    ("division", "fp8"), [*((each, False) for each in DIVISIONS), ((2, 64), True)], ids=str
)
def test_latent_attention_in_one_graph_and_outside_it(device, division, fp8):
    traffic = Traffic(device, 16, heads=(8, 1), widths=(576, 512), latent=True)
    nan, dtype = (0x7F, torch.uint8) if fp8 else (torch.nan, torch.bfloat16)
    cache = torch.full((traffic.pages, 16, 576), nan, dtype=dtype, device=device)
    ranks, descale = Ranks(traffic, *division, cache), torch.tensor(0.03, device=device)
    batches = list(map(traffic.advance, SHORT_STEPS))
    ranks.load(batches[0])
    replay = replayable(lambda: ranks.attend_latent(descale), device)
    for batch in batches:
        ranks.load(batch)
        for out in replay(), ranks.attend_latent(descale):
            traffic.check(batch, out, (descale, descale) if fp8 else None, causal=True, scale=0.05)
            assert not out[len(batch.q) :].any()
