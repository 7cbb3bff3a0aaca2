"""A mixture-of-experts (MoE) layer: `pagewarp.moe` where it fits, and else two grouped products."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.integrations import finegrained_fp8, moe

import pagewarp
from pagewarp._core.moe import MAX_EXPERTS
from pagewarp.integrations.transformers._names import NAME, unsupported
from pagewarp.integrations.transformers._precision import autocast_type

_SILU = torch.nn.SiLU, SiLUActivation


def _has_plain_swiglu(module: Any) -> bool:
    return (
        getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
        and isinstance(module.act_fn, _SILU)
        and module.gate_up_proj.shape[-1 if module.is_transposed else -2] % 16 == 0
    )


def _fits_whole_layer(module: Any, x: Tensor) -> bool:
    """`pagewarp.moe` reads each matrix with its depth contiguous."""
    if module.is_transposed or module.has_bias or not module.has_gate:
        return False
    _, hidden, inner = module.down_proj.shape
    return (
        _has_plain_swiglu(module)
        and (autocast_type(x) or x.dtype) == x.dtype == module.down_proj.dtype
        and module.down_proj.is_contiguous()
        and module.gate_up_proj.is_contiguous()
        and hidden % 32 == inner % 16 == 0
        and module.num_experts <= MAX_EXPERTS
    )


def _align_weights(module: Any) -> None:
    """On the CPU, loaded weights stay in the mapped file, which aligns them to 8 bytes only."""
    for weight in module.parameters():
        if weight.data_ptr() % 16:
            with torch.inference_mode(False):  # They may be trained later.
                weight.data = weight.data.clone()


def _prepare(module: Any, x: Tensor) -> None:
    if getattr(module, "has_post_expert_norm", False):
        raise unsupported("experts with has_post_expert_norm")
    if x.is_cpu and not torch.compiler.is_compiling():
        _align_weights(module)


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes [tokens, hidden] and two of [tokens, top_k]. It never synchronises with the host."""
    _prepare(module, hidden_states)
    if not _fits_whole_layer(module, hidden_states):
        return _in_two_products(module, hidden_states, top_k_index, top_k_weights)
    return _whole_layer(
        hidden_states, module.gate_up_proj, module.down_proj, top_k_index, top_k_weights
    )


def _whole_layer(
    x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor, limit: float | None = None
) -> Tensor:
    weights = weights if weights.dtype == x.dtype else weights.float()
    return pagewarp.moe(x.contiguous(), gate_up, down, ids, weights, limit=limit)


def _in_two_products(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts, order = top_k_index.flatten().sort(stable=True)
    # An id past the last expert, which another rank serves, falls past the last offset and gets 0.
    ids = torch.arange(module.num_experts, device=experts.device)
    offs = torch.searchsorted(experts, ids, right=True, out_int32=True)

    def project(x: Tensor, name: str, **options: Any) -> Tensor:
        weight = getattr(module, name)
        dtype = autocast_type(x) or weight.dtype
        x, weight = x.to(dtype), (weight if module.is_transposed else weight.mT).to(dtype)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return pagewarp.grouped_mm(x, weight, offs=offs, bias=bias, **options)

    x = hidden_states[order // top_k_index.shape[-1]]
    if not module.has_gate:
        x = module.act_fn(project(x, "up_proj"))
    elif _has_plain_swiglu(module):
        x = project(x, "gate_up_proj", activation="swiglu")
    else:
        x = module._apply_gate(project(x, "gate_up_proj"))
    x = project(x, "down_proj")
    by_token = torch.empty_like(x).index_copy_(0, order, x).view(*top_k_index.shape, x.shape[-1])
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _fp8_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _prepare(module, hidden_states)
    # The gate's options come and go with transformers' releases.
    options = "swiglu_alpha", "limit_after_act", "gate_softcap"
    obstacles = {name: getattr(module, name, None) for name in options} | {
        f"blocks of {module.block_size}": tuple(module.block_size or ()) != (128, 128),
        "4-bit weights": module.down_proj.dtype != torch.float8_e4m3fn,
        "static activation scales": module.activation_scheme != "dynamic",
        "no gate": not module.has_gate,
        "a gate of the model's own": (
            type(module)._apply_gate is not finegrained_fp8.FP8Experts._apply_gate
        ),
        "another activation than SiLU": not isinstance(module.act_fn, _SILU),
    }
    if found := [name for name, is_there in obstacles.items() if is_there]:
        raise unsupported(
            f"block-scaled FP8 experts with {found[0]}; "
            "dequantise them, or choose another experts_implementation"
        )
    gate_up, down = (
        pagewarp.pack_experts(
            getattr(module, name), getattr(module, f"{name}_scale_inv"), format="fp8-block"
        )
        for name in ("gate_up_proj", "down_proj")
    )
    limit = getattr(module, "limit", None)
    return _whole_layer(hidden_states, gate_up, down, top_k_index, top_k_weights, limit)


def register() -> None:
    moe.ExpertsInterface.register(NAME, _experts)
    finegrained_fp8.FP8ExpertsInterface.register(NAME, _fp8_experts)
