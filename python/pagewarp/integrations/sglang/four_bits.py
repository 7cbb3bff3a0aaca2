"""4-bit experts, which SGLang loads in the checkpoint's order and pagewarp reads in its own."""

from typing import Any

import torch
from torch import Tensor

import pagewarp
from pagewarp.integrations._engine_experts import Storage


class FourBitStack:
    """One of a layer's two stacks of matrices, which stays in memory in packed form alone.

    The checkpoint's parameters are left empty, so loading into them fails, except from `unseal` to
    `seal`. They then lie in the packed memory, each expert over itself. So an update takes no
    second copy of the model, and leaves the weights where CUDA graphs expect them.
    """

    def __init__(self, layer: Any, matrix: str, storage: Storage, interleaved: bool) -> None:
        self._format, self._interleaved = storage.format, interleaved
        self._parameters = storage.parameters(layer, matrix)
        self._shapes = [parameter.shape[1:] for parameter in self._parameters]
        self._sums_when_unsealed: Tensor | None = None
        self.packed = self._pack()
        self._empty_parameters()
        held = torch.nn.Parameter(self.packed.data, requires_grad=False)
        layer.register_parameter(f"{matrix}_pagewarp", held)

    def unseal(self) -> None:
        """Lets SGLang load new weights."""
        if self._sums_when_unsealed is not None:
            return
        self._sums_when_unsealed = self._sums()
        rest = self.packed.data.flatten(1)
        for parameter, shape in zip(self._parameters, self._shapes, strict=True):
            words = shape.numel() * parameter.element_size() // rest.element_size()
            parameter.data = rest[:, :words].view(parameter.dtype).unflatten(1, shape)
            rest = rest[:, words:]

    def seal(self) -> None:
        """Packs the experts that were written. An update may leave out the others."""
        if self._sums_when_unsealed is None:
            return
        written = self._sums() != self._sums_when_unsealed
        self.packed.data[written] = self._pack().data[written]
        self._sums_when_unsealed = None
        self._empty_parameters()

    def _pack(self) -> pagewarp.PackedExperts:
        # SGLang's loader transposes compressed-tensors' matrices.
        data, scale = (p.data.mT if self._format == "int4" else p.data for p in self._parameters)
        return pagewarp.pack_experts(
            data, scale, format=self._format, interleaved=self._interleaved
        )

    def _sums(self) -> Tensor:
        """A checksum of each expert's memory."""
        return self.packed.data.flatten(1).view(torch.int64).sum(1)

    def _empty_parameters(self) -> None:
        for parameter in self._parameters:
            parameter.data = parameter.new_empty(0)
