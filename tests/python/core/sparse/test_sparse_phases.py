"""A row selects the same keys, in the same order, and gets the same bits, in every phase."""

import pytest
import torch

from support.memory import int32, same_bits
from support.selections import Selection
from support.sparse_cases import Keys, SparseCall


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("context", ["short", "long"])
def test_select_keys(device, context, heads):
    """Short rows begin with fewer keys than `top`. Long ones go to clusters when they are few."""
    rows, top, long = (600, 2048, 40_000) if device == "cuda" else (24, 64, 700)
    keys = top + rows // 2 if context == "short" else long
    call = Selection(device, ((rows, keys),), top, heads=heads)
    prompt = call.run()
    for begin, end in (0, 1), (rows - 1, rows), (rows - 5, rows - 1), (3, rows - 2):
        chunk = {name: call.arguments[name][begin:end] for name in ("q", "weights")}
        chunk["cu_seqlens_q"] = int32([0, end - begin], device)
        chunk["seqused_k"] = int32([keys - rows + end], device)
        assert torch.equal(call.run(**chunk), prompt[begin:end])


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("form", [None, "ds-v3.2"])
def test_sparse_attention(device, form, heads):
    rows, top = (520, 512) if device == "cuda" else (8, 200)
    counts = [top - 61 * row % top for row in range(rows)]
    keys = Keys(counts, top, pages=top // 64 + 2, unused="counts")
    call = SparseCall(device, keys, form=form, heads=heads)
    prompt = call.run(batch_invariant=True)
    for begin, end in (0, 1), (rows - 1, rows), (rows - 5, rows - 1), (3, rows - 2):
        chunk = {name: call.arguments[name][begin:end] for name in ("q", "slots", "counts")}
        assert same_bits(call.run(**chunk, batch_invariant=True), prompt[begin:end])
