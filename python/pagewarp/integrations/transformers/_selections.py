"""The keys that a sparse model's indexer picks for each query. The mask applies on top of them."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from pagewarp.integrations.transformers._description import Description
from pagewarp.integrations.transformers._lazy_mask import LazyMask
from pagewarp.integrations.transformers._names import NAME, unsupported

_COUNTS = "pagewarp_token_counts"
_WIDEST_LISTED_HEAD = 256


@dataclass(frozen=True)
class Selection:
    lists: Tensor  # [batch, groups of heads, queries, top]. An entry out of range names nothing.
    block_size: int  # The keys that an entry names.

    def is_listed(self, module: Any, k: Tensor) -> bool:
        """Whether to pass it as `block_indices`, which have neither gradients nor dropout."""
        if torch.is_grad_enabled() or module.training:
            return False
        fits = self.lists.shape[1] in (1, k.shape[2]) and k.shape[3] <= _WIDEST_LISTED_HEAD
        return fits and self.block_size > 1

    def arguments(self) -> dict[str, Any]:
        """Of `pagewarp.attention`."""
        lists = self.lists.transpose(1, 2).int().contiguous()
        return {"block_indices": lists, "block_size": self.block_size}

    def visible(self, keys: int) -> Tensor:
        """[batch, groups of heads, queries, keys]."""
        lists, blocks = self.lists.long(), -(-keys // self.block_size)
        picked = torch.zeros(*lists.shape[:3], blocks + 1, dtype=torch.bool, device=lists.device)
        picked.scatter_(3, lists.where((lists >= 0) & (lists < blocks), blocks), True)
        return picked[..., None].expand(-1, -1, -1, -1, self.block_size).flatten(3)[..., :keys]


def selection_in(module: Any, options: dict[str, Any]) -> Selection | None:
    if (lists := options.get("indices")) is not None:
        return Selection(lists[:, None] if lists.ndim == 3 else lists, 1)
    if (lists := options.get("block_indices")) is None:
        return None
    if (block_size := getattr(getattr(module, "indexer", None), "block_size", None)) is None:
        raise unsupported(f"block_indices in {type(module).__name__}, with no indexer.block_size")
    return Selection(lists, block_size)


def hand_on_counts(layer_type: Any) -> None:
    """MiniMax M3's layers get their padding as running counts of real tokens, and keep those."""
    run = layer_type.forward
    if layer_type.__name__ != "MiniMaxM3VLAttention" or hasattr(run, "_pagewarp_hands_on"):
        return

    @wraps(run)
    def handing_on(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME:
            kwargs[_COUNTS] = kwargs.get("attention_mask")
        return run(self, *args, **kwargs)

    handing_on.__dict__["_pagewarp_hands_on"] = True
    layer_type.forward = handing_on


@torch.compiler.disable  # type: ignore[untyped-decorator]
def missing_mask(module: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> LazyMask:
    """Of a layer that passes its selection and no mask."""
    if not isinstance(counts := options.get(_COUNTS), Tensor):
        raise unsupported(f"a selection of keys without a mask, as in {type(module).__name__}")
    # A static cache's counts start below 0, by as many as it has unused slots.
    (batch, queries), keys, unused = q.shape[:2], k.shape[1], -counts[:, :1]
    slots = (torch.arange(keys, device=k.device) + unused).clamp(max=counts.shape[1] - 2)
    real = counts.diff().gather(1, slots) > 0
    first_query = counts.shape[1] - 1 - unused[0, 0] - queries
    return LazyMask(
        Description(
            batch, queries, keys, first_query, 0, causal_mask_function, real, q.dtype, q.device
        )
    )
