"""The attention function that transformers' layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad
from transformers import AttentionInterface

import pagewarp
from pagewarp.integrations.transformers import _key_bias, _wide_heads
from pagewarp.integrations.transformers._lazy_mask import LazyMask
from pagewarp.integrations.transformers._masking import masking
from pagewarp.integrations.transformers._names import NAME, unsupported
from pagewarp.integrations.transformers._precision import attention_type

# What some models hand to their attention function, and would be wrong without.
_REFUSED_OPTIONS = "position_bias", "head_mask", "block_table", "sinks"
_WIDEST_PLAIN_HEAD = 256  # Wider keys that are their own values mean latent attention.


def _check_options(module: Any, options: dict[str, Any]) -> None:
    if options.get("output_attentions"):
        raise unsupported("output_attentions")
    for name in _REFUSED_OPTIONS:
        if options.get(name) is not None:
            raise unsupported(f"{name}, as in {type(module).__name__}")


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, **options: Any) -> Tensor:
    """Copies what the kernels cannot read in place, such as heads of 26 columns."""
    width, value_width = q.shape[-1], v.shape[-1]
    if width % 8 or value_width % 8 or q.stride(-1) * k.stride(-1) * v.stride(-1) != 1:
        q, k, v = (pad(x, (0, -x.shape[-1] % 8)).contiguous() for x in (q, k, v))
        scale = width**-0.5 if scale is None else scale
        return _attend(q, k, v, scale, **options)[..., :value_width].contiguous()
    out: Tensor = pagewarp.attention(q, k, v, scale=scale, **options)
    return out


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    # In continuous batching, releases 5.19 to 5.23 leave this update to the attention function. It
    # also picks the layer's offsets.
    if isinstance(options.get("cu_seq_lens_k"), dict):
        key, value = options["cache"].update(key, value, module.layer_idx, options)
    _check_options(module, options)
    dtype = attention_type(module, query, key, value)
    if value is key and key.shape[-1] > _WIDEST_PLAIN_HEAD:
        value = value.clone()
    q, k, v = (tensor.to(dtype).transpose(1, 2) for tensor in (query, key, value))
    if q.shape[0] != k.shape[0]:  # Granite Speech has one set of queries for all its windows.
        batch = torch.broadcast_shapes(q.shape[:1], k.shape[:1])
        q, k, v = (tensor.expand(*batch, -1, -1, -1).contiguous() for tensor in (q, k, v))
    rows = q.shape[:2]
    if isinstance(attention_mask, Tensor) and _key_bias.is_in_mask_of(module):
        scaling = q.shape[-1] ** -0.5 if scaling is None else scaling
        q, k, attention_mask = _key_bias.folded(q, k, attention_mask, scaling)
    dropout = dropout if dropout and module.training else 0.0
    arguments = masking(module, attention_mask, q, k, sliding_window, options) | {
        "softcap": softcap or 0.0,
        "sinks": s_aux if s_aux is None or s_aux.dtype == q.dtype else s_aux.float(),
        "dropout": dropout,
    }
    if _wide_heads.takes(k, v, arguments):
        layer = type(module).__name__
        return _wide_heads.attention(layer, q, k, v, scaling, dropout), None
    if "cu_seqlens_q" not in arguments:
        return _attend(q, k, v, scaling, **arguments), None
    q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
    out = _attend(q, k, v, scaling, **arguments)
    return out.view(*rows, *out.shape[-2:]), None


def register() -> None:
    AttentionInterface.register(NAME, attention)
