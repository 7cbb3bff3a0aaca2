"""Exact attention over dense, packed and paged keys, and grouped products, for Hopper and CPUs.

`attention` covers prefill, decode and training, with GQA, latent attention (MLA) and FP8 caches.
`plan`, `find_prefixes`, `append_kv` and `merge_states` go with it, and `make_mask` and
`interval_mask` give it any mask. `moe` is a whole mixture-of-experts (MoE) layer, whose quantised
weights come from `pack_experts`, and `grouped_mm` is such a layer's product alone. `select_keys`
picks each query's best keys, and `sparse_attention` attends to them. `flash_attn` has
FlashAttention-3's functions.
"""

from pagewarp import _library

__version__: str = _library.VERSION
__all__ = [
    "Mask",
    "PackedExperts",
    "__version__",
    "append_kv",
    "attention",
    "find_prefixes",
    "flash_attn",
    "grouped_mm",
    "interval_mask",
    "make_mask",
    "merge_states",
    "moe",
    "pack_experts",
    "plan",
    "select_keys",
    "sparse_attention",
]


def _unavailable(name: str) -> None:
    if name in __all__:
        _library.load()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not _library.why_unusable():
    with _library.noting_if_out_of_date():
        from pagewarp import flash_attn
        from pagewarp._core import old_pickles as _old_pickles  # noqa: F401
        from pagewarp._core import transforms as _transforms  # noqa: F401
        from pagewarp._core.append import append_kv
        from pagewarp._core.attention import attention
        from pagewarp._core.find_prefixes import find_prefixes
        from pagewarp._core.grouped_mm import grouped_mm
        from pagewarp._core.interval_mask import interval_mask
        from pagewarp._core.make_mask import make_mask
        from pagewarp._core.mask import Mask
        from pagewarp._core.merge import merge_states
        from pagewarp._core.moe import moe
        from pagewarp._core.packed_experts import PackedExperts, pack_experts
        from pagewarp._core.plan import plan
        from pagewarp._core.select_keys import select_keys
        from pagewarp._core.sparse_attention import sparse_attention

if _library.why_unusable():
    # The `pagewarp` command imports this package before it can explain anything, so the ImportError
    # waits for the first use. A type checker that saw a `__getattr__` would accept any name.
    globals()["__getattr__"] = _unavailable
