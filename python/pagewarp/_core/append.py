"""`pagewarp.append_kv`."""

from torch import Tensor

from pagewarp._core import ops


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    slot_mapping: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_positions: Tensor | None = None,
    rotary_interleaved: bool = False,
    validate: bool = False,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Writes new keys and values into a cache, at `slot_mapping` or after `cache_seqlens`.

    A GPU call reads no index on the host, so it can be captured in a CUDA graph and replayed with
    other contents. A slot that two tokens name gets a mix of them.

    Args:
        k: Dense [batch, tokens, kv_heads, dim], or packed [tokens, kv_heads, dim].
        v: As `k`, with a width of its own.
        k_cache: Paged [pages, page_size, kv_heads, dim], or dense [rows, tokens, kv_heads, dim].
            In the type of `k`, or float8_e4m3fn. With `page_table`, its width may be no multiple
            of 8, and that of `k` is then rounded up.
        v_cache: As `k_cache`, with the width of `v`. If it is a view of the first columns of
            `k_cache`, as in MLA, `v` is the same view of `k`.
        slot_mapping: For each token, in int32 or int64: page * page_size + its place in the page,
            or -1 to skip it.
        cache_seqlens: [batch] slots in use before the call, counting any left pad. It is not
            advanced, and a negative length appends nothing.
        cu_seqlens: [batch + 1] offsets of the packed tokens, with `cache_seqlens`.
        page_table: [rows, pages per row] page ids, with `cache_seqlens`.
        cache_batch_idx: [batch] row of a dense cache, or of `page_table`, with `cache_seqlens`.
        rotary_cos: [positions, pairs], float32 or as `k`. The first 2 * pairs columns of each key
            are rotated in float32 arithmetic. It is quickest if `pairs` is a multiple of 8 and
            the tables' rows are aligned to 16 bytes.
        rotary_sin: As `rotary_cos`.
        rotary_positions: For each token, in int32 or int64: its row of `rotary_cos`. The default is
            its place in the sequence, counting any left pad, which `slot_mapping` does not tell.
        rotary_interleaved: Pairs columns 2i and 2i + 1, and not i and i + pairs.
        validate: Synchronises, and refuses a token with a bad slot, page id or position, or past
            its sequence's capacity. The CPU always does. Otherwise such a token is skipped.
        k_descale: With FP8 caches: float32, with one element or [batch, kv_heads]. A 16-bit key is
            divided by it after any rotation, rounded once and saturated to 448 in magnitude. An FP8
            key has been already, and is copied. Packed tokens with `slot_mapping` are a batch of 1.
        v_descale: The same for the values.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
        NotImplementedError: An argument requires a gradient, which a cache does not carry.
    """
    arguments = (
        k, v, k_cache, v_cache, slot_mapping, cache_seqlens, cu_seqlens, page_table,
        cache_batch_idx, rotary_cos, rotary_sin, rotary_positions, k_descale, v_descale,
        rotary_interleaved, validate,
    )  # fmt: skip
    ops.call(ops.append_kv, arguments)
    ops.mark_written(k_cache, v_cache)
