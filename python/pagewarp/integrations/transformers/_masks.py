"""The mask function that transformers' models call."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function

from pagewarp.integrations.transformers._checks import runs_attention
from pagewarp.integrations.transformers._description import Description
from pagewarp.integrations.transformers._forward import forward
from pagewarp.integrations.transformers._lazy_mask import LazyMask
from pagewarp.integrations.transformers._masking import is_eager_only
from pagewarp.integrations.transformers._names import NAME, unsupported
from pagewarp.integrations.transformers._patterns import may_pack

# These add to their mask only if `isinstance` finds it a tensor.
_NEED_TENSORS = ("deepseek_v4",)


@cache
def _model_of(config_type: Any) -> Any:
    """None if transformers names no class for it, or one that it does not export."""
    for mapping in MODEL_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING:  # TrOCR is only in the second.
        with suppress(KeyError, ValueError):
            return mapping[config_type]
    return None


@cache
def _with_own_attention(config_type: Any) -> str | None:
    """The name of the configuration's model, if that never calls an attention function."""
    model = _model_of(config_type)
    if hasattr(model, "_can_set_attn_implementation") and not model._can_set_attn_implementation():
        return str(model.__name__)
    return None


def _knows_only_eager(config_type: Any) -> bool:
    """Such a model may count on getting no mask where eager attention gets none.

    Informer hands one mask to layers of its own, between which it halves the tokens.
    """
    return (model := _model_of(config_type)) is not None and is_eager_only(model.__module__)


def _real_keys(attention_mask: Tensor, batch: int, first_key: int, keys: int) -> Tensor:
    """A static cache has slots past the end of the mask."""
    if attention_mask.ndim != 2:
        raise unsupported(f"an attention_mask of {attention_mask.ndim} dimensions; expected 2 or 4")
    real = attention_mask[:batch, first_key : first_key + keys].bool()
    return pad(real, (0, keys - real.shape[1]))


def _mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | LazyMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device,
    config: Any = None,
    allow_is_bidirectional_skip: bool = False,
    **_: object,
) -> LazyMask | Tensor | None:
    # As one part of a model that runs on pagewarp, it has been named in a warning.
    own = _with_own_attention(config.__class__)
    if own and not (forward.running and runs_attention(forward.outermost)):
        raise unsupported(f"{own}, which has attention code of its own")
    if isinstance(attention_mask, LazyMask):
        return attention_mask
    hides_nothing = attention_mask is None and mask_function is bidirectional_mask_function
    if hides_nothing and allow_is_bidirectional_skip and _knows_only_eager(config.__class__):
        return None
    real = None
    if attention_mask is not None:
        real = _real_keys(attention_mask, batch_size, kv_offset, kv_length)
    description = Description(
        batch=batch_size,
        queries=q_length,
        keys=kv_length,
        # A static cache advances its own in place.
        first_query=q_offset.clone().view(()) if isinstance(q_offset, Tensor) else q_offset,
        first_key=kv_offset,
        function=mask_function,
        real=real,
        dtype=dtype if dtype.is_floating_point else torch.float32,
        device=torch.device(device),
    )
    may_start_text = kv_offset == 0 and (isinstance(q_offset, Tensor) or q_offset == 0)
    may_be_packed = may_start_text and 1 < q_length <= kv_length and may_pack(mask_function)
    mask = LazyMask(description, may_be_packed)
    return mask.tensor() if own or getattr(config, "model_type", None) in _NEED_TENSORS else mask


def register() -> None:
    # A tracer can follow neither closure cells nor the checks that read the padding on the host.
    AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))
