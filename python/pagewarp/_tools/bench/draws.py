"""Random tensors that are the same in every run."""

import torch
from torch import Tensor

E4M3_DEVIATION = 64  # Seven of these reach the type's largest value.


class Draws:
    def __init__(self, device: str) -> None:
        self.device = device
        self._random = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._random)

    def e4m3(self, *shape: int) -> Tensor:
        """Normal, with a deviation of `E4M3_DEVIATION`."""
        return self.normal(*shape).clamp_(-7, 7).mul_(E4M3_DEVIATION).to(torch.float8_e4m3fn)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self._random)

    def bytes(self, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        empty = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return empty.random_(low, high, generator=self._random)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, dtype=torch.int32, device=self.device, generator=self._random)
