"""FlashAttention-4's functions, with its argument names, order, defaults and returns."""

from typing import Any

from torch import Tensor

from pagewarp import flash_attn as _three
from pagewarp.flash_attn._forks import require_off

from ._passes import Side, _flash_attn_fwd
from ._passes import _flash_attn_bwd as _flash_attn_bwd

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: tuple[Side, Side] = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, score_mod: object = None,
    score_mod_bwd: object = None, mask_mod: object = None, aux_tensors: object = None,
    aux_scalars: object = None, block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None, return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`flash_attn_varlen_func` of a dense batch."""
    require_off(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, learnable_sink=learnable_sink, softcap=softcap,
        deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors,
        aux_scalars=aux_scalars, return_lse=return_lse,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[Side, Side] = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: object = None, score_mod_bwd: object = None,
    mask_mod: object = None, block_sparse_tensors: object = None, aux_tensors: object = None,
    aux_scalars: object = None, return_lse: bool = False, scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None, disable_scheduler_metadata: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Queries that are dense or packed, over keys that are dense, packed or paged.

    Returns `(out, lse)`. The LSE is None unless `return_lse` is set or an input needs a gradient,
    and has its heads last in latent attention.
    """
    require_off(score_mod_bwd=score_mod_bwd)
    if k is v and v.shape[-1] == 512:  # FlashAttention-4's sign for a cache that is all latent.
        q, k, qv = None, None, q if qv is None else qv
    left, right = window_size
    return _flash_attn_fwd(
        q, k, v, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q,
        page_table=page_table, softmax_scale=softmax_scale, causal=causal, softcap=softcap,
        window_size_left=left, window_size_right=right, learnable_sink=learnable_sink,
        return_lse=return_lse, seqlen_k_per_split=seqlen_k_per_split, deterministic=deterministic,
        gather_kv_indices=gather_kv_indices, score_mod=score_mod, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors or None,
        aux_scalars=aux_scalars or None,
    )[:2]  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: Any = None,
    cu_seqlens: Tensor | None = None, seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None, return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Merges dense or packed parts. Every row is merged, so the lengths have nothing to decide."""
    if out_partial.dim() == 4:
        parts = out_partial[:, None], lse_partial[:, None], out if out is None else out[None]
        merged, lse = (x[0] for x in _three.flash_attn_combine(*parts, out_dtype))
    else:
        merged, lse = _three.flash_attn_combine(out_partial, lse_partial, out, out_dtype)
    return merged if out is None else out, lse if return_lse else None


def _validate_head_dims(
    head_dim: int, head_dim_v: int, compute_capability: int, alignment: int
) -> None:
    """TransformerEngine asks whether it may train with these, and catches an AssertionError."""
    for name, width in ("head_dim", head_dim), ("head_dim_v", head_dim_v):
        if not 0 < width <= 512 or width % alignment:
            raise AssertionError(f"{name} is {width}; expected a multiple of {alignment} up to 512")
