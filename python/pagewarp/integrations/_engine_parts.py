"""Which parts of a model pagewarp takes from vLLM or SGLang, beside plain attention."""

import os
from enum import Enum


class Part(Enum):
    """The value names the environment variable that turns the part off when it is 0."""

    EXPERTS = "PAGEWARP_EXPERTS"
    SPARSE_ATTENTION = "PAGEWARP_SPARSE"
    INDEXER = "PAGEWARP_INDEXER"

    def is_turned_off(self) -> bool:
        return os.environ.get(self.value) == "0"

    def has_kernels(self, device_type: str) -> bool:
        """Whether the library has a back end for the part on "cpu" or "cuda"."""
        return self is Part.EXPERTS or device_type == "cpu"
