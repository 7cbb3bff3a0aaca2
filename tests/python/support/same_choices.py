"""Holds several runs of a model to the same experts and keys."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SameChoices(TorchFunctionMode):
    """In each `with` block, `topk` picks what it did in the first, whatever 16 bits do to a tie.

    So do the `others`, which return values and indices as it does.
    """

    def __init__(self, *others: Any) -> None:
        super().__init__()
        self.choosers = torch.topk, Tensor.topk, *others
        self.choices: list[Tensor] = []
        self.calls = 0

    def __enter__(self) -> "SameChoices":
        self.calls = 0
        return super().__enter__()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if function not in self.choosers or not isinstance(result, tuple):
            return result
        self.calls += 1
        if self.calls > len(self.choices):
            self.choices.append(result.indices.clone())
        indices = self.choices[self.calls - 1].clone()
        axis = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        return type(result)((args[0].gather(axis, indices), indices))
