"""SGLang's batches as pagewarp's offsets, lengths, tables and trees. Nothing here imports SGLang.

No function reads a device tensor on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagewarp.integrations._image_ranges import StepImages
from pagewarp.integrations._step_prefixes import WithPrefixes


@dataclass
class Step(WithPrefixes):
    """One forward pass, for every layer."""

    offsets: Tensor
    lengths: Tensor
    table: Tensor
    window_table: Tensor | None  # For the layers that keep their keys in a pool of their own.
    longest_query: int
    tree_mask: Tensor | None = None
    tree_keys: int = 0
    causal: bool = True
    rows: Tensor | None = None  # Each request's row, if `table` is SGLang's own and not a copy.
    is_whole: bool = False  # The host knows that no request has keys from before this step.
    images: StepImages | None = None


@dataclass
class Requests:
    """Where the keys of each request lie."""

    req_to_token: Tensor  # [rows, positions] slots, which fill whole pages in order.
    page_size: int
    to_window_slots: Callable[[Tensor], Tensor] | None = None

    @property
    def is_page_table(self) -> bool:
        """Whether every layer can read `req_to_token` as it is."""
        return self.page_size == 1 and self.to_window_slots is None

    @property
    def pages_in_row(self) -> int:
        return -(-self.req_to_token.shape[1] // self.page_size)

    def step(
        self,
        rows: Tensor,
        lengths: Tensor,
        longest: int,
        queries: Tensor | int,
        *,
        in_place: bool = False,
    ) -> Step:
        """`lengths` count the step's own keys, and `longest` bounds them.

        A step `in_place` gathers no table, so `req_to_token` must stand until its last layer ends.
        """
        if isinstance(queries, int):
            offsets = torch.arange(
                0, (len(rows) + 1) * queries, queries, dtype=torch.int32, device=rows.device
            )
        else:
            offsets = pad(queries.cumsum(0, dtype=torch.int32), (1, 0))
        longest_query = queries if isinstance(queries, int) else 0
        if in_place:
            table = self.req_to_token
            return Step(offsets, lengths.int(), table, None, longest_query, rows=rows.int())
        firsts = self.req_to_token[:, : max(longest, 1) : self.page_size][rows]
        window_table = None
        if self.to_window_slots is not None:
            window_table = self._pages(self.to_window_slots(firsts))
        return Step(offsets, lengths.int(), self._pages(firsts), window_table, longest_query)

    def draft_step(
        self,
        rows: Tensor,
        lengths: Tensor,
        longest: int,
        branches: int,
        steps: int,
        index: int,
        *,
        in_place: bool = False,
    ) -> Step:
        """Step `index` of a draft. After `lengths` keys, each branch has `steps` slots in a row."""
        keys = branches * steps
        lengths = lengths + (1 if branches == 1 else keys)
        first = self.step(rows, lengths, longest + keys, branches, in_place=in_place)
        if branches > 1:
            starts = torch.arange(0, keys, steps, device=rows.device)
            first.tree_mask = (1 << starts).repeat(len(rows))
            first.tree_keys, first.causal = keys, False
        return later_draft_step(first, index) if index else first

    def _pages(self, slots: Tensor) -> Tensor:
        return (slots if self.page_size == 1 else slots // self.page_size).int()


def later_draft_step(first: Step, index: int) -> Step:
    """Step `index` of a draft from its step 0, whose tables already hold the keys of all steps."""
    if first.tree_mask is None:
        return replace(first, lengths=first.lengths + index)
    return replace(first, tree_mask=first.tree_mask * ((2 << index) - 1))  # One bit becomes a run.


def tree_words(mask: Tensor, lengths: Tensor, drafts: int, *, covers_context: bool) -> Tensor:
    """Packs SGLang's flat tree mask, which has a row of booleans for each draft of each request.

    A row has a column for each draft, after one for each of `lengths` if it `covers_context`.
    Requests that only pad a CUDA graph have no rows, and get whatever the mask ends in.
    """
    if not mask.numel():  # An idle rank replays its graph on padding alone.
        return lengths.new_full((len(lengths) * drafts,), -1, dtype=torch.int64)
    skipped = lengths if covers_context else torch.zeros_like(lengths)
    ends = (skipped.long() + drafts).repeat_interleave(drafts).cumsum(0)
    bits = torch.arange(drafts, device=mask.device)
    places = (ends[:, None] - drafts + bits).clamp_(max=mask.numel() - 1)
    return (mask.flatten()[places].long() << bits).sum(1)


class GraphBuffers:
    """Tensors at fixed addresses, which CUDA graphs of any batch size up to `batch` read."""

    def __init__(self, requests: Requests, batch: int, tokens: int) -> None:
        zeros = requests.req_to_token.new_zeros
        tables = 1 if requests.to_window_slots is None else 2
        self._offsets = zeros(batch + 1, dtype=torch.int32)
        self._lengths = zeros(batch, dtype=torch.int32)
        self._rows = zeros(batch, dtype=torch.int32)
        self._tables = zeros(tables, batch, requests.pages_in_row, dtype=torch.int32)
        self._words = zeros(tokens, dtype=torch.int64)

    def hold(self, step: Step) -> Step:
        """Copies `step` in. Its tables come back at full width, with stale entries at the end."""
        batch = len(step.lengths)
        held = replace(
            step,
            offsets=self._offsets[: batch + 1].copy_(step.offsets),
            lengths=self._lengths[:batch].copy_(step.lengths),
        )
        if step.tree_mask is not None:
            held.tree_mask = self._words[: len(step.tree_mask)].copy_(step.tree_mask)
        if step.rows is not None:
            held.rows = self._rows[:batch].copy_(step.rows)
            return held
        pages = step.table.shape[1]
        held.table = self._tables[0, :batch]
        held.table[:, :pages] = step.table
        if step.window_table is not None:
            held.window_table = self._tables[1, :batch]
            held.window_table[:, :pages] = step.window_table
        return held
