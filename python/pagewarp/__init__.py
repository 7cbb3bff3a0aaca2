"""Exact attention over dense, packed and paged keys, and grouped products, for Hopper and CPUs."""

from pagewarp import flash_attn
from pagewarp._append import append_kv
from pagewarp._attention import attention
from pagewarp._grouped_mm import grouped_mm
from pagewarp._merge import merge_states
from pagewarp._ops import VERSION as _VERSION
from pagewarp._plan import plan

__version__: str = _VERSION
__all__ = [
    "__version__",
    "append_kv",
    "attention",
    "flash_attn",
    "grouped_mm",
    "merge_states",
    "plan",
]
