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

TARGET_FLAGS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
DRAFT_FLAG = "speculative_draft_attention_backend"


def leave_the_name(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Runs SGLang's adjustments to such a model as if pagewarp had not been named."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

    names = set(attention_backends_of(arguments))
    config = model_config_of(arguments).hf_config if NAME in names else None
    flags = [*TARGET_FLAGS, DRAFT_FLAG]
    if config is not None and (is_deepseek_dsa(config) or is_deepseek_v4(config)):
        if names != {NAME}:
            raise ValueError(
                "pagewarp does not support sparse attention for prefill or decode alone. "
                f"Pass --attention-backend {NAME}, and no other back end."
            )
        drafts_itself = arguments.speculative_draft_model_path in (None, arguments.model_path)
        if getattr(arguments, DRAFT_FLAG) != NAME or not (drafts_itself or reasons_of(arguments)):
            flags.remove(DRAFT_FLAG)
        declare_resolution(arguments, NAME, **dict.fromkeys(flags))
    else:
        if NAME in names and not reasons_of(arguments):
            give_reasons(arguments, obstacles(arguments))
        named = [flag for flag in flags if getattr(arguments, flag) == NAME]
        if named and (Part.ATTENTION.is_off or reasons_of(arguments)):
            declare_resolution(arguments, NAME, **dict.fromkeys(named))
    adjust(arguments)


def give_reasons(arguments: Any, reasons: list[str]) -> None:
    """Makes unresolved arguments leave attention to SGLang, if there are any reasons.

    They travel with the arguments to the scheduler, whose settings may no longer show them.
    """
    arguments._pagewarp_reasons = reasons


def reasons_of(arguments: Any) -> list[str]:
    return getattr(arguments, "_pagewarp_reasons", [])
