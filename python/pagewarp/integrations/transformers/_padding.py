"""Where each row's real keys lie. Only padding between tokens needs a copy, to move it ahead."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp.integrations.transformers._names import unsupported
from pagewarp.integrations.transformers._patterns import Pattern


@dataclass
class Padding:
    """The first three are arguments of `pagewarp.attention`, for the rows in their new order."""

    seqused_k: Tensor | None = None
    cache_leftpad: Tensor | None = None
    seqused_q: Tensor | None = None
    key_order: Tensor | None = None
    query_order: Tensor | None = None


def real_keys(attention_mask: Tensor, first_key: int, keys: int) -> Tensor:
    """A static cache has slots past the end of the mask."""
    real = attention_mask[:, first_key : first_key + keys]
    return pad(real, (0, keys - real.shape[1]))


def under_causal_mask(
    pattern: Pattern, real: Tensor | None, used: Tensor, queries: int, first_key: int
) -> tuple[Pattern, Padding]:
    """The last query is on slot `used` - 1. Right padding is hidden from every real token."""
    if real is None and not pattern.chunk:
        return pattern, Padding(used)
    first_seen, last_seen = (
        (pattern.first_key(used + first_key - back) - first_key).clamp(min=0).int()
        for back in (queries, 1)
    )
    if real is None:  # pagewarp counts chunks from the left pad.
        return pattern, Padding(used, first_seen)

    slots = torch.arange(real.shape[1], device=real.device)
    if pattern.chunk:
        real = real & (slots >= first_seen[:, None])
    leftpad = _leading(real).minimum(used)
    has_gaps = _has_gaps(real)
    if pattern.chunk_origin is not None:
        shift = (leftpad + first_key - pattern.chunk_origin) % pattern.chunk
        has_gaps |= (shift != 0) & (leftpad < used)
    if not has_gaps.any():
        return pattern, Padding(used, leftpad)

    if pattern.is_local and (first_seen != last_seen).any():
        raise _gaps_would_shrink()
    is_used = slots < used[:, None]
    real = real & is_used & (slots >= first_seen[:, None])
    own = real.gather(1, (used[:, None] - queries + slots[:queries]).long())
    padding = Padding(used, used - real.sum(1, dtype=torch.int32))
    padding.key_order, padding.query_order = _padding_first(real | ~is_used), _padding_first(own)
    return replace(pattern, reach=None, chunk=0, chunk_origin=None), padding


def under_bidirectional_mask(pattern: Pattern, real: Tensor | None) -> tuple[Pattern, Padding]:
    if real is None:
        return pattern, Padding()
    keys, count = real.shape[1], real.sum(1, dtype=torch.int32)
    if pattern.reach is not None and pattern.reach >= keys - 1:
        pattern = replace(pattern, reach=None)
    if not _has_gaps(real).any():
        leftpad = _leading(real)
        used = leftpad + count
        # A window is placed from the last query and the last key.
        return pattern, Padding(used, leftpad, seqused_q=used if pattern.is_local else None)
    if pattern.is_local:
        raise _gaps_would_shrink()
    return pattern, Padding(cache_leftpad=keys - count, key_order=_padding_first(real))


def reordered(tokens: Tensor, order: Tensor | None) -> Tensor:
    """`tokens` is [rows, tokens, heads, dim]."""
    return tokens if order is None else tokens.take_along_dim(order[..., None, None], 1)


def restored(tokens: Tensor, order: Tensor | None) -> Tensor:
    return tokens if order is None else reordered(tokens, order.argsort(1))


def _leading(real: Tensor) -> Tensor:
    return (real.cumsum(1) == 0).sum(1, dtype=torch.int32)


def _has_gaps(real: Tensor) -> Tensor:
    return real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1


def _padding_first(real: Tensor) -> Tensor:
    return real.byte().argsort(dim=1, stable=True)


def _gaps_would_shrink() -> ValueError:
    """A window or a chunk counts the padding in it."""
    return unsupported(
        "padding between tokens in a text that is longer than the model's window or chunk"
    )
