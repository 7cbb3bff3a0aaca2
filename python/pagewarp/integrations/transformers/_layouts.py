"""Says a model's mask in the cheapest arguments that pagewarp has for it.

Padding on either side is a pair of lengths, and packed documents are offsets. Padding between
tokens is a custom mask of one row. Only other masks are evaluated for every query and key.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import pagewarp
from pagewarp._core.mask_bitmaps import BLOCK
from pagewarp.integrations.transformers import _documents
from pagewarp.integrations.transformers._description import Description
from pagewarp.integrations.transformers._patterns import Pattern, pattern_of


@dataclass(frozen=True)
class Layout:
    pattern: Pattern
    lengths: dict[str, Tensor] = field(default_factory=dict)  # As `pagewarp.attention` names them.
    custom: pagewarp.Mask | None = None
    has_one_row: bool = False  # `custom` is the same for all queries, of which it has one block.

    @property
    def is_plain(self) -> bool:
        """Whether it needs neither a custom mask nor packed tokens."""
        return self.custom is None and "cu_seqlens_q" not in self.lengths

    @property
    def suits_any_queries(self) -> bool:
        """Whether all of a sequence's queries see the same keys."""
        if self.pattern.causal or self.pattern.is_local:
            return False
        return self.is_plain or self.has_one_row

    def arguments(self, queries: int) -> dict[str, Any]:
        """Of `pagewarp.attention`."""
        arguments = self.pattern.arguments() | self.lengths
        if (mask := self.custom) is None:
            return arguments
        if self.has_one_row:
            intervals, blocks = mask.intervals[:, :, :1].expand(-1, -1, queries, -1), mask.blocks
            if blocks is not None:
                blocks = blocks.expand(-1, -1, (queries + BLOCK - 1) // BLOCK, -1)
            mask = pagewarp.Mask(intervals, mask.keys, blocks, mask.bitmaps, mask.seen)
        return arguments | {"mask": mask}

    def to(self, device: Any, non_blocking: bool) -> "Layout":
        lengths = {
            name: x.to(device, non_blocking=non_blocking) for name, x in self.lengths.items()
        }
        custom = None if self.custom is None else self.custom.to(device, non_blocking)
        return replace(self, lengths=lengths, custom=custom)


def layout_of(mask: Description) -> Layout:
    pattern, layout = pattern_of(mask.function, mask.first_query), None
    if pattern is not None:
        if pattern.documents is not None or mask.documents is not None:
            layout = _packed(mask, pattern)
        elif pattern.causal:
            layout = _causal(mask, pattern)
        else:
            layout = _bidirectional(mask, pattern)
    if layout is not None:
        return layout
    custom = pagewarp.make_mask(mask.sees, mask.batch, None, mask.queries, mask.keys, mask.device)
    return Layout(Pattern(), custom=custom)


def _is_square(mask: Description) -> bool:
    """Whether the queries are known to be the keys' own tokens."""
    is_aligned = isinstance(mask.first_query, int) and mask.first_query == mask.first_key
    return is_aligned and mask.queries == mask.keys


def _packed(mask: Description, pattern: Pattern) -> Layout | None:
    if pattern.documents is not None:
        # Releases differ on where the chunks of such a document begin.
        if pattern.chunk or not _is_square(mask):
            return None
        return _by_offsets(pattern, pattern.documents)
    assert mask.documents is not None
    if _is_square(mask):
        return _by_offsets(pattern, mask.documents)

    # A static cache has slots between one row's tokens and the next's.
    positions = torch.arange(mask.queries, device=mask.device) + mask.first_query
    begin = torch.searchsorted(mask.documents, mask.documents[:, positions].contiguous())
    if pattern.chunk:
        begin = positions - (positions - begin) % pattern.chunk
    if pattern.reach is not None:
        begin = begin.maximum(positions - pattern.reach)
    custom = pagewarp.interval_mask((begin[:, None], positions + 1), keys=mask.keys)
    return Layout(Pattern(), custom=custom)


def _by_offsets(pattern: Pattern, documents: Tensor) -> Layout:
    if (offsets := _documents.offsets(documents.diff() != 0)) is None:
        return Layout(pattern)
    return Layout(pattern, {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets})


def _causal(mask: Description, pattern: Pattern) -> Layout | None:
    """Right padding needs no argument, since it is hidden from every real token."""
    real, first_key = mask.real, mask.first_key
    # The last query is on slot `used` - 1. A static cache has more slots.
    used = torch.full(
        (mask.batch,), mask.queries - first_key, dtype=torch.int32, device=mask.device
    )
    used += mask.first_query
    if pattern.chunk:  # pagewarp counts chunks from the left pad.
        first_seen = (pattern.first_key(used + first_key - mask.queries) - first_key).clamp(min=0)
        if real is None:
            return Layout(pattern, {"seqused_k": used, "cache_leftpad": first_seen.int()})
        real = real & (torch.arange(mask.keys, device=mask.device) >= first_seen[:, None])
    if real is None:
        return Layout(pattern, {"seqused_k": used})

    leftpad, has_gaps = _leading(real).minimum(used), _has_gaps(real)
    if pattern.chunk_origin is not None:
        shift = (leftpad + first_key - pattern.chunk_origin) % pattern.chunk
        has_gaps |= (shift != 0) & (leftpad < used)
    if not has_gaps.any():
        return Layout(pattern, {"seqused_k": used, "cache_leftpad": leftpad})
    if pattern.chunk:
        return None
    return Layout(pattern, {"seqused_k": used}, _one_row(real), has_one_row=True)


def _bidirectional(mask: Description, pattern: Pattern) -> Layout | None:
    if pattern.is_local and not _is_square(mask):
        return None
    if (real := mask.real) is None:
        return Layout(pattern)
    if pattern.reach is not None and pattern.reach >= mask.keys - 1:
        pattern = replace(pattern, reach=None)
    if _has_gaps(real).any():
        return Layout(pattern, custom=_one_row(real), has_one_row=True)
    leftpad = _leading(real)
    used = leftpad + real.sum(1, dtype=torch.int32)
    lengths = {"seqused_k": used, "cache_leftpad": leftpad}
    # A window is placed from the last query and the last key.
    return Layout(pattern, lengths | {"seqused_q": used} if pattern.is_local else lengths)


def _one_row(real: Tensor) -> pagewarp.Mask:
    return pagewarp.make_mask(real[:, None, None], queries=BLOCK)


def _leading(real: Tensor) -> Tensor:
    return (real.cumsum(1) == 0).sum(1, dtype=torch.int32)


def _has_gaps(real: Tensor) -> Tensor:
    return real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1
