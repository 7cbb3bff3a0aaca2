"""The SGLang plugin: `--attention-backend pagewarp`.

Every SGLang process calls `register`. It adds the name, and hooks that act only if the name is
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
    from pagewarp.integrations.sglang.sparse_models import leave_the_name

    choices.add_attention_backend_choices([NAME])
    choices.add_draft_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)
    register_resolution_hook("handle_model_specific_adjustments")(admit)
    register_resolution_hook("handle_model_specific_adjustments")(leave_the_name)
    HookRegistry.register("sglang.srt.runtime_context.publish", _configured, HookType.AFTER)


def _configured(_result: object, *_: object, role: str, **__: object) -> None:
    """A scheduler builds its model before its attention back end, so the experts cannot wait."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of
    from sglang.srt.runtime_context import attention_backends, get_server_args
    from sglang.srt.utils.log_utils import print_warning_once

    # The arguments stay as they were given, whatever SGLang makes of them.
    if role != "scheduler" or NAME not in attention_backends_of(get_server_args()):
        return
    from pagewarp.integrations.sglang import experts

    names = attention_backends()
    if NAME in names:
        experts.register()
    elif names == ("dsa", "dsa"):
        from pagewarp.integrations.sglang import sparse

        experts.register()
        sparse.register()
    else:
        print_warning_once(
            f"pagewarp is not running: SGLang has put {names[0]} in its place. "
            "The attention and the experts stay with SGLang."
        )


def _create(runner: Any) -> Any:
    from pagewarp.integrations.sglang import backend, drafts, latent

    drafts.register()
    latent.register()
    return backend.PagewarpBackend(runner)
