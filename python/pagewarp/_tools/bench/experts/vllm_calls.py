"""Calls to the expert kernels that vLLM 0.35 chooses among, each through its modular kernel."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from pagewarp._tools.bench.experts.inputs import BLOCK, GROUP, Inputs, Layer
from pagewarp._tools.bench.experts.workload import FP8, PLAIN, Experts
from pagewarp._tools.bench.peers import Peers

# From the layer's config: vLLM's object for the experts, and its form of their two stacks.
Backend = Callable[[Inputs, Any], tuple[Any, Tensor, Tensor]]

MANY_TOKENS = 1024  # From here on, Humming's grouped kernels may beat its indexed ones.
# By format: a checkpoint's names for the data and the scale, and its `quantization_config`.
CHECKPOINTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    FP8: ("weight", "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [BLOCK] * 2}),
    "mxfp4": ("weight", "weight_scale", {"quant_method": "mxfp4"}),
    "int4": (
        "weight_packed",
        "weight_scale",
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "strategy": "group"}
        | {"type": "int", "num_bits": 4, "group_size": GROUP},
    ),
}


def variants(load: Experts, peers: Peers) -> dict[str, Callable[[Inputs], Layer]]:
    found: dict[str, Callable[[Inputs], Layer]] = {}
    if load.ordinary and load.format != "mxfp4" and (package := peers.get("triton")):
        found["triton"] = partial(_layer, _triton)
        if tiles := _h200_tiles(package, load):
            found["triton/h200-tiles"] = partial(_with_tiles, package, tiles)
    if load.ordinary and load.format == FP8 and peers.get("deepgemm"):
        found["deepgemm"] = partial(_layer, _deepgemm)
    if load.format == "mxfp4" and (kernels := peers.get("triton-kernels")):
        found["triton-kernels"] = partial(_layer, partial(_triton_kernels, kernels))
    if load.format != PLAIN and peers.get("humming"):
        many, fp8 = load.tokens >= MANY_TOKENS, load.format == FP8
        for order in ["indexed", "grouped"] if many else ["indexed"]:
            if fp8:
                found[f"humming/{order}-a8"] = partial(_layer, partial(_humming, order, fp8=True))
            if not (fp8 and many):
                found[f"humming/{order}"] = partial(_layer, partial(_humming, order, fp8=False))
    return found


def _part(name: str) -> ModuleType:
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}")


def _layer(backend: Backend, inputs: Inputs) -> Layer:
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

    load, device, configs = inputs.load, inputs.down.data.device, _part("config")
    if not is_workspace_manager_initialized():
        init_workspace_manager(device)
    activations = _part("activation").MoEActivation
    activation = activations.SILU if load.activation == "swiglu" else activations.SWIGLUOAI
    config = configs.FusedMoEConfig(
        **dict.fromkeys(["num_experts", "num_local_experts", "num_logical_experts"], load.experts),
        experts_per_token=load.topk,
        hidden_dim=load.hidden,
        intermediate_size=load.inner,
        activation=activation,
        has_bias=load.bias,
        in_dtype=torch.bfloat16,
        device=device,
        routing_method=configs.RoutingMethodType.Renormalize,
        moe_parallel_config=configs.FusedMoEParallelConfig.make_no_parallel(),
    )
    experts, *stacks = backend(inputs, config)
    one_rank = _part("prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular()
    apply = partial(
        _part("modular_kernel").FusedMoEKernel(one_rank, experts).apply,
        activation=activation,
        global_num_experts=load.experts,
        expert_map=None,
        apply_router_weight_on_input=False,
    )

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        context = ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})
        with override_forward_context(context):
            out: Tensor = apply(x, *stacks, topk_weights=weights, topk_ids=ids)
        return out

    return layer


def _module(inputs: Inputs, config: Any, data: str = "weight", scale: str = "weight_scale") -> Any:
    """Stands for vLLM's layer once it is loaded. It holds copies, which a back end may rewrite."""
    module: Any = torch.nn.Module()
    module.layer_name, module.moe_config, module.params_dtype = "experts", config, torch.bfloat16
    for prefix, stack in ("w13", inputs.gate_up), ("w2", inputs.down):
        interleaved = prefix == "w13" and inputs.load.activation == "swiglu_oai"  # As in gpt-oss.
        for name, tensor in zip([data, scale, "bias"], stack, strict=True):
            if tensor is not None:
                halves = torch.unflatten(tensor, 1, (2, -1)) if interleaved else None
                copy = tensor.clone() if halves is None else halves.transpose(1, 2).flatten(1, 2)
                setattr(module, f"{prefix}_{name}", torch.nn.Parameter(copy, requires_grad=False))
    return module


