"""`pagewarp.plan`."""

import torch
from torch import Tensor

from pagewarp._core import ops


def plan(
    seqused_k: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    queries: int = 1,
    group_size: int = 1,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Finds, once for all the layers of a step, where in the batch each stream-K range begins.

    `pagewarp.attention` checks a plan against the lengths and searches again where it is off, so a
    stale or unfitting plan costs time and never changes a result. Arguments that it also has mean
    the same here.

    Args:
        seqused_k: [batch] keys in use, counting the left pad and any that the step appends.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cache_leftpad: [batch] slots to skip before the first key.
        queries: Of every sequence, if there is no `cu_seqlens_q`.
        group_size: Query heads for each KV head (GQA).
        window: How many keys a query sees before and after its position. -1 is unbounded.
        chunk: If positive, a query sees only its own chunk of this many keys.
        out: An earlier plan to overwrite, such as the one that a CUDA graph reads.

    Returns:
        A small int32 tensor on the device of `seqused_k`, of the same size for every batch.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    if out is None:
        out = seqused_k.new_empty(ops.PLAN_SIZE, dtype=torch.int32)
    sizes = queries, group_size, *ops.window_sides(window), chunk
    ops.call_writing_out(ops.plan, (seqused_k, cu_seqlens_q, cache_leftpad, out, *sizes), "plan")
    return out
