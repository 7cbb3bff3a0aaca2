"""Random weights that are equal on both sides, and under which a wrong kernel shows."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


def routed_embeddings(model: nn.Module) -> list[Any]:
    """The input embeddings of a model that has experts. The output's are of a subclass."""
    if not any(isinstance(module, RoutedExperts) for module in model.modules()):
        return []
    return [module.weight for module in model.modules() if type(module) is VocabParallelEmbedding]


def generator_for(name: str, weight: Tensor) -> torch.Generator:
    """By name, since the two sides need not have the same parameters in the same order."""
    return torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))


def redraw_mxfp4(name: str, experts: Any) -> None:
    """Some of vLLM's kernels pad the experts, and its dummy values would fill the padding."""
    hidden = experts.moe_config.hidden_dim_unpadded
    inner = experts.moe_config.intermediate_size_per_partition_unpadded
    for matrix, rows, columns in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        weight = getattr(experts, f"{matrix}_weight")
        codes = weight.new_empty(len(weight), rows, columns // 2)
        codes.random_(256, generator=generator_for(f"{name}.{matrix}", weight))
        weight.zero_()[:, :rows, : columns // 2] = codes


class Loader(DummyModelLoader):
    """vLLM's dummy values are below 0.001, so every key and every expert would score the same.

    FP8 weights keep theirs, which fill the format's range. This runs before either side packs.
    """

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if name.endswith("norm.weight"):
                    weight.fill_(1)
                elif name.endswith("weight") and weight.element_size() > 1:
                    weight.normal_(0, 0.02, generator=generator_for(name, weight))
            # Attention would drown a small embedding, and a prompt's tokens would all route alike.
            for weight in routed_embeddings(model):
                weight.normal_(0, 1, generator=generator_for("embedding", weight))
            for name, module in model.named_modules():
                if isinstance(module, RoutedExperts) and module.w2_weight.dtype == torch.uint8:
                    redraw_mxfp4(name, module)


register_model_loader("redrawn")(Loader)


class Embeddings:
    """vLLM mixes this into its workers."""

    def scale_routed_embeddings(self: Any, factor: float) -> None:
        with torch.inference_mode():
            for weight in routed_embeddings(self.get_model()):
                weight.mul_(factor)
