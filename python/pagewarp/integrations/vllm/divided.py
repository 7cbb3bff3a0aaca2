"""Attention over a cache whose tokens the ranks divide. Nothing here imports vLLM.

Each rank attends to its own keys with the heads of all ranks, and the parts are merged by LSE.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

import pagewarp
from pagewarp.integrations.vllm.layer import Layer, Scales, Step, descales_for

MASKED_KEYS = 64  # The bits of a tree mask's word.


@dataclass(frozen=True)
class Share:
    """A rank's keys: each sequence goes round the ranks in runs of `interleave` tokens."""

    rank: int
    ranks: int
    interleave: int

    def count(self, lengths: Tensor) -> Tensor:
        """How many of the first `lengths` tokens are here. Padding's may be negative."""
        lengths, cycle = lengths.clamp(min=0), self.ranks * self.interleave
        in_last_run = (lengths % cycle - self.rank * self.interleave).clamp(0, self.interleave)
        return lengths // cycle * self.interleave + in_last_run

    def write_counts(self, step: Step, out: Tensor) -> None:
        """`out` is [2, requests]: the keys here with the step's tokens, and without them."""
        lengths = step.seq_lens
        out.copy_(self.count(torch.stack([lengths, lengths - step.query_start_loc.diff()])))

    def write_causal_words(self, offsets: Tensor, lengths: Tensor, out: Tensor) -> None:
        """A tree mask that hides from each query the keys here of the queries after it.

        `lengths` are those of whole sequences, each with up to `MASKED_KEYS` queries.
        """
        tokens = torch.arange(len(out), dtype=offsets.dtype, device=offsets.device)
        request = torch.bucketize(tokens, offsets[1:-1], right=True)
        end, later = lengths[request], offsets[1:][request] - 1 - tokens
        in_all, seen = self.count(torch.stack([end, end - later]))
        hidden = (in_all - seen).clamp(0, MASKED_KEYS - 1)
        torch.bitwise_not(torch.full_like(out, -2) << (MASKED_KEYS - 1 - hidden), out=out)


@dataclass(kw_only=True)
class DividedStep(Step):
    """A step whose `seq_lens` count all ranks' keys, and whose table and slots are this rank's.

    A graph keeps the route that it was captured with, so `counts` is always filled for both.
    """

    counts: Tensor  # From `Share.write_counts`, in a buffer that lasts.
    has_context: bool = True  # Whether any rank may hold a key from before this step.


class Exchange(Protocol):
    """The ranks' communication. Heads are in the order of their ranks."""

    rank: int
    ranks: int

    def gather(self, q: Tensor) -> Tensor:
        """The queries of all ranks' heads."""

    def merge(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From all heads over this rank's keys to this rank's heads over all keys."""


@dataclass(eq=False)
class DividedLayer:
    """A layer without a window, whose one KV head is the same on all ranks."""

    layer: Layer
    exchange: Exchange

    def attend(
        self,
        scales: Scales,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: Tensor,
        step: DividedStep,
        out: Tensor,
    ) -> None:
        """`k` and `v` are the step's own. The cache must have this rank's share of them."""
        if q.dtype == torch.float8_e4m3fn:  # The step's own keys are in 16 bits.
            q = (q.float() * scales._q_scale).to(out.dtype)
        if step.max_query_len == 1 or not step.causal:
            whole, _ = self._cached(scales, q, cache, step, step.counts[0], self._own_sinks())
            out.copy_(whole)
            return

        # A causal mask cannot follow keys that skip positions, but every rank has the new ones.
        if k is None or v is None:
            raise ValueError(
                "pagewarp does not support decode context parallelism for a causal layer "
                "that is not given its keys and values"
            )
        _, lse = pagewarp.attention(
            q,
            k,
            v,
            causal=True,
            scale=self.layer.scale,
            softcap=self.layer.softcap,
            sinks=self.layer.sinks,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            out=out,
            return_lse=True,
        )
        if step.has_context or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
            earlier, earlier_lse = self._cached(scales, q, cache, step, step.counts[1], None)
            pagewarp.merge_states([earlier, out], [earlier_lse, lse], out=out)

    def _cached(
        self,
        scales: Scales,
        q: Tensor,
        cache: Tensor,
        step: Step,
        counts: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """This rank's heads over the first `counts` keys of every rank, with no mask."""
        k, v = self.layer.split(cache)
        k_descale, v_descale = descales_for(k, len(counts), scales._k_scale, scales._v_scale)
        part = pagewarp.attention(
            self.exchange.gather(q),
            k,
            v,
            scale=self.layer.scale,
            softcap=self.layer.softcap,
            sinks=sinks,
            cu_seqlens_q=step.query_start_loc,
            seqused_k=counts,
            page_table=step.block_table,
            max_seqlen_q=step.max_query_len,
            k_descale=k_descale,
            v_descale=v_descale,
            return_lse=True,
        )
        return self.exchange.merge(*part)

    def _own_sinks(self) -> Tensor | None:
        """Sinks for all ranks' heads, so that each counts once: on the rank that has its head."""
        if (sinks := self.layer.sinks) is None:
            return None
        before, after = self.exchange.rank, self.exchange.ranks - 1 - self.exchange.rank
        return pad(sinks, (before * len(sinks), after * len(sinks)), value=-math.inf)


def share_options(words: Tensor | None) -> dict[str, Any]:
    """Of `attend_latent` over a rank's keys. Several queries a request need `words`."""
    tree = {} if words is None else {"tree_mask": words, "tree_keys": MASKED_KEYS}
    return {"causal": False, "return_lse": True, **tree}
