"""Random weights that are equal on both sides, and under which a wrong kernel shows.

The engines' dummy values are below 0.001, so every key and every expert would score the same.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

DEVIATION = 0.02


def generator_for(name: str, weight: Tensor) -> torch.Generator:
    """By name, since the two sides need not have the same parameters in the same order."""
    return torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))


def redraw(model: nn.Module, routed_embeddings: Iterable[Tensor]) -> None:
    """All but quantised weights. `routed_embeddings` are those of a model that has experts."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.fill_(1)
        elif name.endswith("weight") and weight.element_size() > 1:
            weight.normal_(0, DEVIATION, generator=generator_for(name, weight))
    # Attention would drown a small embedding, and a prompt's tokens would all route alike.
    for embedding in routed_embeddings:
        embedding.normal_(0, 1, generator=generator_for("embedding", embedding))


def redraw_mxfp4(name: str, experts: Any, hidden: int, inner: int) -> None:
    """Some kernels pad the experts beyond these sizes, and the padding must be zero."""
    for matrix, rows, columns in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        weight = getattr(experts, f"{matrix}_weight")
        codes = weight.new_empty(len(weight), rows, columns // 2)
        codes.random_(256, generator=generator_for(f"{name}.{matrix}", weight))
        weight.zero_()[:, :rows, : columns // 2] = codes
