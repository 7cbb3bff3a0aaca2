"""Lets gpt-oss start with pagewarp's attention.

SGLang holds that model to a fixed list of the back ends that have sinks and sliding windows. This
one has both, but a plugin cannot add to the list.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.integrations.sglang import NAME


def admit(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Runs SGLang's adjustments to the model, during which its check sees a listed name."""
    from sglang.srt.arg_groups import model_hook

    backends_of = model_hook.attention_backends_of

    def as_listed(view: Any) -> tuple[str, ...]:
        names: tuple[str, ...] = backends_of(view)
        if model_hook.model_config_of(arguments).hf_config.architectures[0] != "GptOssForCausalLM":
            return names
        return tuple("triton" if name == NAME else name for name in names)

    model_hook.attention_backends_of = as_listed
    try:
        adjust(arguments)
    finally:
        model_hook.attention_backends_of = backends_of
