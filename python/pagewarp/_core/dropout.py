"""Where dropout's seed comes from."""

import torch
from torch import Tensor

_SEEDS = 2**63 - 1


def draw_seed(q: Tensor) -> Tensor:
    """It is drawn on the device, by an operator that PyTorch knows to be random.

    So it follows `manual_seed`, comes again when a checkpoint is recomputed, and is new in each
    replay of a CUDA graph.
    """
    return torch.randint(_SEEDS, (1,), dtype=torch.int64, device=q.device)


def seed_for(q: Tensor, dropout: float, seed: object) -> Tensor | None:
    """The caller's `dropout_seed`, or a new one if the call needs it."""
    if seed is None:
        return draw_seed(q) if dropout else None
    if not isinstance(seed, Tensor):
        raise ValueError(
            f"dropout_seed is of type {type(seed).__name__}; expected an int64 tensor of one "
            "element, on the device of q"
        )
    return seed
