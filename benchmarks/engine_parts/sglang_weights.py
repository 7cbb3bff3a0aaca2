"""Gives SGLang the random weights of `weights`."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.managers import scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from torch import nn

from engine_parts.weights import DEVIATION, generator_for, redraw, redraw_mxfp4

SCALE = "scale_routed_embeddings"  # For `Engine.collective_rpc`.
MXFP4_SCALE = 127 - 7  # 2**-7 brings random codes to about `DEVIATION`.


def routed_embeddings(model: nn.Module) -> list[Any]:
    """The input embeddings of a model that has experts. The output's are of a subclass."""
    if not any(isinstance(module, FusedMoE) for module in model.modules()):
        return []
    return [module.weight for module in model.modules() if type(module) is VocabParallelEmbedding]


def initialize(model: nn.Module) -> None:
    """SGLang's dummy values are all zero in FP8 and MXFP4. This runs before either side packs."""
    initialize_dummy_weights(model)
    with torch.no_grad():
        redraw(model, routed_embeddings(model))
        for name, weight in model.named_parameters():
            if weight.dtype == torch.float8_e4m3fn:
                values = torch.empty_like(weight, dtype=torch.bfloat16)
                weight.copy_(values.normal_(generator=generator_for(name, weight)))
            elif name.endswith("weight_scale_inv"):
                weight.fill_(DEVIATION)
            elif name.endswith("weight_scale") and weight.dtype == torch.uint8:
                weight.fill_(MXFP4_SCALE)
            elif name.endswith("weight_bias"):  # Of experts, where it would fill the padding.
                weight.zero_()
        for name, module in model.named_modules():
            if isinstance(module, FusedMoE) and module.w2_weight.dtype == torch.uint8:
                inner = module.intermediate_size_per_partition
                redraw_mxfp4(name, module, module.hidden_size_unpadded, inner)


def scale_routed_embeddings(updater: Any, parameters: dict[str, float]) -> None:
    with torch.inference_mode():
        for weight in routed_embeddings(updater.tp_worker.model_runner.model):
            weight.mul_(parameters["factor"])


def run_scheduler(*args: object, **options: object) -> None:
    """A scheduler's process. SGLang has no table to which a loader or a call could be added."""
    loader.initialize_dummy_weights = initialize
    setattr(SchedulerWeightUpdaterManager, SCALE, scale_routed_embeddings)
    scheduler.RPC_METHODS += (SCALE,)
    scheduler.run_scheduler_process(*args, **options)
