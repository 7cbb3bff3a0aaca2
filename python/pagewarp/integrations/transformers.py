"""Importing this lets transformers take "pagewarp" as its attention and experts implementation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.activations import SiLUActivation
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.integrations import moe
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.versions import require_version

import pagewarp

__all__: list[str] = []

require_version("transformers>=5.17")

_NAME = "pagewarp"
_PAGED_NAME = f"paged|{_NAME}"

# What some models hand to their attention function, and would be wrong without.
_REFUSED_OPTIONS = (
    "position_bias",
    "head_mask",
    "indices",
    "block_indices",
    "block_table",
    "sinks",
)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"pagewarp does not support {what}")


@dataclass(frozen=True)
class _Mask:
    """A causal mask as pagewarp's arguments. It is made once a forward pass, for many layers."""

    window: int | None
    leftpad: Tensor | None = None
    used: Tensor | None = None
    offsets: Tensor | None = None

    # `generate` makes a static cache's masks itself, and then treats them as 4D tensors.
    ndim: ClassVar[int] = 4

    def contiguous(self) -> "_Mask":
        return self


def _mask_terms(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins by "and", each with the values that it captured.

    Its closures are the only full account of a mask, short of evaluating every query and key.
    """
    name = getattr(function, "__qualname__", repr(function))
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return [(name, {})]
    name = name.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        return [term for part in captured["mask_functions"] for term in _mask_terms(part)]
    if name == "remap_positions_for_packed_sequence":  # It keeps distances within a document.
        return _mask_terms(captured["mask_function"])
    return [(name, captured)]


def _document_offsets(documents: Tensor) -> Tensor:
    starts = documents.diff(prepend=documents[:, :1] - 1).flatten().nonzero().flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=documents.numel()).int()


def _left_padding(real: Tensor) -> Tensor:
    """Right padding needs no argument, since the causal mask hides it from every real token."""
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        raise _unsupported("an attention_mask with padding between tokens; pad prompts on the left")
    return (real.cumsum(1) == 0).sum(1, dtype=torch.int32)


@cache
def _check_model(config_type: Any) -> None:
    """One that does not call `_attention` would take a `_Mask` for a tensor."""
    model: Any = MODEL_MAPPING.get(config_type, None)
    if hasattr(model, "_can_set_attn_implementation") and not model._can_set_attn_implementation():
        raise _unsupported(f"{model.__name__}, which has attention code of its own")


def _mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | _Mask | None,
    device: torch.device,
    config: Any = None,
    **_: object,
) -> _Mask:
    _check_model(config.__class__)
    if isinstance(attention_mask, _Mask):
        return attention_mask
    windows, offsets, causal = [], None, False
    for name, captured in _mask_terms(mask_function):
        if name == "causal_mask_function":
            causal = True
        elif name == "sliding_window_overlay":
            windows.append(captured["sliding_window"])
        elif name == "packed_sequence_mask_function" and offsets is None:
            offsets = _document_offsets(captured["packed_sequence_mask"])
        else:
            raise _unsupported(f"the mask {name}; expected a causal one, with or without a window")
    if not causal:
        raise _unsupported("a mask that is not causal")
    window = min(windows, default=None)
    if offsets is not None:
        return _Mask(window, offsets=offsets)

    # A static cache has slots past the last query.
    used = torch.full((batch_size,), q_length - kv_offset, dtype=torch.int32, device=device)
    used += q_offset
    if attention_mask is None:
        return _Mask(window, used=used)
    leftpad = _left_padding(attention_mask[:, kv_offset : kv_offset + kv_length])
    return _Mask(window, leftpad.minimum(used), used)


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """pagewarp casts nothing, and under autocast weights and rotated queries are float32."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return tuple(tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors)


def _check_options(module: Any, mask: object, dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise _unsupported(f"dropout, which is {dropout}; set the model's attention dropout to 0")
    if options.get("output_attentions"):
        raise _unsupported("output_attentions")
    for name in _REFUSED_OPTIONS:
        if options.get(name) is not None:
            raise _unsupported(name)
    if isinstance(mask, _Mask):
        if mask.leftpad is not None and options.get("cu_seq_lens_q") is not None:
            raise _unsupported("cu_seq_lens_q together with an attention_mask")
        return
    if mask is not None:
        raise _unsupported("a ready-made attention_mask; expected [batch, tokens] of 0 and 1")
    causal = options.get("is_causal")
    if not (getattr(module, "is_causal", False) if causal is None else causal):
        raise _unsupported(f"is_causal=False, as in {type(module).__name__}")
    if getattr(module.config, "attention_chunk_size", None):
        raise _unsupported("attention_chunk_size")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | None,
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
    _check_options(module, attention_mask, dropout, options)
    mask = attention_mask or _Mask(sliding_window)
    q, k, v = (tensor.transpose(1, 2) for tensor in _autocast(query, key, value))
    rows = q.shape[:2]
    offsets_q, offsets_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if offsets_q is None:
        offsets_q = offsets_k = mask.offsets
    elif offsets_k is None:
        raise _unsupported("cu_seq_lens_q without cu_seq_lens_k")

    layout: dict[str, Any] = {"cache_leftpad": mask.leftpad, "seqused_k": mask.used}
    if offsets_q is not None and offsets_k is not None:
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        layout = {"cu_seqlens_q": offsets_q.int(), "cu_seqlens_k": offsets_k.int()}
    out = pagewarp.attention(
        q,
        k,
        v,
        causal=True,
        window=(-1, -1) if mask.window is None else (mask.window - 1, 0),
        scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux if s_aux is None or s_aux.dtype == q.dtype else s_aux.float(),
        **layout,
    )
    return out.view(*rows, *out.shape[-2:]), None


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Continuous batching, up to release 5.18, where each implementation has a paged twin."""
    indices = options["read_index"], options["write_index"]
    gathered = options["cache"].update(key, value, module.layer_idx, *indices)
    key, value = (tensor.transpose(0, 1)[None] for tensor in gathered)
    if isinstance(offsets := options["cu_seq_lens_k"], dict):
        kind = "sliding_attention" if options.get("sliding_window") else "full_attention"
        options["cu_seq_lens_k"] = offsets[kind]
    return _attention(module, query, key, value, attention_mask, **options)


def _keep_in_continuous_batching() -> None:
    """transformers swaps in FlashAttention where it can, and lately refuses a name not its own.

    It has no hook for that choice, so its method is wrapped. Other models take the usual path.
    """
    managers: Any = ContinuousBatchingManager
    switch = managers.switch_to_cb_friendly_attn

    @wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != _NAME:
            switch(manager, model, *args, **kwargs)
        elif "paged|sdpa" in ALL_ATTENTION_FUNCTIONS:  # This release has paged twins.
            model.set_attn_implementation(_PAGED_NAME)
            manager._original_attn_impl = _NAME

    managers.switch_to_cb_friendly_attn = switch_others


def _has_plain_swiglu(module: Any) -> bool:
    return (
        getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
        and isinstance(module.act_fn, torch.nn.SiLU | SiLUActivation)
        and module.gate_up_proj.shape[-1 if module.is_transposed else -2] % 16 == 0
    )


def _align_weights(module: Any) -> None:
    """On the CPU, loaded weights stay in the mapped file, which aligns them to 8 bytes only."""
    for weight in module.parameters():
        if weight.data_ptr() % 16:
            with torch.inference_mode(False):  # They may be trained later.
                weight.data = weight.data.clone()


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes [tokens, hidden] and two of [tokens, top_k]. It never synchronises with the host."""
    if getattr(module, "has_post_expert_norm", False):
        raise _unsupported("experts with has_post_expert_norm")
    if hidden_states.is_cpu and not torch.compiler.is_compiling():
        _align_weights(module)
    experts, order = top_k_index.flatten().sort(stable=True)
    # An id past the last expert, which another rank serves, falls past the last offset and gets 0.
    ids = torch.arange(module.num_experts, device=experts.device)
    offs = torch.searchsorted(experts, ids, right=True, out_int32=True)

    def project(x: Tensor, name: str, **options: Any) -> Tensor:
        x, weight = _autocast(x, getattr(module, name))
        weight = weight if module.is_transposed else weight.mT
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return pagewarp.grouped_mm(x, weight, offs=offs, bias=bias, **options)

    x = hidden_states[order // top_k_index.shape[-1]]
    if not module.has_gate:
        x = module.act_fn(project(x, "up_proj"))
    elif _has_plain_swiglu(module):
        x = project(x, "gate_up_proj", activation="swiglu")
    else:
        x = module._apply_gate(project(x, "gate_up_proj"))
    x = project(x, "down_proj")
    by_token = torch.empty_like(x).index_copy_(0, order, x).view(*top_k_index.shape, x.shape[-1])
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


AttentionInterface.register(_NAME, _attention)
AttentionInterface.register(_PAGED_NAME, _paged_attention)
# A tracer can follow neither closure cells nor the checks that read the padding on the host.
AttentionMaskInterface.register(_NAME, torch.compiler.disable(_mask))
moe.ExpertsInterface.register(_NAME, _experts)
_keep_in_continuous_batching()
