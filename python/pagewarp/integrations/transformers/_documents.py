"""Finds the documents of a packed row from its position ids or its offsets."""

import torch
from torch import Tensor

from pagewarp.integrations.transformers._forward import forward
from pagewarp.integrations.transformers._names import unsupported


def restarts(positions: object, rows: int, tokens: int) -> Tensor | None:
    """[rows, tokens - 1]: whether a new document follows each token. None if they cannot tell.

    Positions that skip ahead, or stand still past the start, stay in their document.
    """
    if not isinstance(positions, Tensor) or positions.ndim > 3:
        return None
    axes = positions[(None,) * (3 - positions.ndim)]
    if axes.shape[1] not in (1, rows) or axes.shape[2] != tokens:
        return None
    if len(axes) == 4:  # The text's positions, ahead of the three of multimodal rotary.
        axes = axes[:1]
    found = (axes[..., 1:] == axes.amin(-1, keepdim=True)).all(0)
    if len(axes) == 1:  # With more, positions also fall inside an image or a video.
        found |= axes[0].diff() < 0
    if forward.running and forward.has_own_positions:
        # Decision Transformer puts every token at 0, to turn its position embedding off.
        found &= axes.any(0).any(-1, keepdim=True)
    return found.expand(rows, -1)


def offsets(ends: Tensor) -> Tensor | None:
    """The documents of all rows laid end to end, from `restarts`. None if each row is just one."""
    starts = torch.nn.functional.pad(ends, (1, 0), value=True).flatten()
    # A capture cannot read the count, and its replays may have another. Spare documents are empty.
    capturing = starts.is_cuda and torch.cuda.is_current_stream_capturing()
    count = len(starts) if capturing else int(starts.sum())
    if count == len(ends):
        return None
    numbers = torch.arange(1, count + 2, device=starts.device)
    return torch.searchsorted(starts.cumsum(0), numbers, out_int32=True)


def in_one_document(query_offsets: Tensor, key_offsets: Tensor, rows: int, tokens: int) -> Tensor:
    """[rows, 1, tokens, tokens], from the offsets of all rows laid end to end."""
    places = torch.arange(rows * tokens, device=query_offsets.device).view(rows, 1, tokens)
    of_query, of_key = (
        torch.searchsorted(each.long(), places, right=True) for each in (query_offsets, key_offsets)
    )
    return of_query[..., None] == of_key[:, :, None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def refuse_if_packed(layer: str, rows: int, tokens: int) -> None:
    """Without a mask, nothing would carry the documents to a layer that checkpointing reruns."""
    ends = restarts(forward.positions, rows, tokens)
    forward.positions = None  # The first layer answers for all.
    if ends is not None and offsets(ends) is not None:
        raise unsupported(
            f"packed position_ids in {layer}, which gets no mask; pass an attention_mask of ones"
        )
