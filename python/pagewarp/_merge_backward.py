"""The gradients of merged states.

With weights w = softmax(lses) over the parts and dots d = grad_out · out of each part, a part's
output gets w * grad_out, and its LSE w * (d - sum(w * d) + grad_lse).
"""

import math
from typing import Any

import torch
from torch import Tensor


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.stacked, _ = inputs
    ctx.save_for_backward(*outs, *lses)


def backward(
    ctx: Any, grad_out: Tensor, grad_lse: Tensor
) -> tuple[list[Tensor], list[Tensor], None, None]:
    saved = ctx.saved_tensors
    count = len(saved) // 2
    outs, lses = saved if ctx.stacked else (torch.stack(saved[:count]), torch.stack(saved[count:]))
    lses, grad_lse, grad_out = lses.mT[..., None], grad_lse.mT[..., None], grad_out.float()

    # An empty part's output may hold anything, and so may the gradients of a row that is empty in
    # every part. A weight of 0 would not stop a NaN, so they are selected away.
    empty = lses == -math.inf
    weights = lses.masked_fill(empty.all(0), 0).softmax(0)
    dots = (outs.masked_fill(empty, 0) * grad_out).sum(-1, keepdim=True)
    grad_outs = (weights * grad_out).masked_fill(empty, 0).to(outs.dtype)
    grad_lses = weights * (dots - (weights * dots).sum(0) + grad_lse)
    grad_lses = grad_lses.masked_fill(empty, 0).squeeze(-1).mT
    if ctx.stacked:
        return [grad_outs], [grad_lses], None, None
    return [*grad_outs.unbind()], [*grad_lses.unbind()], None, None
