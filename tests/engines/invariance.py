"""What a test of an engine's deterministic mode needs on the CPU, beside the engine."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from pagewarp._core import ops


def _product(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element is the sum of one contiguous run, whose order the other rows cannot change."""
    columns = b.mT.contiguous().unsqueeze(-3)
    parts = [(rows.contiguous().unsqueeze(-2) * columns).sum(-1) for rows in a.split(4, -2)]
    return torch.cat(parts, -2) if out is None else out.copy_(torch.cat(parts, -2))


def _sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own rounds the last elements of a tensor in another way than the rest."""
    return 1 / (1 + (-x).exp())


@contextmanager
def invariant_kernels() -> Iterator[None]:
    """The engines make PyTorch's kernels batch-invariant only on a GPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
            for name in "mm", "mm.out", "bmm", "bmm.out":
                library.impl(name, _product, "CPU")
            library.impl("sigmoid", _sigmoid, "CPU")
        yield


@contextmanager
def invariant_calls() -> Iterator[set[str]]:
    """Yields the names of the operators that ran. Each that has the mode must be asked for it."""
    call, names = ops.call, set()

    def checked(operator: Any, values: tuple[object, ...]) -> Any:
        given = ops.by_name(operator, values)
        assert given.get("batch_invariant", True), operator
        assert given.get("prefixes") is None
        assert given.get("cu_seqlens_k") is None  # Every key is read from the cache.
        names.add(operator._opname.removesuffix("_out"))
        return call(operator, values)

    with patch.object(ops, "call", checked):
        yield names
