"""Heads that are wider than any kernel's, which PyTorch computes in pagewarp's place.

Florence-2 attends across channels, so a head has a column for each patch. Emu3's image tokeniser
has one head of 1024 columns. Neither has a mask.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pagewarp._core.ops import MAX_WIDTH
from pagewarp.integrations.transformers._patterns import Pattern

_PLAIN = Pattern().arguments() | {"softcap": 0.0, "sinks": None}


def takes(k: Tensor, v: Tensor, arguments: dict[str, Any]) -> bool:
    """`arguments` are those of `pagewarp.attention`."""
    return max(k.shape[-1], v.shape[-1]) > MAX_WIDTH and all(
        name in _PLAIN and not isinstance(value, Tensor) and value == _PLAIN[name]
        for name, value in arguments.items()
        if name != "dropout"
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(layer: str) -> None:
    warnings.warn(
        f"pagewarp does not run {layer}, whose heads are wider than {MAX_WIDTH}; PyTorch's "
        "scaled_dot_product_attention does",
        stacklevel=1,
    )


def attention(
    layer: str, q: Tensor, k: Tensor, v: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """Takes and returns [batch, tokens, heads, dim]."""
    _warn(layer)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out = scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.transpose(1, 2).contiguous()
