"""Whether a model with latent attention (MLA) expands its keys into heads, or reads its cache."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)

from pagewarp.integrations.sglang import NAME


def register() -> None:
    """Tells SGLang's MLA models which of their two forms to run."""
    AttentionBackendRegistry.register(NAME, _method)


def may_expand(batch: Any) -> bool:
    """The model expands only the batch's own tokens, so they must be all of its keys.

    A graph is captured without a cached prefix, but is replayed with one.
    """
    return bool(
        batch.forward_mode.is_extend_without_speculative()
        and not is_in_prefill_graph_scope()
        and not any(batch.extend_prefix_lens_cpu)
    )


def _method(attention: Any, batch: Any) -> Any:
    # When the model expands, it writes the cache itself, and leaves out an FP8 cache's scale.
    is_fp8 = get_token_to_kv_pool().dtype == torch.float8_e4m3fn
    is_scaled = is_fp8 and attention.attn_mqa.k_scale_float not in (None, 1)
    return AttnForwardMethod.MHA if may_expand(batch) and not is_scaled else AttnForwardMethod.MLA
