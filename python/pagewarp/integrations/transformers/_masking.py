"""Picks how one layer's call says which keys each query sees."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pagewarp.integrations.transformers import _documents, _selections, _tensor_masks
from pagewarp.integrations.transformers._forward import forward
from pagewarp.integrations.transformers._lazy_mask import LazyMask
from pagewarp.integrations.transformers._names import unsupported
from pagewarp.integrations.transformers._patterns import Pattern


@cache
def is_eager_only(file: str) -> bool:
    """Nothing reads `is_causal` in such a model, and BridgeTower's is wrong."""
    return file.startswith("transformers.models.") and not any(
        issubclass(each, PreTrainedModel) and (each._supports_sdpa or each._supports_flash_attn)
        for each in vars(sys.modules[file]).values()
        if isinstance(each, type)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _heeds_is_causal(file: str) -> bool:
    """A tracer would look past the cache, and warn of that."""
    return not is_eager_only(file)


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    if options.get("is_causal") is not None:
        return bool(options["is_causal"])
    if not getattr(module, "is_causal", False):
        return False
    if options.get("cu_seq_lens_q") is not None:
        return True
    # In transformers 5.17, Kosmos-2 calls even the layer that pools an image causal.
    return bool(getattr(module, "is_decoder", True)) and _heeds_is_causal(type(module).__module__)


def _pattern_without_mask(module: Any, window: int | None, options: dict[str, Any]) -> Pattern:
    if not _is_causal(module, options):
        if window is not None and options.get("cu_seq_lens_q") is not None:
            raise unsupported(
                f"a window without a mask or is_causal, as in {type(module).__name__}"
            )
        return Pattern()  # As in eager attention, where only a mask makes a window.
    if getattr(module.config, "attention_chunk_size", None):
        raise unsupported("attention_chunk_size without a mask")
    return Pattern(causal=True, reach=None if window is None else window - 1)


def _given_offsets(mask: object, options: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Of the queries and the keys, if the caller packed them."""
    if (offsets := options.get("cu_seq_lens_q")) is None:
        return None
    if isinstance(mask, LazyMask) and mask.description.real is not None:
        raise unsupported("cu_seq_lens_q together with an attention_mask")
    if options.get("cu_seq_lens_k") is None:
        raise unsupported("cu_seq_lens_q without cu_seq_lens_k")
    return offsets.int(), options["cu_seq_lens_k"].int()


def _packed(pattern: Pattern, offsets: tuple[Tensor, Tensor]) -> dict[str, Any]:
    return pattern.arguments() | {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}


def masking(
    module: Any, mask: Any, q: Tensor, k: Tensor, window: int | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Arguments of `pagewarp.attention`. `q` and `k` are [batch, tokens, heads, dim]."""
    sizes = *q.shape[:2], k.shape[1]
    offsets = _given_offsets(mask, options)
    selection = _selections.selection_in(module, options)
    if mask is None and selection is not None:
        mask = _selections.missing_mask(module, q, k, options)

    if mask is None:
        pattern = _pattern_without_mask(module, window, options)
        if offsets is not None:
            return _packed(pattern, offsets)
        if pattern.causal and forward.positions is not None and 1 < sizes[1] == sizes[2]:
            _documents.refuse_if_packed(type(module).__name__, *sizes[:2])
        return pattern.arguments()

    if isinstance(mask, LazyMask):
        if mask.may_be_packed and offsets is None:  # It was made outside the model's `forward`.
            mask.find_documents(options.get("position_ids"))
        layout = mask.layout
        # Continuous batching gathers keys that no mask is told of.
        serves = mask.serves(*sizes) or ("read_index" in options and layout.custom is None)
        if selection is None:
            if serves and offsets is None:
                return layout.arguments(sizes[1])
            if serves and offsets is not None and layout.custom is None:
                return _packed(layout.pattern, offsets)
        elif serves and offsets is None and layout.is_plain and selection.is_listed(module, k):
            return layout.arguments(sizes[1]) | selection.arguments()
    shape = sizes[0], q.shape[2], *sizes[1:]
    return {"mask": _tensor_masks.made_from(mask, module, shape, selection, offsets)}
