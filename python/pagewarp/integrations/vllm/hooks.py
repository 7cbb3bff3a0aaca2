"""Where the plugin steps into vLLM's choices. It imports no back end until one is picked."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

_NAMES = "PAGEWARP", "PAGEWARP_MLA"


def install() -> None:
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader import utils as loader
    from vllm.v1.attention import selector

    # vLLM's table of MoE back ends serves FP8 alone, and only a platform can add to it.
    wrap(RoutedExperts, "_get_quant_method", _choose_experts)
    wrap(Attention, "__init__", _build_layer)
    wrap(selector, "_cached_get_attn_backend", _choose_backend)
    wrap(loader, "get_model_architecture", _import_model)
    # The one call that sees a finished model while its configuration is current.
    wrap(loader, "record_metadata_for_reloading", _model_built)


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Sends the calls of `owner`'s function to `hook`, with that function as the first argument."""
    original = getattr(owner, name)
    if getattr(original, "pagewarp_hook", None) is hook:
        return

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    vars(hooked)["pagewarp_hook"] = hook
    setattr(owner, name, hooked)


def _is_ours(backend: Any) -> bool:
    return getattr(backend, "name", None) in _NAMES


def _config_if_picked() -> Any:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return config if config and _is_ours(config.attention_config.backend) else None


def _choose_experts(choose: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    method = choose(layer, *args, **kwargs)
    if config := _config_if_picked():
        from pagewarp.integrations.vllm.experts import adopt

        adopt(layer, method, config)
    return method


def _choose_backend(
    choose: Callable[..., Any], backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
) -> Any:
    def by_name(name: Any) -> Any:
        return choose(name, attn_selector_config, *args, **kwargs)

    if not _is_ours(backend):
        return by_name(backend)
    from pagewarp.integrations.vllm.choice import latent_backend, plain_backend

    pick = latent_backend if attn_selector_config.use_mla else plain_backend
    return pick(backend, attn_selector_config, by_name)


def _build_layer(build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not _config_if_picked():
        return build(*args, **kwargs)
    from pagewarp.integrations.vllm.choice import building_layer

    with building_layer(signature(build).bind(*args, **kwargs).arguments):
        return build(*args, **kwargs)


def _import_model(resolve: Callable[..., Any], model_config: Any) -> Any:
    """The sparse models make their own choices, in modules too heavy to import beforehand."""
    architecture = resolve(model_config)
    if v32 := sys.modules.get("vllm.models.deepseek_v32.attention"):
        wrap(v32.DeepseekV32Attention, "__init__", _build_sparse_layer)
    if v4 := sys.modules.get("vllm.models.deepseek_v4.nvidia.model"):
        wrap(v4.DeepseekV4Attention, "__init__", _build_sparse_layer)
        wrap(v4, "_select_dsv4_attn_cls", _choose_v4_layer)
    if v41 := sys.modules.get("vllm.models.deepseek_v41.nvidia.model"):
        wrap(v41, "_select_dsv4_attn_cls", _choose_v4_layer)
    return architecture


def _model_built(record: Callable[[Any], None], model: Any) -> None:
    from pagewarp.integrations.vllm.log import report, roster

    record(model)
    if config := _config_if_picked():
        from pagewarp.integrations.vllm.choice import note_other_layers

        note_other_layers(model)
        if isinstance(config.additional_config, dict):
            # Part of the key of vLLM's compiled graphs, whose padding depends on who runs a layer.
            config.additional_config.setdefault("pagewarp", []).extend(roster.rows)
    report()


def _choose_v4_layer(choose: Callable[..., Any], config: Any) -> Any:
    if _is_ours(config.attention_config.backend):
        from pagewarp.integrations.vllm.choice import v4_layer

        return v4_layer(config, choose)
    return choose(config)


def _build_sparse_layer(build: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    build(layer, *args, **kwargs)
    if layer.indexer is not None and (config := _config_if_picked()):
        from pagewarp.integrations.vllm.choice import offer_indexer

        offer_indexer(layer.indexer, config)
