"""Lets a model with sparse attention start under pagewarp's name.

SGLang's models, pools and graph runners all test for the name that it picks for such a model, `dsa`
or `dsv4`. So SGLang gets to pick, and pagewarp later takes its parts from that back end.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.integrations.sglang import NAME


def leave_the_name(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Runs SGLang's adjustments to a sparse model as if no back end had been named."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

    names = set(attention_backends_of(arguments))
    config = model_config_of(arguments).hf_config if NAME in names else None
    if config is not None and (is_deepseek_dsa(config) or is_deepseek_v4(config)):
        if names != {NAME}:
            raise ValueError(
                "pagewarp does not support sparse attention for prefill or decode alone. "
                f"Pass --attention-backend {NAME}, and no other back end."
            )
        flags = ["attention_backend", "prefill_attention_backend", "decode_attention_backend"]
        drafts_itself = arguments.speculative_draft_model_path in (None, arguments.model_path)
        if drafts_itself and arguments.speculative_draft_attention_backend == NAME:
            flags.append("speculative_draft_attention_backend")
        declare_resolution(arguments, NAME, **dict.fromkeys(flags))
    adjust(arguments)
