"""The mask that a model asks for. Every other form of it is derived from this one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import pad


@dataclass(frozen=True)
class Description:
    """`function` counts from the start of the text, and the tensors from the first key."""

    batch: int
    queries: int
    keys: int
    first_query: int | Tensor  # A static cache keeps it on the device.
    first_key: int
    function: Callable[..., Any]
    real: Tensor | None  # [batch, keys]: those that are no padding.
    dtype: torch.dtype
    device: torch.device
    documents: Tensor | None = None  # [batch, keys]: a number for each, if `function` has none.

    def sees(self, entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The whole mask, as a `mask_mod`."""
        position = query + self.first_query
        visible: Tensor = self.function(entry, head, position, key + self.first_key).bool()
        if self.real is not None:
            visible = visible & self.real[entry, key]
        if self.documents is not None:
            visible = visible & (self.documents[entry, position] == self.documents[entry, key])
        return visible

    def additive(self) -> Tensor:
        """[batch, 1, queries, keys], as eager attention gets it."""
        sizes = self.batch, 1, self.queries, self.keys
        # FlexAttention would count a method's `self` among its arguments.
        visible = create_mask(partial(Description.sees, self), *sizes, self.device)
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return zero.where(visible, torch.finfo(self.dtype).min)

    def divided(self, ends: Tensor) -> "Description":
        """`ends` is [batch, queries - 1]: whether a new document follows each token."""
        return replace(self, documents=pad(ends, (1, self.keys - self.queries)).cumsum(1))

    def of_last(self, queries: int) -> "Description":
        return replace(self, queries=queries, first_query=self.first_query + self.queries - queries)
