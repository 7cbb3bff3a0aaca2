"""FlashAttention-3's call for a cache, and the plan that goes with it."""

from typing import Any

import torch
from torch import Tensor

from pagewarp._core import packing
from pagewarp._core.plan import plan
from pagewarp.flash_attn._alibi import with_shifted_lse
from pagewarp.flash_attn._arguments import (
    Window,
    either,
    length_hint,
    maybe_contiguous,
    respelled,
    unit_stride,
    window,
)
from pagewarp.flash_attn._forks import also_named, require_off
from pagewarp.flash_attn._fp8 import rotated_beforehand
from pagewarp.flash_attn._padding import attend_for


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    shared_prefix_len: int = 0,
    batch_invariant: bool = False,
    tree_mask: Tensor | None = None,
    tree_keys: int = 0,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
    ver: int = 3,
    alibi_slopes: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention over a dense or paged cache, which is read in place.

    Gradients flow through a call over a dense cache that has no `cache_batch_idx` and appends
    nothing, where `pagewarp.attention` has them.

    Args:
        q: [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.
        k_cache: [rows, slots, kv_heads, dim], or [pages, page_size, kv_heads, dim] with
            `page_table`.
        v_cache: As `k_cache`, with a width of its own.
        k: New keys, which are first written after each sequence's `cache_seqlens` slots, as
            `pagewarp.append_kv` would. An FP8 cache takes 16-bit tokens divided by their descales.
        v: Their values.
        qv: As `q`, with the width of `v_cache`, for latent attention (MLA). It is never rotated.
        rotary_cos: [positions, pairs]. The new keys and a copy of the queries are rotated. Without
            `causal`, a window or a chunk, all the queries of a sequence are at its first new
            position.
        rotary_sin: As `rotary_cos`.
        cache_seqlens: [batch] slots in use before the call, or one number for all. It is not
            advanced.
        cache_batch_idx: [batch] row of a dense cache, or of `page_table`, to use.
        cache_leftpad: [batch] slots to skip before the first key.
        page_table: [rows, pages per row] page ids.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cu_seqlens_k_new: [batch + 1] offsets of `k` and `v`, if they are packed.
        max_seqlen_q: A hint that no sequence has more queries. A wrong value costs only time.
        rotary_seqlens: [batch] position of the first new token. The default is `cache_seqlens`.
        q_descale: What `q` is multiplied by, if the keys are FP8. Otherwise it is dropped.
        k_descale: The same for the keys.
        v_descale: The same for the values.
        softmax_scale: Multiplies the logits. The default is 1 / sqrt(dim).
        causal: Hides the keys after a query's position. The last query sits on the last key.
        window_size: How many keys a query sees before and after its position. -1 or None is
            unbounded.
        attention_chunk: If positive, a query sees only its own chunk of this many keys.
        softcap: If positive, a logit x becomes softcap * tanh(x / softcap).
        rotary_interleaved: Pairs columns 2i and 2i + 1, and not i and i + pairs.
        scheduler_metadata: From `get_scheduler_metadata`. It never changes a result.
        num_splits: A hint, which is ignored: split-KV is decided on the device.
        pack_gqa: A hint, which is ignored: the heads of a GQA group always share a tile.
        sm_margin: SMs to leave free for other kernels.
        return_softmax_lse: Also returns each row's log-sum-exp.
        s_aux: [heads] attention sinks: a logit that only joins the softmax's sum.
        out: Where to write the result.
        shared_prefix_len: This many keys at the start of every sequence lie in the same pages.
        batch_invariant: A sequence gets the same bits whatever else is in the batch.
        tree_mask: A word for each query, whose clear bits hide some of the last keys.
        tree_keys: How many keys `tree_mask` covers, as in `pagewarp.attention`.
        block_table: Another name for `page_table`.
        sinks: Another name for `s_aux`.
        ver: 2, 3 or 4, which all run the same kernels.
        alibi_slopes: float32 [heads] or [batch, heads], for ALiBi. Under a causal mask the LSE is
            FlashAttention-2's, which is larger by the slope times the query's position.
        **others: Keywords of the forks, each with the value that turns its feature off.

    Returns:
        `out`, or four tensors with `return_softmax_lse`: `out`, `lse`, and two empty ones where
        FlashAttention-3 returns the partial results of its splits.

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    # This is the decode call, whose host time counts: it calls a helper only when that has work.
    if others or ver != 3:
        others.pop("max_seqlen_k", None)  # SGLang's hint
        require_off(ver=ver, **others)
    names: dict[str, str] = {}
    if block_table is not None:
        page_table = either(names, "page_table", page_table=page_table, block_table=block_table)
    if sinks is not None:
        s_aux = either(names, "sinks", s_aux=s_aux, sinks=sinks)
    sides: Any = window_size if window_size == (-1, -1) else window(window_size)
    uncommon = None
    if (
        return_softmax_lse or attention_chunk or softcap or sm_margin or tree_keys
        or sides != (-1, -1) or not (s_aux is cache_leftpad is cache_batch_idx is None)
        or not (qv is q_descale is k_descale is v_descale is tree_mask is None)
    ):  # fmt: skip
        if k_cache.dtype != torch.float8_e4m3fn:
            q_descale = k_descale = v_descale = None
        uncommon = packing.uncommon(
            sinks=s_aux, cache_leftpad=cache_leftpad, cache_batch_idx=cache_batch_idx, window=sides,
            chunk=attention_chunk or 0, softcap=softcap or 0.0, sm_margin=sm_margin,
            return_lse=return_softmax_lse, qv=maybe_contiguous(qv), q_descale=q_descale,
            k_descale=k_descale, v_descale=v_descale, tree_mask=tree_mask, tree_keys=tree_keys,
        )  # fmt: skip
    if isinstance(cache_seqlens, int):
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    new_tokens = None
    if not (k is v is rotary_cos is rotary_sin is None):
        if rotary_cos is not None and k is not None and k.dtype == torch.float8_e4m3fn:
            q, k = rotated_beforehand(
                q, k, rotary_cos, rotary_sin, rotary_interleaved, cache_seqlens, rotary_seqlens,
                cu_seqlens_q, cu_seqlens_k_new, bool(causal or attention_chunk or max(sides) >= 0),
            )  # fmt: skip
            rotary_cos = rotary_sin = None
        new_tokens = packing.new_tokens(
            new_k=maybe_contiguous(k), new_v=maybe_contiguous(v),
            rotary_cos=maybe_contiguous(rotary_cos), rotary_sin=maybe_contiguous(rotary_sin),
            cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens,
            rotary_interleaved=rotary_interleaved,
        )  # fmt: skip
    common = packing.common(
        q if q.is_contiguous() else unit_stride(q), k_cache, v_cache, cu_seqlens_q=cu_seqlens_q,
        seqused_k=cache_seqlens, page_table=page_table, plan=scheduler_metadata,
        scale=softmax_scale, causal=causal,
        max_seqlen_q=0 if max_seqlen_q is None else length_hint(max_seqlen_q),
        shared_prefix_len=shared_prefix_len, batch_invariant=batch_invariant,
    )  # fmt: skip
    flex = None if alibi_slopes is None else packing.flex(q, alibi_slopes=alibi_slopes)
    try:
        result = attend_for(k_cache, v_cache)(common, uncommon, new_tokens, out, flex)
    except ValueError as refusal:
        raise respelled(
            refusal, k="k_cache", v="v_cache", new_k="k", new_v="v", seqused_k="cache_seqlens",
            **names,
        ) from None  # fmt: skip
    if not return_softmax_lse:
        return result
    if alibi_slopes is not None:
        result = with_shifted_lse(result, (common, uncommon, new_tokens), alibi_slopes)
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)


