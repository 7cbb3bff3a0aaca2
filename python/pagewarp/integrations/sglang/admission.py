"""Lets gpt-oss and Llama 4 start with pagewarp's attention.

SGLang holds each to a fixed list of back ends: those with sinks and sliding windows, and those with
chunks. This one has them all, but a plugin cannot add to a list.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.integrations.sglang import NAME

LLAMA_4 = "Llama4ForConditionalGeneration", "Llama4ForCausalLM"
_LISTED = "triton"


class _ListedView:
    """SGLang's view of its arguments, with a listed name in pagewarp's place."""

    attention_backend = _LISTED

    def __init__(self, view: Any) -> None:
        self._view = view

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)


def admit(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Runs SGLang's adjustments to the model, during which its check sees a listed name."""
    from sglang.srt.arg_groups import model_hook

    backends_of, view_of = model_hook.attention_backends_of, model_hook.resolved_view

    def architecture() -> Any:
        return model_hook.model_config_of(arguments).hf_config.architectures[0]

    def listed_backends(view: Any) -> tuple[str, ...]:
        names: tuple[str, ...] = backends_of(view)
        if architecture() != "GptOssForCausalLM":
            return names
        return tuple(_LISTED if name == NAME else name for name in names)

    def listed_view(arguments: Any) -> Any:
        view = view_of(arguments)
        is_held = view.attention_backend == NAME and architecture() in LLAMA_4
        return _ListedView(view) if is_held else view

    model_hook.attention_backends_of, model_hook.resolved_view = listed_backends, listed_view
    try:
        adjust(arguments)
    finally:
        model_hook.attention_backends_of, model_hook.resolved_view = backends_of, view_of
