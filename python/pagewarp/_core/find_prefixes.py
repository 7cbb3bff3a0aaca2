"""`pagewarp.find_prefixes`."""

import torch
from torch import Tensor

from pagewarp._core import ops


def find_prefixes(
    page_table: Tensor,
    seqused_k: Tensor,
    page_size: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    queries: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Finds, once for all the layers of a step, the pages that its sequences have in common.

    A decoding call of `pagewarp.attention` that is given the result reads each shared prefix once
    (cascade attention). A batch may have several, and prefixes within prefixes. Find them again
    whenever the page table or the order of the batch changes. Arguments that `attention` also has
    mean the same here.

    Args:
        page_table: [rows, pages per row] page ids.
        seqused_k: [batch] keys in use, counting any that the step appends. The batch has up to 1024
            sequences.
        page_size: The tokens in a page.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cache_batch_idx: [batch] row of `page_table` to read.
        queries: Of every sequence, if there is no `cu_seqlens_q`.
        out: An earlier result to overwrite, such as the one that a CUDA graph reads.

    Returns:
        An int32 tensor on the device of `seqused_k`, of the same size for every batch. Its
        contents are for this process only.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
    """
    if out is None:
        out = seqused_k.new_zeros(ops.PREFIXES_SIZE, dtype=torch.int32)
    arguments = page_table, seqused_k, cu_seqlens_q, cache_batch_idx, out, page_size, queries
    ops.call_writing_out(ops.find_prefixes, arguments, "prefixes")
    return out
