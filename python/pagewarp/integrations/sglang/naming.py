"""When SGLang picks the attention back end, although pagewarp was named.

SGLang's models, pools and graph runners all test for the name that it picks for a model with sparse
attention, `dsa` or `dsv4`. pagewarp later takes its parts from that back end. With its attention
turned off, or under settings that it cannot run, it takes the experts alone.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.integrations._engine_parts import Part
from pagewarp.integrations.sglang import NAME
from pagewarp.integrations.sglang.settings import obstacles


def leave_the_name(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Runs SGLang's adjustments to such a model as if pagewarp had not been named."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

    names = set(attention_backends_of(arguments))
    config = model_config_of(arguments).hf_config if NAME in names else None
    flags = ["attention_backend", "prefill_attention_backend", "decode_attention_backend"]
    if config is not None and (is_deepseek_dsa(config) or is_deepseek_v4(config)):
        if names != {NAME}:
            raise ValueError(
                "pagewarp does not support sparse attention for prefill or decode alone. "
                f"Pass --attention-backend {NAME}, and no other back end."
            )
        drafts_itself = arguments.speculative_draft_model_path in (None, arguments.model_path)
        if drafts_itself and arguments.speculative_draft_attention_backend == NAME:
            flags.append("speculative_draft_attention_backend")
        declare_resolution(arguments, NAME, **dict.fromkeys(flags))
    elif Part.ATTENTION.is_off or (NAME in names and obstacles(arguments)):
        flags.append("speculative_draft_attention_backend")
        if named := [flag for flag in flags if getattr(arguments, flag) == NAME]:
            declare_resolution(arguments, NAME, **dict.fromkeys(named))
    adjust(arguments)
