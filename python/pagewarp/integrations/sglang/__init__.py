"""The SGLang plugin: `--attention-backend pagewarp`.

Every SGLang process calls `register`. It adds the name, and two hooks that act only if the name is
picked. The back end and the experts are imported then.
"""

from functools import cache
from typing import Any

NAME = "pagewarp"


@cache
def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from pagewarp.integrations.sglang.gpt_oss import admit

    choices.add_attention_backend_choices([NAME])
    choices.add_draft_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)
    register_resolution_hook("handle_model_specific_adjustments")(admit)
    HookRegistry.register("sglang.srt.runtime_context.publish", _configured, HookType.AFTER)


def _configured(_result: object, *_: object, role: str, **__: object) -> None:
    """A scheduler builds its model before its attention back end, so the experts cannot wait."""
    from sglang.srt.runtime_context import attention_backends

    if role == "scheduler" and NAME in attention_backends():
        from pagewarp.integrations.sglang import experts

        experts.register()


def _create(runner: Any) -> Any:
    from pagewarp.integrations.sglang import backend, drafts, latent

    drafts.register()
    latent.register()
    return backend.PagewarpBackend(runner)
