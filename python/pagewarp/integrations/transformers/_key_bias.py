"""Doge's "dynamic mask" also adds a learned number to all the logits of each key.

Such a bias is a product of two more columns of the queries and the keys, so it needs no kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_COLUMNS = 8  # Widths are multiples of this.


def is_in_mask_of(module: Any) -> bool:
    """Told by name: a bias that is equal for all queries may still have a gradient for each."""
    return type(module).__name__ == "DogeAttention"


def folded(q: Tensor, k: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Wider queries and keys, and a boolean mask. `q` and `k` are [batch, tokens, heads, dim]."""
    group = q.shape[2] // k.shape[2]
    # A bias is an exponential, and a hidden key's entry is negative. A group's heads share both.
    bias = mask[:, ::group].max(2).values.clamp(min=0).transpose(1, 2).float() / scale
    # A shift changes no weight. This one takes out of the bias's gradient a sum that should be 0,
    # and is all rounding in 16 bits.
    bias = bias - bias.sum(1, keepdim=True) / (bias > 0).sum(1, keepdim=True).clamp(min=1)
    rounded = bias.to(k.dtype)
    rest = (bias - rounded).detach().to(k.dtype)
    columns = pad(torch.stack([rounded, rest], -1), (0, _COLUMNS - 2))
    return pad(q, (0, _COLUMNS), value=1), torch.cat([k, columns], -1), mask >= 0
