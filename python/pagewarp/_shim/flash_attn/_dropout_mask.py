"""`S_dmask`, which FlashAttention-2 returns so that a test can see which weights were dropped.

It is [batch, heads, queries, keys], with the lengths rounded up to 128. An entry is exp(logit - m),
negated if the weight was dropped. FlashAttention-2 walks a row's blocks of keys from last to first,
and m is the largest logit that it has met with the entry's block.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import pagewarp

_STEP = 128


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys of such a block, as on Hopper. It says nothing of pagewarp's kernels."""
    if head_dim <= (32 if is_dropout else 64):
        return 128
    return 32 if is_dropout and 96 < head_dim <= 128 else 64


class Padded(NamedTuple):
    """Sequences side by side, in rows of a multiple of 128 tokens."""

    rows: Tensor  # [batch, tokens, heads, dim]
    lengths: Tensor  # [batch, 1, 1, 1]

    @staticmethod
    def of_dense(x: Tensor) -> "Padded":
        lengths = torch.full((len(x), 1, 1, 1), x.shape[1], device=x.device)
        return Padded(pad(x.detach(), (0, 0, 0, 0, 0, -x.shape[1] % _STEP)), lengths)

    @staticmethod
    def of_packed(x: Tensor, offsets: Tensor, longest: int, used: Tensor | None = None) -> "Padded":
        tokens = offsets[:-1, None] + torch.arange(longest + -longest % _STEP, device=x.device)
        rows = pad(x.detach(), (0, 0, 0, 0, 0, 1))[tokens.clamp(0, len(x))]
        return Padded(rows, (offsets.diff() if used is None else used).view(-1, 1, 1, 1))


class Logits(NamedTuple):
    """What shapes a call's logits, as FlashAttention-2 names it."""

    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float | None
    alibi_slopes: Tensor | None

    def of(self, q: Padded, k: Padded) -> Tensor:
        """In float32, and -inf where a query does not see a key."""
        width = q.rows.shape[-1]
        logits = _products(q.rows, k.rows)
        logits *= width**-0.5 if self.softmax_scale is None else self.softmax_scale
        if self.softcap:
            logits = self.softcap * (logits / self.softcap).tanh()

        query, key = (torch.arange(size, device=logits.device) for size in logits.shape[2:])
        ahead = key - (query[:, None] + k.lengths - q.lengths)
        if self.alibi_slopes is not None:
            logits -= self.alibi_slopes[..., None, None] * ahead.abs()
        hidden = (query[:, None] >= q.lengths) | (key >= k.lengths)
        left, right = self.window_size[0], 0 if self.causal else self.window_size[1]
        if left >= 0:
            hidden |= ahead < -left
        if right >= 0:
            hidden |= ahead > right
        return logits.masked_fill_(hidden, -math.inf)


@torch.no_grad()
def dropout_mask(q: Padded, k: Padded, logits: Logits, dropout_p: float, seed: Tensor) -> Tensor:
    batch, queries, heads, width = q.rows.shape
    shape = batch, heads, queries, k.rows.shape[1]
    if 0 in shape:
        return q.rows.new_empty(shape)
    blocks = logits.of(q, k).unflatten(-1, (-1, _get_block_size_n(None, width, True, False)))
    peaks = blocks.amax(-1, keepdim=True).flip(-2).cummax(-2).values.flip(-2)
    sizes = blocks.sub_(peaks.nan_to_num(neginf=0)).exp_().flatten(-2).to(q.rows.dtype)
    return torch.where(_kept(shape, dropout_p, seed), sizes, -sizes)


def _products(q: Tensor, k: Tensor) -> Tensor:
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    a, b = (pad(x, (0, -x.shape[-1] % 8)).transpose(1, 2).contiguous() for x in (q, k))
    products = pagewarp.grouped_mm(a.flatten(0, 1), b.flatten(0, 1).mT, out_dtype=torch.float32)
    return products.view(*a.shape[:3], b.shape[2])


def _kept(shape: tuple[int, int, int, int], dropout_p: float, seed: Tensor) -> Tensor:
    """The pattern depends on no input. With the identity as values, the output shows it."""
    batch, heads, queries, keys = shape
    q = seed.new_zeros((batch, queries, heads, _STEP), dtype=torch.bfloat16)
    identity = torch.eye(_STEP, dtype=q.dtype, device=q.device)
    v = identity[:, None].repeat(batch, keys // _STEP, 1, 1)
    first_run = _STEP * torch.arange(2, dtype=torch.int32, device=q.device).repeat(1, 1, queries, 1)
    parts = []
    for first in range(0, keys, _STEP):
        mask = pagewarp.Mask(first_run + first, keys)
        out = pagewarp.attention(q, v, v, mask=mask, dropout=dropout_p, dropout_seed=seed)
        parts.append(out.transpose(1, 2) != 0)
    return torch.cat(parts, -1)
