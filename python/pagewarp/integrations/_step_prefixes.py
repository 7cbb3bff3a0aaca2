"""The shared prefixes of an engine's step, which neither engine tells a back end."""

from functools import cached_property

import torch
from torch import Tensor

import pagewarp
from pagewarp._core.ops import PREFIXES_SIZE

_MAX_BATCH = 1024  # Of `pagewarp.find_prefixes`.
_MAX_ROWS = 16  # Of a sequence and KV head. `pagewarp.attention` shares nothing among more.


class StepPrefixes:
    """The first layer to ask finds them, each time that it runs, and later layers reuse them.

    So a CUDA graph that holds the layers holds the search too, and no replay sees an old table's.
    """

    def __init__(self) -> None:
        self._first_layer: object = None
        self._found: Tensor | None = None

    def for_layer(
        self,
        layer: object,
        q: Tensor,
        k: Tensor,
        *,
        table: Tensor,
        lengths: Tensor,
        offsets: Tensor,
        longest_query: int,
        rows: Tensor | None = None,
    ) -> Tensor | None:
        """None for a step that is not one of decoding. `layer` sees all of a sequence's keys."""
        decodes = 0 < longest_query * q.shape[-2] <= _MAX_ROWS * k.shape[-2]
        if not (decodes and 1 < len(lengths) <= _MAX_BATCH) or torch.compiler.is_compiling():
            return None
        if self._first_layer is None or self._first_layer is layer:
            self._first_layer = layer
            # The search writes all that attention reads, so this saves the launch of a fill.
            out = lengths.new_empty(PREFIXES_SIZE, dtype=torch.int32)
            self._found = pagewarp.find_prefixes(
                table, lengths, k.shape[1], cu_seqlens_q=offsets, cache_batch_idx=rows, out=out
            )
        return self._found


class WithPrefixes:
    """The base of an engine's step."""

    @cached_property
    def prefixes(self) -> StepPrefixes:
        """No field, so that a copy with another table finds its own."""
        return StepPrefixes()
