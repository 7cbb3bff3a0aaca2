"""FlashAttention-2's functions, with its argument names, order, defaults and returns.

`s_aux` (attention sinks) is an addition: transformers drops a model's sinks without it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pagewarp import flash_attn as _three
from pagewarp.flash_attn._arguments import Window, window
from pagewarp.flash_attn._arguments import maybe_contiguous as maybe_contiguous
from pagewarp.flash_attn._shim_support import as_class

from ._dropout_mask import _get_block_size_n as _get_block_size_n
from ._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _unpacked(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, one for each letter of `name`, that are stacked before the heads."""
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {[*packed.shape]}; expected [..., tokens, {len(name)}, heads, dim]"
        )
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """A dense batch. Returns `out`, or `(out, lse, S_dmask)` with `return_attn_probs`.

    `S_dmask` is empty without dropout.
    """
    if return_attn_probs:
        left, right = window(window_size)
        return _flash_attn_forward(
            q, k, v, dropout_p, softmax_scale, causal, left, right, softcap, alibi_slopes, True,
            deterministic=deterministic, s_aux=s_aux,
        )[:3]  # fmt: skip
    return _three.flash_attn_func(
        q, k, v, softmax_scale, causal, window_size=window_size, softcap=softcap,
        deterministic=deterministic, s_aux=s_aux, dropout_p=dropout_p, alibi_slopes=alibi_slopes,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None, *,
    s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """A packed batch, over packed keys or with `block_table` a paged cache."""
    if return_attn_probs:
        left, right = window(window_size)
        return _flash_attn_varlen_forward(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
            softmax_scale, causal, left, right, softcap, alibi_slopes, True, block_table,
            deterministic=deterministic, s_aux=s_aux,
        )[:3]  # fmt: skip
    return _three.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        deterministic=deterministic, block_table=block_table, s_aux=s_aux, dropout_p=dropout_p,
        alibi_slopes=alibi_slopes,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None,
    num_splits: int = 0, return_softmax_lse: bool = False, *, s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    """A dense or paged cache. Returns `out`, or `(out, lse)` with `return_softmax_lse`."""
    results = _three.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, None, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, rotary_interleaved=rotary_interleaved,
        return_softmax_lse=return_softmax_lse, s_aux=s_aux, block_table=block_table,
        alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return results[:2] if return_softmax_lse else results


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_func` of [batch, tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_func` with keys and values as [batch, tokens, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` of [tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **keywords
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values as [tokens, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv)
    return flash_attn_varlen_func(q, k, v, *arguments, **keywords)


def _class_of(name: str, function: Callable[..., Any]) -> Any:
    """The last argument of `apply` is the grad mode, which `function` reads for itself."""
    return as_class(name, lambda *arguments: function(*arguments[:-1]))


FlashAttnFunc = _class_of("FlashAttnFunc", flash_attn_func)
FlashAttnQKVPackedFunc = _class_of("FlashAttnQKVPackedFunc", flash_attn_qkvpacked_func)
FlashAttnKVPackedFunc = _class_of("FlashAttnKVPackedFunc", flash_attn_kvpacked_func)
FlashAttnVarlenFunc = _class_of("FlashAttnVarlenFunc", flash_attn_varlen_func)
FlashAttnVarlenQKVPackedFunc = _class_of(
    "FlashAttnVarlenQKVPackedFunc", flash_attn_varlen_qkvpacked_func
)
FlashAttnVarlenKVPackedFunc = _class_of(
    "FlashAttnVarlenKVPackedFunc", flash_attn_varlen_kvpacked_func
)
