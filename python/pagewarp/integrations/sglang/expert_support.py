"""Which of SGLang's expert layers pagewarp takes."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.utils import is_moe_runner_backend_explicit
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_spec

from pagewarp._core.packed_experts import Format
from pagewarp.integrations._engine_experts import (
    FP8_BLOCK,
    INT4,
    MXFP4,
    PLAIN,
    Storage,
    past_limits,
)
from pagewarp.integrations._engine_parts import present

# By the exact name of SGLang's method or of its scheme, since a subclass may store something else.
_STORAGE = {
    "UnquantizedFusedMoEMethod": PLAIN,
    "Fp8MoEMethod": FP8_BLOCK,
    "Mxfp4MoEMethod": MXFP4,
    "CompressedTensorsWNA16MoE": INT4,
    "CompressedTensorsWNA16TritonMoE": INT4,
}
# Routers, dispatchers and models adapt to a layer's runner. For these they give ids and weights,
# with the ids made local, and expect the sum over the choices.
_RUNNERS = "triton", "marlin"
# They write a checkpoint's tensors into the parameters, and then have the method prepare them.
_LOAD_FORMATS = (
    *("auto", "dummy", "fastsafetensors", "instanttensor", "mistral"),
    *("npcache", "pt", "runai_streamer", "safetensors"),
)


class Gating(NamedTuple):
    """A layer's activation, in the terms of `pagewarp.moe`."""

    activation: Literal["swiglu", "swiglu_oai", "geglu"]
    limit: float | None = None
    interleaved: bool = False


def storage_of(layer: Any) -> Storage | None:
    """None if pagewarp does not know how the layer's method stores its weights."""
    name = type(layer.quant_method).__name__
    if name == "CompressedTensorsFusedMoEMethod":
        name = type(layer.scheme).__name__
    return _STORAGE.get(name)


def gating_of(config: Any) -> Gating | None:
    """What SGLang's Triton runner makes of these settings, or None if pagewarp has no such form."""
    alpha, clamp, limit = config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    if not config.is_gated or config.gemm1_beta not in (None, 1):
        return None
    if config.activation == "silu" and alpha == 1.702 and clamp is not None and limit is None:
        return Gating("swiglu_oai", clamp, config.gate_up_interleaved)
    if (alpha, config.gemm1_beta, clamp) != (None, None, None):  # Alone, it clamps after the SiLU.
        return None
    if config.activation == "gelu_tanh" and limit is None:
        return Gating("geglu")
    return Gating("swiglu", limit) if config.activation == "silu" else None


def obstacles(layer: Any) -> Iterator[str]:
    """Names all that keeps a layer of a known storage with SGLang's own kernels."""
    storage = storage_of(layer)
    assert storage is not None
    sizes = layer.num_local_experts, layer.hidden_size, layer.intermediate_size_per_partition
    yield from present(
        _in_deployment(layer),
        _in_layer(layer, storage.format),
        _in_fp8(layer) if storage is FP8_BLOCK else {},
        _in_int4(layer.scheme) if storage is INT4 else {},
        past_limits(storage.format, layer.params_dtype, *sizes),
    )


def _in_deployment(layer: Any) -> dict[str, Any]:
    moe, offload, model = get_exec().moe, get_exec().offload, get_model()
    asked, exchange = get_moe_runner_backend(), get_moe_a2a_backend()
    is_named, runner = is_moe_runner_backend_explicit(asked), layer.runner_backend or asked
    load_format = (layer.is_draft and get_spec().speculative_draft_load_format) or model.load_format
    return {
        f"--moe-runner-backend {asked.value}": is_named,
        f"layers set up for {runner.value}": not is_named and runner.value not in _RUNNERS,
        f"--moe-a2a-backend {exchange.value}": not exchange.is_none(),
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        f"--weight-cache-mode {model.weight_cache_mode}": model.weight_cache_mode != "off",
        "LoRA": get_lora().enable_lora or get_lora().lora_paths,
        # Each of these moves or replaces the parameters while the server runs.
        "EPLB": moe.enable_eplb,
        "--elastic-ep-backend": moe.elastic_ep_backend is not None,
        "--dwdp-size": get_parallel().dwdp_size > 1,
        "offloaded weights": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
    }


def _in_layer(layer: Any, format: Format) -> dict[str, Any]:
    config = layer.moe_runner_config
    gating = gating_of(config)
    settings = "is_gated", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"
    described = " ".join(f"{name}={getattr(config, name)}" for name in settings)
    interleaved = gating is not None and gating.interleaved
    return {
        type(layer).__name__: type(layer).__name__ != "FusedMoE",
        f"the activation {config.activation} ({described})": gating is None,
        f"interleaved gates in {format}": interleaved and format in ("fp8-block", "int4"),
        # Only then does the runner's padding come after all rows, where it can be cut off.
        "MXFP4 other than gpt-oss's": format == "mxfp4" and not (interleaved and layer.with_bias),
        "results that are not combined": config.no_combine or config.no_combine_rows,
        "routing weights on the input with biases or several choices": (
            config.apply_router_weight_on_input and (config.top_k != 1 or layer.with_bias)
        ),
    }


def _in_fp8(layer: Any) -> dict[str, Any]:
    method, inner = layer.quant_method, layer.intermediate_size_per_partition
    can_pad = (
        inner * layer.moe_tp_size % 128 == 0
        and layer.w13_weight.weight_loader == layer.weight_loader  # It loads one matrix at a time.
        and not (layer.use_presharded_weights or layer.with_bias)
    )
    return {
        "FP4 or MXFP8 experts in an FP8 checkpoint": method.is_fp4_expert or method.use_mxfp8,
        "FP8 without stored 128 x 128 block scales": (
            list(method.quant_config.weight_block_size or ()) != [128, 128]
            or not method.quant_config.is_checkpoint_fp8_serialized
        ),
        f"an FP8 inner size of {inner}": inner % 128 != 0 and not can_pad,
    }


def _in_int4(scheme: Any) -> dict[str, Any]:
    return {
        "integers other than symmetric INT4 in groups of 32": (
            (scheme.num_bits, scheme.sym, scheme.group_size) != (4, True, 32)
        ),
        "reordered groups (actorder)": scheme.actorder not in (None, "static"),
    }
