"""vLLM's routed experts (MoE) on `pagewarp.moe`."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.utils import replace_parameter

import pagewarp
from pagewarp.integrations._engine_experts import (
    MATRICES,
    MXFP4,
    Storage,
    mix_in,
    shard_width,
    weigh_input,
)
from pagewarp.integrations.vllm import log
from pagewarp.integrations.vllm.expert_support import ACTIVATIONS, STORAGE, obstacles


def adopt(layer: Any, method: Any, config: Any) -> None:
    """Makes `method` run on pagewarp if it can, and notes which of the two it is."""
    storage = STORAGE.get(type(method).__name__)
    if not mix_in(log.roster, Experts, method, storage, obstacles(layer, method, config)):
        return
    method.experts_cls = None
    if getattr(method, "weight_scale_refine", None):
        # vLLM would split the scales of a block that two ranks share. Here it goes to one of them.
        method.moe_block_shape, method.weight_scale_refine = method.weight_block_size, None
        pad_tp_shard_to_weight_blocks(method.moe, method.weight_block_size)


class Experts(FusedMoEMethodBase):
    """What pagewarp replaces in a method."""

    storage: Storage
    is_monolithic = False  # vLLM's router picks the experts.
    accepts_quantized_input = False
    has_unpadded_output = False
    skip_forward_padding = False
    supports_pre_processed_weights = False

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: object, **__: object
    ) -> tuple[int, int]:
        inner = intermediate_size_per_partition
        # gpt-oss's loader gives each rank whole groups of 32.
        return hidden_size, shard_width("mxfp4", inner) if self.storage is MXFP4 else inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It describes vLLM's kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """The packed weights replace the parameters, which vLLM may later move or overwrite."""
        self._kinds = {}
        for matrix in MATRICES:
            packed = pagewarp.pack_experts(
                *self.storage.parameters(layer, matrix),
                format=self.storage.format,
                interleaved=matrix == "w13" and layer.activation.value == "swigluoai",
            )
            replace_parameter(layer, f"{matrix}_{self.storage.data}", packed.data)
            replace_parameter(layer, f"{matrix}_{self.storage.scale}", packed.scale)
            self._kinds[matrix] = packed.format, packed.shape, packed.interleaved

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: object
    ) -> Tensor:
        """vLLM's runner computes the shared experts, and sums over the ranks."""
        if layer.apply_router_weight_on_input:
            x, topk_weights = weigh_input(x, topk_weights)
        gate_up, down = (
            pagewarp.PackedExperts(*kind, *self.storage.parameters(layer, matrix))
            for matrix, kind in self._kinds.items()
        )
        return pagewarp.moe(
            x,
            gate_up,
            down,
            topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids,
            topk_weights,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            activation=ACTIVATIONS[layer.activation.value],
            limit=layer.swiglu_limit,
            expert_map=layer.expert_map,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
