"""FlashAttention-3's calls for dense and packed batches."""

from typing import Any

from torch import Tensor, float8_e4m3fn

from pagewarp._core import packing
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
from pagewarp.flash_attn._forks import require_off
from pagewarp.flash_attn._padding import attend_for


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention over a dense batch.

    Args:
        q: [batch, tokens, heads, dim].
        k: [batch, tokens, kv_heads, dim]. `kv_heads` divides `heads` (GQA or MQA).
        v: As `k`, with a width of its own.
        softmax_scale: Multiplies the logits. The default is 1 / sqrt(dim).
        causal: Hides the keys after a query's position. The last query sits on the last key.
        qv: As `q`, with the width of `v`, for latent attention (MLA). It adds qv v^T to the scores.
        q_descale: What `q` is multiplied by, if the keys are FP8. Otherwise it is dropped.
        k_descale: The same for the keys.
        v_descale: The same for the values.
        window_size: How many keys a query sees before and after its position. -1 or None is
            unbounded.
        attention_chunk: If positive, a query sees only its own chunk of this many keys.
        softcap: If positive, a logit x becomes softcap * tanh(x / softcap).
        num_splits: A hint, which is ignored: split-KV is decided on the device.
        pack_gqa: A hint, which is ignored: the heads of a GQA group always share a tile.
        deterministic: Sums the gradient of `q` in a fixed order.
        sm_margin: SMs to leave free for other kernels.
        return_attn_probs: Also returns each row's log-sum-exp.
        s_aux: [heads] attention sinks: a logit that only joins the softmax's sum.
        out: Where to write the result.
        batch_invariant: A sequence gets the same bits whatever else is in the batch.
        dropout_p: The probability with which a weight is dropped after the softmax.
        dropout_seed: As in `pagewarp.attention`. The default follows PyTorch's generator.
        alibi_slopes: float32 [heads] or [batch, heads], for ALiBi. Under a causal mask the LSE is
            FlashAttention-2's, which is larger by the slope times the query's position.
        **others: Keywords of the forks, each with the value that turns its feature off.

    Returns:
        `out`, or `(out, lse)` with `return_attn_probs`. `lse` is [batch, heads, tokens].

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    if others:
        require_off(**others)
    common = packing.common(
        unit_stride(q), unit_stride(k), unit_stride(v), scale=softmax_scale, causal=causal,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    sides = window(window_size)
    uncommon = None
    if (
        return_attn_probs or attention_chunk or softcap or sm_margin or deterministic
        or sides != (-1, -1) or not (s_aux is qv is q_descale is k_descale is v_descale is None)
    ):  # fmt: skip
        if k.dtype != float8_e4m3fn:
            q_descale = k_descale = v_descale = None
        uncommon = packing.uncommon(
            sinks=s_aux, window=sides, chunk=attention_chunk or 0, softcap=softcap or 0.0,
            sm_margin=sm_margin, deterministic=deterministic, return_lse=return_attn_probs,
            qv=maybe_contiguous(qv), q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        )  # fmt: skip
    flex = None
    if dropout_p or alibi_slopes is not None:
        flex = packing.flex(
            q, alibi_slopes=alibi_slopes, dropout=dropout_p or 0.0, dropout_seed=dropout_seed
        )
    try:
        results = attend_for(k, v)(common, uncommon, None, out, flex)
    except ValueError as refusal:
        raise respelled(refusal) from None
    if alibi_slopes is None or not return_attn_probs:
        return results
    return with_shifted_lse(results, (common, uncommon, None), alibi_slopes)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    shared_prefix_len: int = 0,
    batch_invariant: bool = False,
    tree_mask: Tensor | None = None,
    tree_keys: int = 0,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    q_v: Tensor | None = None,
    return_softmax_lse: bool = False,
    fa_version: int = 3,
    ver: int = 3,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention over a packed batch, whose keys are packed too or paged.

    Args:
        q: [tokens, heads, dim].
        k: [tokens, kv_heads, dim], or [pages, page_size, kv_heads, dim] with `block_table`.
        v: As `k`, with a width of its own.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cu_seqlens_k: [batch + 1] offsets of the packed keys. With pages, it only gives lengths.
        max_seqlen_q: A hint that no sequence has more queries. A wrong value costs only time.
        max_seqlen_k: With `alibi_slopes`, the LSE is as without a left window of at least this.
        seqused_q: [batch] queries in use.
        seqused_k: [batch] keys in use.
        softmax_scale: Multiplies the logits. The default is 1 / sqrt(dim).
        causal: Hides the keys after a query's position. The last query sits on the last key.
        qv: As `q`, with the width of `v`, for latent attention (MLA). It adds qv v^T to the scores.
        q_descale: What `q` is multiplied by, if the keys are FP8. Otherwise it is dropped.
        k_descale: The same for the keys.
        v_descale: The same for the values.
        window_size: How many keys a query sees before and after its position. -1 or None is
            unbounded.
        attention_chunk: If positive, a query sees only its own chunk of this many keys.
        softcap: If positive, a logit x becomes softcap * tanh(x / softcap).
        num_splits: A hint, which is ignored: split-KV is decided on the device.
        pack_gqa: A hint, which is ignored: the heads of a GQA group always share a tile.
        deterministic: Sums the gradient of `q` in a fixed order.
        sm_margin: SMs to leave free for other kernels.
        return_attn_probs: Also returns each row's log-sum-exp.
        block_table: [rows, pages per row] page ids. `seqused_k` or `cu_seqlens_k` gives the
            lengths.
        s_aux: [heads] attention sinks: a logit that only joins the softmax's sum.
        out: Where to write the result.
        scheduler_metadata: From `get_scheduler_metadata`. It never changes a result.
        shared_prefix_len: This many keys at the start of every sequence lie in the same pages.
        batch_invariant: A sequence gets the same bits whatever else is in the batch.
        tree_mask: A word for each query, whose clear bits hide some of the last keys.
        tree_keys: How many keys `tree_mask` covers, as in `pagewarp.attention`.
        page_table: Another name for `block_table`.
        sinks: Another name for `s_aux`.
        q_v: Another name for `qv`.
        return_softmax_lse: Another name for `return_attn_probs`.
        fa_version: 2, 3 or 4, which all run the same kernels.
        ver: Another name for `fa_version`.
        dropout_p: The probability with which a weight is dropped after the softmax.
        dropout_seed: As in `pagewarp.attention`. The default follows PyTorch's generator.
        alibi_slopes: float32 [heads] or [batch, heads], for ALiBi. Under a causal mask the LSE is
            FlashAttention-2's, which is larger by the slope times the query's position.
        cp_world_size: Only 1 is accepted.
        cp_rank: Only 0 is accepted.
        cp_tot_seqused_k: Only None is accepted.
        **others: Keywords of the forks, each with the value that turns its feature off.

    Returns:
        `out`, or `(out, lse)` with `return_attn_probs`. `lse` is [heads, tokens].

    Raises:
        ValueError: The call is refused. The message names the argument.
    """
    return_lse = return_attn_probs or return_softmax_lse
    if (
        others or cp_rank or cp_world_size != 1 or fa_version != 3 or ver != 3
        or cp_tot_seqused_k is not None
    ):  # fmt: skip
        require_off(
            cp_world_size=cp_world_size, cp_rank=cp_rank, cp_tot_seqused_k=cp_tot_seqused_k,
            fa_version=fa_version, ver=ver, **others,
        )  # fmt: skip
        if fa_version == 4 and q_v is not None and return_lse:
            raise ValueError("fa_version is 4, whose LSE is transposed with q_v; expected 3")
    names = {"page_table": "block_table"}
    if not (page_table is sinks is q_v is None):
        block_table = either(names, "page_table", block_table=block_table, page_table=page_table)
        s_aux = either(names, "sinks", s_aux=s_aux, sinks=sinks)
        qv = either(names, "qv", qv=qv, q_v=q_v)
    if block_table is None:
        k, v = unit_stride(k), unit_stride(v)
    common = packing.common(
        unit_stride(q), k, v, cu_seqlens_q=cu_seqlens_q, seqused_k=seqused_k,
        page_table=block_table, plan=scheduler_metadata, scale=softmax_scale, causal=causal,
        max_seqlen_q=length_hint(max_seqlen_q), shared_prefix_len=shared_prefix_len,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    sides = window(window_size)
    uncommon = None
    if (
        return_lse or attention_chunk or softcap or sm_margin or deterministic or tree_keys
        or sides != (-1, -1) or not (s_aux is cu_seqlens_k is seqused_q is None)
        or not (qv is q_descale is k_descale is v_descale is tree_mask is None)
    ):  # fmt: skip
        if k.dtype != float8_e4m3fn:  # vLLM always passes them.
            q_descale = k_descale = v_descale = None
        uncommon = packing.uncommon(
            sinks=s_aux, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, window=sides,
            chunk=attention_chunk or 0, softcap=softcap or 0.0, sm_margin=sm_margin,
            deterministic=deterministic, return_lse=return_lse, qv=maybe_contiguous(qv),
            q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, tree_mask=tree_mask,
            tree_keys=tree_keys,
        )  # fmt: skip
    flex = None
    if dropout_p or alibi_slopes is not None:
        flex = packing.flex(
            q, alibi_slopes=alibi_slopes, dropout=dropout_p or 0.0, dropout_seed=dropout_seed
        )
    try:
        results = attend_for(k, v)(common, uncommon, None, out, flex)
    except ValueError as refusal:
        raise respelled(refusal, **names) from None
    if alibi_slopes is None or not return_lse:
        return results
    return with_shifted_lse(results, (common, uncommon, None), alibi_slopes, max_seqlen_k)
