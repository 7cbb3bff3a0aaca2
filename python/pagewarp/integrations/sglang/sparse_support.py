"""Which parts of a model with sparse attention pagewarp takes from SGLang's `dsa` back end."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel

from pagewarp.integrations._engine_parts import Part, present
from pagewarp.integrations.sglang.log import roster
from pagewarp.integrations.sglang.settings import DETERMINISTIC_TREES, is_deterministic
from pagewarp.integrations.sglang.support import has_trees

# DeepSeek-V3.2, GLM-5 and their draft layers. The other sparse models add steps of their own.
_MODELS = (
    *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV3ForCausalLMNextN"),
    *("GlmMoeDsaForCausalLM", "GlmMoeDsaForCausalLMNextN"),
)


def takes(part: Part, backend: Any, runner: Any) -> bool:
    """Whether nothing is in the way. Notes who runs the part."""
    return roster.takes(part, _obstacles(part, backend, runner))


def indexers_of(runner: Any) -> list[Any]:
    """A layer that reuses an earlier layer's lists has none."""
    found = (getattr(module, "indexer", None) for module in runner.model.modules())
    return [indexer for indexer in found if indexer is not None]


def _obstacles(part: Part, backend: Any, runner: Any) -> Iterator[str]:
    if (model := runner.model_config.hf_config.architectures[0]) not in _MODELS:
        yield model
        return
    of_part = _of_indexer if part is Part.INDEXER else _of_attention
    yield from present(_of_both(backend, runner), of_part(backend, runner))


def _of_both(backend: Any, runner: Any) -> dict[str, Any]:
    pool = type(runner.token_to_kv_pool).__name__
    return {
        "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled,
        "--enable-hisparse": runner.server_args.enable_hisparse,
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "--enable-nvidia-megakernel": runner.server_args.enable_nvidia_megakernel,
        DETERMINISTIC_TREES: is_deterministic(runner.server_args) and has_trees(runner),
        "pooled index keys": backend.dsa_index_kpool > 1,
        f"a cache in a {pool}": pool != "DSATokenToKVPool",  # The others shard or offload it.
    }


def _of_attention(backend: Any, runner: Any) -> dict[str, Any]:
    given, dtype, cache = runner.server_args, runner.model_config.dtype, runner.kv_cache_dtype
    widths = backend.kv_lora_rank, backend.qk_rope_head_dim
    is_exact_on_cpu = dtype == torch.float32 and runner.device == "cpu"
    return {
        f"--dsa-prefill-backend {given.dsa_prefill_backend}": given.dsa_prefill_backend,
        f"--dsa-decode-backend {given.dsa_decode_backend}": given.dsa_decode_backend,
        f"a {dtype} model": dtype != torch.bfloat16 and not is_exact_on_cpu,
        f"a {cache} cache under {dtype}": cache != dtype and not backend.dsa_kv_cache_store_fp8,
        f"latent and rotary widths of {widths[0]} and {widths[1]}": widths != (512, 64),
    }


def _of_indexer(backend: Any, runner: Any) -> dict[str, Any]:
    top, scores = backend.dsa_topk_backend.value, get_exec().kernel.dsa_paged_mqa_logits_backend
    top_flag = "--speculative-dsa-topk-backend" if runner.is_draft_worker else "--dsa-topk-backend"
    indexers = indexers_of(runner)
    return {
        f"{top_flag} {top}": top != "sgl-kernel",
        f"--dsa-paged-mqa-logits-backend {scores}": scores != "auto",
        f"an index_topk of {backend.dsa_index_topk}": backend.dsa_index_topk > 8192,
        "an FP4 indexer": runner.token_to_kv_pool.use_fp4_indexer,
        "index_init_tokens or index_local_tokens": any(
            getattr(indexer, f"num_{kind}_tokens", 0)
            for indexer in indexers
            for kind in ("init", "local")
        ),
        "FlashIndexer's choice of heads": any(
            getattr(indexer, "linear_gate", None) is not None for indexer in indexers
        ),
    }
