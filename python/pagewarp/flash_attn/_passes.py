"""The backward pass as FlashAttention offers it to programs that do their own autograd."""

from typing import Any

import torch
from torch import Tensor

from pagewarp._core import autograd, ops
from pagewarp.flash_attn._arguments import respelled, unit_stride


@torch.no_grad()
def backward_into(
    targets: tuple[Tensor | None, ...], dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
    lse: Tensor, deterministic: bool, **options: Any,
) -> Tensor:  # fmt: skip
    """Writes the gradients of `q`, `k` and `v` to those `targets` that are given.

    `options` are those of `pagewarp.attention`. `out` and `lse` may cover more keys than `k`, as in
    ring attention. Returns an empty tensor, where FlashAttention returns scratch of its kernel.
    """
    try:
        *gradients, nothing = ops.call_by_name(
            ops.attention_backward, q=unit_stride(q), k=unit_stride(k), v=unit_stride(v),
            out=unit_stride(out), lse=lse.contiguous(), grad_out=dout,
            deterministic=autograd.is_deterministic(deterministic), **options,
        )  # fmt: skip
    except ValueError as refusal:
        raise respelled(refusal, grad_out="dout", lse="softmax_lse") from None
    for name, gradient, target in zip(("dq", "dk", "dv"), gradients, targets, strict=True):
        try:
            autograd.deliver(gradient, target)
        except ValueError as refusal:
            raise respelled(refusal, out=name) from None
    return torch.empty_like(nothing)
