"""The attention function that transformers' layers call."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, PreTrainedModel

import pagewarp
from pagewarp.integrations.transformers import _documents
from pagewarp.integrations.transformers._masks import Mask
from pagewarp.integrations.transformers._names import NAME, unsupported
from pagewarp.integrations.transformers._padding import Padding, reordered, restored
from pagewarp.integrations.transformers._patterns import Pattern
from pagewarp.integrations.transformers._precision import attention_type

# What some models hand to their attention function, and would be wrong without.
_REFUSED_OPTIONS = (
    "position_bias",
    "head_mask",
    "indices",
    "block_indices",
    "block_table",
    "sinks",
)


def _check_options(module: Any, dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise unsupported(f"dropout, which is {dropout}; set the model's attention dropout to 0")
    if options.get("output_attentions"):
        raise unsupported("output_attentions")
    for name in _REFUSED_OPTIONS:
        if options.get(name) is not None:
            raise unsupported(f"{name}, as in {type(module).__name__}")


def _check_mask(module: Any, mask: object, sizes: tuple[int, int], options: dict[str, Any]) -> None:
    layer = type(module).__name__
    if not isinstance(mask, Mask):
        raise unsupported(
            f"a ready-made attention_mask, as {layer} got; expected [batch, tokens] of 0 and 1"
        )
    if mask.real is not None and options.get("cu_seq_lens_q") is not None:
        raise unsupported("cu_seq_lens_q together with an attention_mask")
    if mask.pattern.causal or mask.pattern.is_local or mask.offsets is not None:
        fits = sizes == mask.sizes
    else:  # All queries see the same keys.
        fits = mask.real is None or sizes[1] == mask.sizes[1]
    # A layer that adds keys of its own may extend the mask only if that is a tensor.
    # Continuous batching gathers keys that no mask is told of.
    if not fits and "read_index" not in options:
        raise unsupported(
            f"{mask.model}, whose {layer} has {sizes[0]} queries and {sizes[1]} keys "
            f"under a mask made for {mask.sizes[0]} and {mask.sizes[1]}"
        )


@cache
def _is_eager_only(file: str) -> bool:
    """Nothing reads `is_causal` in such a model, and BridgeTower's is wrong."""
    return file.startswith("transformers.models.") and not any(
        issubclass(each, PreTrainedModel) and (each._supports_sdpa or each._supports_flash_attn)
        for each in vars(sys.modules[file]).values()
        if isinstance(each, type)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _heeds_is_causal(file: str) -> bool:
    """A tracer would look past the cache, and warn of that."""
    return not _is_eager_only(file)


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    if options.get("is_causal") is not None:
        return bool(options["is_causal"])
    if not getattr(module, "is_causal", False):
        return False
    return options.get("cu_seq_lens_q") is not None or _heeds_is_causal(type(module).__module__)


def _pattern_without_mask(module: Any, window: int | None, options: dict[str, Any]) -> Pattern:
    if not _is_causal(module, options):
        if window is not None:  # Eager attention would ignore it, and FlashAttention would not.
            raise unsupported(
                f"a window without a mask or is_causal, as in {type(module).__name__}"
            )
        return Pattern()
    if getattr(module.config, "attention_chunk_size", None):
        raise unsupported("attention_chunk_size without a mask")
    return Pattern(causal=True, reach=None if window is None else window - 1)


def _offsets(mask: Mask | None, options: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Of the queries and the keys, if they are packed."""
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        if options.get("cu_seq_lens_k") is None:
            raise unsupported("cu_seq_lens_q without cu_seq_lens_k")
        return offsets.int(), options["cu_seq_lens_k"].int()
    if mask is None:
        return None
    if mask.may_be_packed:  # It was made outside the model's `forward`.
        mask.find_documents(options.get("position_ids"))
    if mask.offsets is not None and mask.pattern.chunk:
        raise unsupported(f"packed position_ids with chunked attention, as in {mask.model}")
    return None if mask.offsets is None else (mask.offsets, mask.offsets)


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
    attention_mask: Mask | None,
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
    mask = attention_mask
    _check_options(module, dropout, options)
    if mask is None:
        pattern, padding = _pattern_without_mask(module, sliding_window, options), Padding()
    else:
        _check_mask(module, mask, (query.shape[2], key.shape[2]), options)
        pattern, padding = mask.pattern, mask.padding
    dtype = attention_type(module, query, key, value)
    q, k, v = (tensor.to(dtype).transpose(1, 2) for tensor in (query, key, value))
    rows = q.shape[:2]
    common = pattern.arguments() | {
        "softcap": softcap or 0.0,
        "sinks": s_aux if s_aux is None or s_aux.dtype == q.dtype else s_aux.float(),
    }

    if (offsets := _offsets(mask, options)) is not None:
        if options.get("cu_seq_lens_q") is None:
            k, v = k[:, : rows[1]], v[:, : rows[1]]  # A static cache has more slots.
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        out = _attend(q, k, v, scaling, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], **common)
        return out.view(*rows, *out.shape[-2:]), None

    has_positions = _documents.forward.positions is not None
    if mask is None and pattern.causal and has_positions and 1 < rows[1] == k.shape[1]:
        _documents.refuse_if_packed(type(module).__name__, *rows)
    out = _attend(
        reordered(q, padding.query_order),
        reordered(k, padding.key_order),
        reordered(v, padding.key_order),
        scaling,
        seqused_q=padding.seqused_q,
        seqused_k=padding.seqused_k,
        cache_leftpad=padding.cache_leftpad,
        **common,
    )
    return restored(out, padding.query_order), None


def register() -> None:
    AttentionInterface.register(NAME, attention)
