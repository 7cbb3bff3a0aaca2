"""Which of vLLM's expert layers pagewarp takes."""

from collections.abc import Iterator
from typing import Any, Literal

from vllm.model_executor.model_loader.utils import get_model_cls

from pagewarp._core.packed_experts import Format
from pagewarp.integrations._engine_experts import (
    FP8_BLOCK,
    INT4,
    MXFP4,
    PLAIN,
    past_limits,
)
from pagewarp.integrations._engine_parts import present
from pagewarp.integrations.vllm.backend import in_machine

# By the exact name of vLLM's method, since a subclass may store something else.
STORAGE = {
    "UnquantizedFusedMoEMethod": PLAIN,
    "Fp8MoEMethod": FP8_BLOCK,
    "GptOssMxfp4MoEMethod": MXFP4,
    "Mxfp4MoEMethod": MXFP4,
    "MarlinMxfp4MoEMethod": MXFP4,  # DeepSeek-V4's on Hopper, whichever kernels vLLM then picks.
    "CompressedTensorsWNA16MoEMethod": INT4,
}
ACTIVATIONS: dict[str, Literal["swiglu", "swiglu_oai", "geglu"]] = {
    "silu": "swiglu",
    "swigluoai": "swiglu_oai",
    "gelu_tanh": "geglu",
}

_LAYERS = "RoutedExperts", "GptOssRoutedExperts"
# The other packages of `vllm.models` may read the experts' weights with kernels of their own.
_MODEL_PACKAGES = "deepseek_v32", "deepseek_v4", "qwen3_5"
# They hold the weights in the order of the kernels that saved them.
_PROCESSED_LOADS = "ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state"


def obstacles(layer: Any, method: Any, config: Any) -> Iterator[str]:
    """Names all that keeps `layer` with vLLM's own kernels."""
    moe, format = layer.moe_config, STORAGE[type(method).__name__].format
    sizes = moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition
    yield from present(
        in_machine(),
        _in_deployment(moe, config),
        _in_layer(layer, method, format),
        past_limits(format, moe.in_dtype, *sizes),
    )


def _in_deployment(moe: Any, config: Any) -> dict[str, bool]:
    parallel, load_format = moe.moe_parallel_config, config.load_config.load_format
    model = get_model_cls(config.model_config)
    path = model.__module__.split(".")
    return {
        f"--moe-backend {moe.moe_backend}": moe.moe_backend != "auto",
        f"--load-format {load_format}": load_format in _PROCESSED_LOADS,
        "LoRA": moe.is_lora_enabled,
        "EPLB": parallel.enable_eplb,
        "data, context or sequence parallelism": (
            max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
        ),
        f"{model.__name__}, from vllm.models": (
            path[:2] == ["vllm", "models"] and path[2] not in _MODEL_PACKAGES
        ),
    }


def _in_layer(layer: Any, method: Any, format: Format) -> dict[str, bool]:
    moe, activation = layer.moe_config, layer.activation.value
    inner = moe.intermediate_size_per_partition
    is_gpt_oss = type(layer).__name__ == "GptOssRoutedExperts" and format in ("plain", "mxfp4")
    cuts_blocks = format == "fp8-block" and inner % 128 != 0
    return {
        type(layer).__name__: type(layer).__name__ not in _LAYERS,
        # Only gpt-oss's loader is known to interleave its gates.
        f"the activation {activation}": (
            activation not in ACTIVATIONS or (activation == "swigluoai" and not is_gpt_oss)
        ),
        "swiglu_alpha or swiglu_beta": (layer.swiglu_alpha, layer.swiglu_beta) != (None, None),
        "quantisation-aware activations": moe.qat_activation_key is not None,
        "FP8 without 128 x 128 block scales": (
            format == "fp8-block" and list(method.weight_block_size or ()) != [128, 128]
        ),
        "integers other than symmetric INT4 in groups of 32": (
            format == "int4"
            and (method.num_bits, method.symmetric, method.group_size) != (4, True, 32)
        ),
        f"an FP8 inner size of {inner}": cuts_blocks and not _can_share_whole_blocks(moe),
        f"an MXFP4 inner size of {inner}": format == "mxfp4" and inner % 32 != 0 and not is_gpt_oss,
    }


def _can_share_whole_blocks(moe: Any) -> bool:
    """What vLLM's loader asks before it pads an FP8 shard."""
    return moe.intermediate_size % 128 == moe.hidden_dim % 128 == 0 and not moe.has_bias
