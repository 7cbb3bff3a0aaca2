"""SGLang's routed experts (MoE) on `pagewarp.moe`, under the contract of its Triton runner."""

from functools import cache
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.utils import is_cuda

import pagewarp
from pagewarp.integrations._engine_experts import (
    INT4,
    MATRICES,
    MXFP4,
    Storage,
    mix_in,
    weigh_input,
)
from pagewarp.integrations.sglang import expert_shapes
from pagewarp.integrations.sglang.expert_support import Gating, gating_of, obstacles, storage_of
from pagewarp.integrations.sglang.four_bits import FourBitStack
from pagewarp.integrations.sglang.log import roster


@cache
def register() -> None:
    """SGLang has a table of runners that plugins can add to, but no method picks a new one."""
    target = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
    HookRegistry.register(target, lambda _, layer, *_args, **_named: adopt(layer), HookType.AFTER)
    HookRegistry.apply_hooks()


def adopt(layer: Any) -> None:
    """Makes a new layer run on pagewarp if it can, and notes which of the two it is."""
    if mix_in(roster, Experts, layer.quant_method, storage_of(layer), obstacles(layer)):
        layer.quant_method.attach(layer)


class Experts(FusedMoEMethodBase):
    """What pagewarp replaces in a method."""

    storage: Storage

    def attach(self, layer: Any) -> None:
        """Completes the layer that this method was made for."""
        gating = gating_of(layer.moe_runner_config)
        assert gating is not None
        self._gating: Gating = gating
        self._four_bits: list[FourBitStack] = []
        # The runner applies `routed_scaling_factor` on a GPU, and the model does on a CPU.
        self._scales = is_cuda() and not layer.should_fuse_routed_scaling_factor_in_topk
        expert_shapes.fit(layer)
        if self.storage is MXFP4:
            # The loader would not write a shard's padding again.
            layer._derived_weight_cache_error = (
                "pagewarp does not support online updates of MXFP4 experts. Restart the server "
                "with the new weights."
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this after the first load, and again after most updates."""
        interleaved = dict(zip(MATRICES, (self._gating.interleaved, False), strict=True))
        if self.storage not in (MXFP4, INT4):
            # These are the parameters themselves, so they follow an update in place.
            self._stacks = [
                pagewarp.pack_experts(
                    *self.storage.parameters(layer, matrix),
                    format=self.storage.format,
                    interleaved=interleaved[matrix],
                )
                for matrix in MATRICES
            ]
        elif not self._four_bits:
            self._four_bits = [
                FourBitStack(layer, matrix, self.storage, interleaved[matrix])
                for matrix in MATRICES
            ]
            self._stacks = [stack.packed for stack in self._four_bits]
        for stack in self._four_bits:
            stack.seal()

    def restore_weights_before_loading(self, layer: Any) -> None:
        for stack in self._four_bits:
            stack.unseal()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """The dispatcher has made the ids local, with -1 for the experts of other ranks.

        Fused shared experts are among them. The loader has zeroed the down bias on all ranks but
        one, and the layer or the model sums over the ranks.
        """
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise ValueError(
                f"pagewarp needs the experts' ids and weights, and got {type(routing).__name__}. "
                "Set PAGEWARP_EXPERTS=0."
            )
        config, weights = layer.moe_runner_config, routing.topk_weights
        if config.apply_router_weight_on_input:
            x, weights = weigh_input(x, weights)
        if self._scales and config.routed_scaling_factor not in (None, 1):
            weights = weights.float() * config.routed_scaling_factor
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)
        gate_up, down = self._stacks
        pagewarp.moe(
            x,
            gate_up,
            down,
            routing.topk_ids,
            weights,
            gate_up_bias=getattr(layer, "w13_weight_bias", None),
            down_bias=getattr(layer, "w2_weight_bias", None),
            activation=self._gating.activation,
            limit=self._gating.limit,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
            out=out,
        )
        return StandardCombineInput(hidden_states=out)
