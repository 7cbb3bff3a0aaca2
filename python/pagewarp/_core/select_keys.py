"""`pagewarp.select_keys`."""

from functools import partial

from torch import Tensor

from pagewarp._core import autograd, ops


def select_keys(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    top: int,
    *,
    page_table: Tensor,
    seqused_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    row_lengths: Tensor | None = None,
    return_positions: bool = False,
    out: Tensor | None = None,
    sm_margin: int = 0,
    validate: bool = False,
) -> Tensor:
    """Finds each query row's best keys, as the lightning indexer of DeepSeek Sparse Attention does.

    A key's score is its scale times the sum over heads of `weights[h] * relu(q[h] @ k)`. The top-k
    is exact. Among equal scores the earlier key wins, and a score of NaN loses to all others.

    Args:
        q: float8_e4m3fn, dense [batch, tokens, heads, 128], or packed [tokens, heads, 128] with
            `cu_seqlens_q`. Fold its scales into `weights`.
        cache: [pages, page_size, 132], in uint8 or float8_e4m3fn. A page holds all its keys' e4m3
            codes, and then a float32 scale for each.
        weights: float32, shaped as `q` without its last axis. They may be negative.
        top: How many keys a row keeps, from 1 to 8192.
        page_table: int32 [batch, pages per row]. Entries that no row needs are not followed.
        seqused_k: int32 [batch] keys in use. The mask is causal, with the last query on the last
            key.
        cu_seqlens_q: int32 [batch + 1] offsets of the packed queries. Rows outside them see no key.
        row_lengths: In place of `seqused_k`: how many of its sequence's first keys each row sees.
            int32 [batch, tokens], or [tokens] if `q` is packed.
        return_positions: Gives positions in the sequence, and not slots of the cache.
        out: Where to write the result. Every row is written.
        sm_margin: SMs to leave free for other kernels.
        validate: Synchronises, and refuses a bad length, offset or page id. The CPU always does.

    Returns:
        int32 [batch, tokens, top] or [tokens, top]. A row has its keys, in an order that is the
        same on every run, and then -1. A slot is page * page_size + the place in the page.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    arguments = (
        q, cache, weights, top, page_table, seqused_k, cu_seqlens_q, row_lengths, return_positions,
        sm_margin, validate,
    )  # fmt: skip
    if out is not None:
        ops.call(ops.select_keys_out, (*arguments, out))
        ops.mark_written(out)
        return out
    result: Tensor = ops.call(ops.select_keys, arguments)
    return result


for _operator in ops.SELECT_KEYS:
    autograd.register(_operator, partial(autograd.run_below, _operator))  # They give integers.
