"""The ranges of an engine's step whose tokens see each other, as an image's do in Gemma 3."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp import Mask

_REQUEST_BITS = 32  # A place is a request's index, above a position in it.


class ImageRange(NamedTuple):
    """The positions of a request from `begin` to before `end`. Ranges do not overlap."""

    request: int
    begin: int
    end: int

    def looks_ahead(self, cached: int, length: int) -> bool:
        """Whether a query sees a later key, in a step from `cached` tokens to `length`."""
        return min(self.end, length) - max(self.begin, cached) > 1


class StepImages:
    """The first layer to ask makes the mask, and later layers reuse it. No graph may hold it.

    `offsets` and `lengths` are the step's, on the device, and `longest` bounds the lengths.
    """

    def __init__(
        self, ranges: Iterable[ImageRange], offsets: Tensor, lengths: Tensor, longest: int
    ) -> None:
        self.ranges = sorted(ranges)
        self._offsets, self._lengths, self._longest = offsets, lengths, longest
        self._mask: Mask | None = None

    def mask(self, tokens: int) -> Mask:
        """In place of the causal mask. Only a layer knows to how many `tokens` a step is padded."""
        if self._mask is None or self._mask.intervals.shape[1] != tokens:
            intervals = self._offsets.new_zeros(1, tokens, 2)
            intervals[0, :, 1] = self._ends(tokens)
            # A request's last query sees all of its keys. So `interval_mask` would find nothing
            # unseen, with a temporary of requests times keys that the engine has left no room for.
            self._mask = Mask(intervals, self._longest)
        return self._mask

    def _ends(self, tokens: int) -> Tensor:
        """Past each token's last key. The host's lengths may be too long, so it does not count."""
        offsets = self._offsets
        token = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
        request = torch.bucketize(token, offsets[1:-1], right=True)
        origin = request << _REQUEST_BITS
        place = origin + token + (self._lengths - offsets[1:])[request]
        # The range that began last is the token's own, or it ends before the token.
        begins, ends = self._places()
        latest = torch.bucketize(place, begins[1:], right=True)
        return torch.maximum(place + 1, ends[latest]) - origin

    def _places(self) -> Tensor:
        """[2, 1 + ranges]: the begins and the ends, after those of an empty range."""
        ranges = [ImageRange(0, 0, 0), *self.ranges]
        begins = [(each.request << _REQUEST_BITS) + each.begin for each in ranges]
        ends = [(each.request << _REQUEST_BITS) + each.end for each in ranges]
        places = torch.tensor([begins, ends], device="cpu", pin_memory=self._offsets.is_cuda)
        return places.to(self._offsets.device, non_blocking=True)
