"""ALiBi's slopes. Baichuan 13B keeps them beside its layers, and passes them only on an NPU."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor


def slopes_of(model: Any) -> dict[RadixAttention, Tensor]:
    """In float32, for this rank's heads of each layer that has them."""
    return {
        layer: slopes.float()
        for module in model.modules()
        if isinstance(slopes := getattr(module, "alibi_slopes", None), Tensor)
        for layer in module.children()
        if isinstance(layer, RadixAttention)
    }