def _fp8_config(*scales: Tensor | None) -> Any:
    return _part("config").fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])


def _triton(inputs: Inputs, config: Any) -> tuple[Any, Tensor, Tensor]:
    configs, kernels, format = _part("config"), _part("experts.triton_moe"), inputs.load.format
    gate_up, down = inputs.gate_up.data, inputs.down.data
    scales = inputs.gate_up.scale, inputs.down.scale
    if format == "int4":
        quantisation = configs.int4_w4a16_moe_quant_config(*scales, block_shape=[0, GROUP])
        experts = kernels.TritonWNA16Experts(config, quantisation)
        return experts, gate_up.view(torch.uint8), down.view(torch.uint8)
    quantisation = _fp8_config(*scales) if format == FP8 else configs.FusedMoEQuantConfig.make()
    return kernels.TritonExperts(config, quantisation), gate_up, down


def _h200_tiles(package: ModuleType, load: Experts) -> dict[str, int] | None:
    """vLLM has tuned more shapes for the H200 than for the H100, whose SMs are the same."""
    suffix = f",dtype=fp8_w8a8,block_shape=[{BLOCK},{BLOCK}]" if load.format == FP8 else ""
    name = f"E={load.experts},N={load.inner},device_name=NVIDIA_H200{suffix}.json"
    path = Path(package.__path__[0], "configs", name)
    if load.format == "int4" or not path.exists():
        return None
    entries = json.loads(path.read_text(encoding="utf-8")).items()
    by_tokens = {int(key): tiles for key, tiles in entries if key.isdigit()}
    return dict(by_tokens[min(by_tokens, key=lambda tokens: abs(tokens - load.tokens))])


def _with_tiles(package: ModuleType, tiles: dict[str, int], inputs: Inputs) -> Layer:
    plain = _layer(_triton, inputs)

    def layer(*step: Tensor) -> Tensor:
        # Its `override_config` would stay in force after an exception.
        with patch.object(package, "_config", tiles.copy()):
            return plain(*step)

    return layer


def _deepgemm(inputs: Inputs, config: Any) -> tuple[Any, Tensor, Tensor]:
    kind, module = _part("experts.deep_gemm_moe").DeepGemmExperts, _module(inputs, config)
    module.weight_block_size = [BLOCK, BLOCK]
    gate_up, down, *scales = kind.prepare_fp8_weights(module, *_stored(module), None, None)
    return kind(config, _fp8_config(*scales)), gate_up, down


def _triton_kernels(kernels: ModuleType, inputs: Inputs, config: Any) -> tuple[Any, Tensor, Tensor]:
    oracle, module = _part("oracle.mxfp4"), _module(inputs, config)
    biases = (module.w13_bias, module.w2_bias) if inputs.load.bias else ()
    gate_up, down, *scales_and_biases = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        oracle.Mxfp4MoeBackend.TRITON, module, *_stored(module), *biases
    )
    quantisation = _part("config").mxfp4_w4a16_moe_quant_config(*scales_and_biases)
    fused = inputs.load.activation == "swiglu_oai"
    kind = kernels.OAITritonExperts if fused else kernels.UnfusedOAITritonExperts
    return kind(config, quantisation), gate_up, down


def _stored(module: Any) -> tuple[Tensor, ...]:
    return module.w13_weight, module.w2_weight, module.w13_weight_scale, module.w2_weight_scale


def _humming(order: str, inputs: Inputs, config: Any, *, fp8: bool) -> tuple[Any, Tensor, Tensor]:
    """With `fp8` it rounds the activations too."""
    from vllm.model_executor.layers.quantization.utils import humming
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

    data, scale, description = CHECKPOINTS[inputs.load.format]
    module = _module(inputs, config, data, scale)
    humming.convert_to_humming_moe_kernel_format(
        module,
        quant_config=description.copy(),
        input_schema=humming.quant_key_to_input_schema(kFp8Dynamic128Sym) if fp8 else None,
        allow_input_schema_fallback=False,
    )
    kind = getattr(_part("experts.fused_humming_moe"), f"Humming{order.title()}Experts")
    experts = kind(config, humming.get_humming_moe_quant_config(module))

    def only_the_choice(ranges: list[tuple[int, int, Any]]) -> str:
        """It would compile a kernel for each range of routes, some thirty in all."""
        tiles = next(tiles for low, high, tiles in ranges if low < inputs.load.routes <= high)
        return json.dumps([[0, 2**30, tiles]])

    experts.w13_tuning_config_str = only_the_choice(experts.w13_tuning_config)
    experts.w2_tuning_config_str = only_the_choice(experts.w2_tuning_config)
    return experts, module.w13_weight, module.w2_weight
