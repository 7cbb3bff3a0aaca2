"""Gives vLLM the random weights of `weights`."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from engine_parts.weights import redraw, redraw_mxfp4


def routed_embeddings(model: nn.Module) -> list[Any]:
    """The input embeddings of a model that has experts. The output's are of a subclass."""
    if not any(isinstance(module, RoutedExperts) for module in model.modules()):
        return []
    return [module.weight for module in model.modules() if type(module) is VocabParallelEmbedding]


class Loader(DummyModelLoader):
    """FP8 weights keep their dummy values, which fill the format's range.

    This runs before either side packs.
    """

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        with torch.no_grad():
            redraw(model, routed_embeddings(model))
            for name, module in model.named_modules():
                if isinstance(module, RoutedExperts) and module.w2_weight.dtype == torch.uint8:
                    sizes = module.moe_config
                    inner = sizes.intermediate_size_per_partition_unpadded
                    redraw_mxfp4(name, module, sizes.hidden_dim_unpadded, inner)


register_model_loader("redrawn")(Loader)


class Embeddings:
    """vLLM mixes this into its workers."""

    def scale_routed_embeddings(self: Any, factor: float) -> None:
        with torch.inference_mode():
            for weight in routed_embeddings(self.get_model()):
                weight.mul_(factor)
