"""The query rows of a causal batch, and pages for the keys that they see."""

import torch
from torch import Tensor

from pagewarp._tools.bench.draws import Draws
from pagewarp._tools.bench.sparse.workload import PAGE
from pagewarp._tools.bench.workloads import Ragged


def offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=counts.dtype)])


def shuffled_pages(keys: Tensor, draws: Draws) -> tuple[Tensor, int]:
    """A page table for sequences of these lengths, and how many pages it uses."""
    counts = ((keys + PAGE - 1) // PAGE).clamp(min=1)
    in_use = torch.arange(int(counts.max()), device=keys.device) < counts[:, None]
    pages = draws.permutation(int(counts.sum()))
    return torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, pages), len(pages)


class Rows:
    """All in int32: `queries` and `keys` by sequence, and `owners` and `visible` by row."""

    def __init__(self, load: Ragged, device: str) -> None:
        runs = torch.tensor(load.seqs, dtype=torch.int32, device=device)
        self.queries, self.keys = (runs[:, i].repeat_interleave(runs[:, 0]) for i in (1, 2))
        self.offsets = offsets(self.queries)
        self.owners = torch.repeat_interleave(self.queries)
        numbers = torch.arange(1, load.total_queries + 1, dtype=torch.int32, device=device)
        self.visible = (self.keys - self.offsets[1:])[self.owners] + numbers