@also_named(num_heads="num_heads_q", num_heads_k="num_heads_kv", leftpad_k="cache_leftpad")
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
) -> Tensor:
    """`pagewarp.plan`, for `scheduler_metadata`. A plan only ever affects speed.

    Args:
        batch_size: The number of sequences.
        max_seqlen_q: The queries of every sequence, if there is no `cu_seqlens_q`.
        max_seqlen_k: Ignored.
        num_heads_q: Query heads. SGLang's name `num_heads` is accepted too.
        num_heads_kv: KV heads, also as `num_heads_k`.
        headdim: Ignored.
        cache_seqlens: [batch] slots in use before the step.
        qkv_dtype: Ignored.
        headdim_v: Ignored.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cu_seqlens_k_new: [batch + 1] offsets of the keys that the step appends.
        cache_leftpad: [batch] slots to skip before the first key, also as `leftpad_k`.
        page_size: Ignored.
        max_seqlen_k_new: The keys that every sequence appends, if there is no `cu_seqlens_k_new`.
            With 0, none are appended.
        causal: Ignored.
        window_size: As in the attention call.
        attention_chunk: As in the attention call.
        has_softcap: Ignored.
        num_splits: Ignored.
        pack_gqa: Ignored.
        sm_margin: Ignored.
        cu_seqlens_k: Ignored.
        seqused_q: Ignored.

    Returns:
        A small int32 tensor on the device of `cache_seqlens`.

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    if cache_seqlens.shape != (batch_size,):
        raise ValueError(
            f"cache_seqlens has shape {[*cache_seqlens.shape]}; expected [{batch_size}]"
        )
    if num_heads_kv < 1 or num_heads_q < 1 or num_heads_q % num_heads_kv:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; expected a positive multiple of num_heads_kv, "
            f"which is {num_heads_kv}"
        )
    # Some callers pass cu_seqlens_k_new with no new keys.
    if max_seqlen_k_new > 0:
        if cu_seqlens_k_new is not None and cu_seqlens_k_new.shape != (batch_size + 1,):
            shape = [*cu_seqlens_k_new.shape]
            raise ValueError(f"cu_seqlens_k_new has shape {shape}; expected [{batch_size + 1}]")
        new = max_seqlen_k_new if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        cache_seqlens = torch.where(cache_seqlens < 0, cache_seqlens, cache_seqlens + new)
    try:
        return plan(
            cache_seqlens,
            cu_seqlens_q=cu_seqlens_q,
            cache_leftpad=cache_leftpad,
            queries=max_seqlen_q if cu_seqlens_q is None else 1,
            group_size=num_heads_q // num_heads_kv,
            window=window(window_size),
            chunk=attention_chunk or 0,
        )
    except ValueError as refusal:
        raise respelled(refusal, seqused_k="cache_seqlens", queries="max_seqlen_q") from None
