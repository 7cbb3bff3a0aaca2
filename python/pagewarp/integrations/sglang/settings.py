"""What keeps dense attention with SGLang, as far as its arguments show before it builds a model."""

from typing import Any

from pagewarp.integrations._engine_parts import present
from pagewarp.integrations.sglang import NAME, traits

# A draft in a tree has its ancestors' keys at other places than decoding will.
DETERMINISTIC_TREES = "deterministic inference with a tree of drafts"
WINDOWED_TREES = "a tree of drafts with a sliding window"  # It would count places, not depths.
_WITH_DRAFT_MODELS = "EAGLE", "NEXTN", "EAGLE3", "STANDALONE"  # NEXTN is another name of EAGLE.
_ALGORITHMS = "NONE", "NGRAM", *_WITH_DRAFT_MODELS
_CACHES = "auto", "bf16", "bfloat16", "fp8_e4m3"
_MAX_TREE = 64


def obstacles(arguments: Any, model: Any = None) -> list[str]:
    """By what SGLang has resolved so far. A draft passes its own `model` configuration."""
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

    view, model = resolving_view(arguments), model or model_config_of(arguments)
    return present(_of_server(view), _of_model(view, model), _of_speculation(view, model))


def is_deterministic(arguments: Any) -> bool:
    """Whether a token must have the same bits in any batch, and in prefill and decode."""
    return bool(arguments.enable_deterministic_inference or arguments.rl_on_policy_target)


def _of_server(view: Any) -> dict[str, Any]:
    from sglang.srt.arg_groups.model_override_base import attention_backends_of

    cache, is_split = view.kv_cache_dtype, len(set(attention_backends_of(view))) > 1
    return {
        f"--kv-cache-dtype {cache}": cache not in _CACHES,
        "--quantization-param-path": cache == "fp8_e4m3" and view.quantization_param_path,
        "--enable-unified-memory": view.enable_unified_memory,
        "--prefill-only-disable-kv-cache": view.prefill_only_disable_kv_cache,
        "deterministic inference with two back ends": is_deterministic(view) and is_split,
        "context parallelism": view.attn_cp_size > 1 or view.dcp_size > 1 or view.enable_prefill_cp,
        "diffusion language models": view.dllm_algorithm is not None,
    }


def _of_model(view: Any, model: Any) -> dict[str, Any]:
    return {
        f"a {model.dtype} model on a GPU": view.device == "cuda" and model.dtype.itemsize != 2,
        "cross-attention": model.is_encoder_decoder,
        # One request's image would move its batch mates to the kernel for masks.
        "deterministic inference with image ranges": (
            is_deterministic(view) and traits.has_image_ranges(model)
        ),
    }


def _of_speculation(view: Any, model: Any) -> dict[str, Any]:
    from sglang.srt.model_executor.cuda_graph_config import Backend

    algorithm = (view.speculative_algorithm or "NONE").upper()
    found = {
        f"--speculative-algorithm {algorithm}": algorithm not in _ALGORITHMS,
        # It swaps back ends, while the graphs go on reading the first one's buffers.
        "--speculative-adaptive with --cuda-graph-backend-prefill full": (
            view.speculative_adaptive and view.cuda_graph_config.prefill.backend == Backend.FULL
        ),
    }
    if algorithm == "NGRAM":
        return found | _of_tree(view, model, view.speculative_num_draft_tokens)
    if algorithm not in _WITH_DRAFT_MODELS:
        return found
    steps, branches, drafts = _shape_of_drafts(view, model)
    if branches == 1:
        return found
    drafts_here = view.speculative_draft_attention_backend in (None, NAME)
    return {
        **found,
        **_of_tree(view, model, drafts),
        f"--speculative-eagle-topk times --speculative-num-steps over {_MAX_TREE}": (
            drafts_here and branches * steps > _MAX_TREE
        ),
        "--speculative-eagle-topk over 1 with --page-size over 1": (view.page_size or 1) > 1,
    }


def _of_tree(view: Any, model: Any, drafts: int | None) -> dict[str, Any]:
    chunk = traits.chunk_of(model)
    return {
        DETERMINISTIC_TREES: is_deterministic(view),
        f"a tree of more than {_MAX_TREE} drafts": (drafts or 0) > _MAX_TREE,
        # Without a pool for them, a configuration may name a window that no layer has.
        WINDOWED_TREES: model.is_hybrid_swa and not chunk,
        "a tree of drafts with chunked local attention": chunk,
    }


def _shape_of_drafts(view: Any, model: Any) -> tuple[int, int, int | None]:
    """Steps, branches and tokens. SGLang fills in its defaults only after it picks a back end."""
    from sglang.srt.arg_groups.model_override_base import record_of
    from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params

    steps, branches = view.speculative_num_steps, view.speculative_eagle_topk
    drafts = view.speculative_num_draft_tokens
    if steps is None and not view.speculative_adaptive:
        architecture = model.hf_config.architectures[0]
        steps, branches, drafts = _auto_choose_speculative_params(record_of(view), architecture)
    return steps or 1, branches or 1, drafts
