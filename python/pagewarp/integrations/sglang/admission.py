"""Takes pagewarp past SGLang's lists of back ends, where adding its name is not the way.

SGLang holds gpt-oss and Llama 4 each to a fixed list: the back ends with sinks and sliding windows,
and those with chunks. This one has them all, but a plugin cannot add to those lists. And a sparse
model runs under the name `dsa`, which is deterministic only on pagewarp's kernels.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.integrations.sglang import NAME
from pagewarp.integrations.sglang.traits import LLAMA_4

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


def admit_sparse_determinism(arguments: Any, check: Callable[[Any], None]) -> None:
    """Runs SGLang's set-up of deterministic inference, with `dsa` listed if pagewarp was named."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.model_override_base import attention_backends_of

    is_named = set(attention_backends_of(arguments)) == {NAME}
    lists = (
        choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES,
        choices.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND,
    )
    extended = [names for names in lists if is_named and "dsa" not in names]
    for names in extended:
        names.append("dsa")
    try:
        check(arguments)
    finally:
        for names in extended:
            names.remove("dsa")
