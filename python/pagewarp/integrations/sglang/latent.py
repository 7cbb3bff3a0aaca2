"""The form in which a model with latent attention (MLA) hands over its queries and keys."""

from functools import cache
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.runtime_context import get_exec

from pagewarp.integrations.sglang import NAME


@cache
def register() -> None:
    """Tells SGLang's MLA models when to expand their keys, and to pass rotary columns apart."""
    AttentionBackendRegistry.register(NAME, _method)
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)


def keep_joined_if_needed(runner: Any) -> None:
    """Has all models of the process concatenate the two parts, if this one's cannot come apart."""
    if not runner.use_mla_backend or NAME not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
        return
    # SGLang applies Mistral Large 3's scale for each position only to a concatenated query.
    is_scaled = any(getattr(x, "llama_4_scaling_config", None) for x in runner.model.modules())
    if is_scaled or not 0 < runner.model_config.qk_rope_head_dim <= 64:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.remove(NAME)


def may_expand(batch: Any) -> bool:
    """The model expands only the batch's own tokens, so they must be all of its keys.

    A graph is captured without a cached prefix, but is replayed with one. Expanded keys also give a
    token other bits than decoding does.
    """
    return bool(
        batch.forward_mode.is_extend_without_speculative()
        and not is_in_prefill_graph_scope()
        and not get_exec().deterministic.enable_deterministic_inference
        and not any(batch.extend_prefix_lens_cpu)
    )


def _method(attention: Any, batch: Any) -> Any:
    # When the model expands, it writes the cache itself, and leaves out an FP8 cache's scale.
    is_fp8 = get_token_to_kv_pool().dtype == torch.float8_e4m3fn
    is_scaled = is_fp8 and attention.attn_mqa.k_scale_float not in (None, 1)
    return AttnForwardMethod.MHA if may_expand(batch) and not is_scaled else AttnForwardMethod.MLA
