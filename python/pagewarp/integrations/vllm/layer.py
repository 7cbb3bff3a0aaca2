"""vLLM's tensors as pagewarp's arguments. Nothing here imports vLLM."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

import pagewarp
from pagewarp._core.packing import append_and_attend
from pagewarp.integrations._image_ranges import StepImages
from pagewarp.integrations._step_prefixes import WithPrefixes


@dataclass
class Step(WithPrefixes):
    """One forward pass, under the names by which vLLM's layers read a back end's metadata.

    The tensors are views of the runner's own buffers, so a CUDA graph needs no copy of them.
    """

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True
    mm_prefix_range: StepImages | None = None  # Gemma 4 clears it for its full layers.


class Scales(Protocol):
    """What vLLM's `Attention` holds for an FP8 cache: one element, or one for each KV head."""

    _q_scale: Tensor
    _k_scale: Tensor
    _v_scale: Tensor


@dataclass(eq=False)
class Layer:
    """An attention layer whose cache is [blocks, kv_heads, block_size, key and value].

    The cache may be in any memory order. An FP8 one comes as bytes.
    """

    head_size: int
    scale: float
    window: int | None = None  # Counts the query's own key.
    softcap: float = 0.0
    sinks: Tensor | None = None
    batch_invariant: bool = False
    alibi_slopes: Tensor | None = None

    def append(self, scales: Scales, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
        k_cache, v_cache = self.split(cache)
        k_descale, v_descale = descales_for(k_cache, 1, scales._k_scale, scales._v_scale)
        if len(k) != len(slots):  # A piecewise graph pads the tokens and not their slots.
            k, v = k[: len(slots)], v[: len(slots)]
        pagewarp.append_kv(
            k, v, k_cache, v_cache, slot_mapping=slots, k_descale=k_descale, v_descale=v_descale
        )

    def attend(
        self,
        scales: Scales,
        q: Tensor,
        cache: Tensor,
        step: Step,
        out: Tensor,
        new: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """The same call first writes the `new` keys and values to the step's slots."""
        new_k, new_v, slots = (None, None, None) if new is None else (*new, step.slot_mapping)
        k, v = self.split(cache)
        q_descale, k_descale, v_descale = descales_for(
            k, len(step.seq_lens), scales._q_scale, scales._k_scale, scales._v_scale
        )
        images = step.mm_prefix_range
        append_and_attend(
            q,
            k,
            v,
            new_k=new_k,
            new_v=new_v,
            slot_mapping=slots,
            causal=step.causal and images is None,
            window=self._sides() if images is None else (self._sides()[0], -1),
            mask=None if images is None else images.mask(len(q)),
            scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            cu_seqlens_q=step.query_start_loc,
            seqused_k=step.seq_lens,
            page_table=step.block_table,
            max_seqlen_q=step.max_query_len,
            batch_invariant=self.batch_invariant,
            q_descale=q_descale if q.dtype == torch.float8_e4m3fn else None,
            k_descale=k_descale,
            v_descale=v_descale,
            prefixes=self._prefixes(q, k, step),
            out=out,
        )

    def encode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, out: Tensor) -> None:
        """An encoder's attention, which is bidirectional and has no cache."""
        pagewarp.attention(
            q,
            k,
            v,
            window=self._sides(),
            scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            batch_invariant=self.batch_invariant,
            out=out,
        )

    def _prefixes(self, q: Tensor, k: Tensor, step: Step) -> Tensor | None:
        if self.window is not None or self.batch_invariant:
            return None
        if self.alibi_slopes is not None or step.mm_prefix_range is not None:
            return None
        return step.prefixes.for_layer(
            self,
            q,
            k,
            table=step.block_table,
            lengths=step.seq_lens,
            offsets=step.query_start_loc,
            longest_query=step.max_query_len,
        )

    def _sides(self) -> tuple[int, int]:
        side = -1 if self.window is None else self.window - 1
        return side, side

    def split(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        rows = _typed(cache).transpose(1, 2)
        return rows[..., : self.head_size], rows[..., self.head_size :]


def _typed(cache: Tensor) -> Tensor:
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def descales_for(cache: Tensor, batch: int, *scales: Tensor | None) -> list[Tensor | None]:
    if cache.dtype != torch.float8_e4m3fn:
        return [None] * len(scales)
    return [scale if scale is None else scale.expand(batch, cache.shape[2]) for scale in scales]


def append_latent(
    latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, descale: Tensor | None = None
) -> None:
    """`latent` is [tokens, rank], `rope` [tokens, 1, width], `cache` [blocks, block_size, both]."""
    tokens = len(slots)
    k, v = _split_latent(cache, latent.shape[-1])
    [descale] = descales_for(k, 1, descale)
    pagewarp.append_kv(
        rope[:tokens],
        latent[:tokens, None],
        k,
        v,
        slot_mapping=slots,
        k_descale=descale,
        v_descale=descale,
    )


def attend_latent(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    scale: float,
    *,
    offsets: Tensor,
    lengths: Tensor,
    table: Tensor,
    longest_query: int,
    descale: Tensor | None = None,
    causal: bool = True,
    **options: Any,
) -> Any:
    """MLA of packed queries over a cache whose rows hold the latent and then the rotary part."""
    k, v = _split_latent(cache, q_latent.shape[-1])
    [descale] = descales_for(k, len(lengths), descale)
    return pagewarp.attention(
        q_rope,
        k,
        v,
        qv=q_latent,
        causal=causal,
        scale=scale,
        cu_seqlens_q=offsets,
        seqused_k=lengths,
        page_table=table,
        max_seqlen_q=longest_query,
        k_descale=descale,
        v_descale=descale,
        **options,
    )


def _split_latent(cache: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    rows = _typed(cache)[:, :, None]
    return rows[..., rank:], rows[..., :rank]
