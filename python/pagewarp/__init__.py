"""Exact attention over dense, packed and paged keys, for NVIDIA Hopper and the CPU."""

from pagewarp import flash_attn
from pagewarp._attention import attention
from pagewarp._ops import VERSION as _VERSION

__version__: str = _VERSION
__all__ = ["__version__", "attention", "flash_attn"]
