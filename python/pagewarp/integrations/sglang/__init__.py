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

    from pagewarp.integrations.sglang.admission import admit, admit_sparse_determinism
    from pagewarp.integrations.sglang.naming import leave_the_name

    choices.add_attention_backend_choices([NAME])
    choices.add_draft_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)
    register_resolution_hook("handle_model_specific_adjustments")(admit)
    register_resolution_hook("handle_model_specific_adjustments")(leave_the_name)
    register_resolution_hook("handle_deterministic_inference")(admit_sparse_determinism)
    HookRegistry.register("sglang.srt.runtime_context.publish", _configured, HookType.AFTER)


def _configured(_result: object, *_: object, role: str, **__: object) -> None:
    """A scheduler builds its model before its attention back end, so the experts cannot wait."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of
    from sglang.srt.runtime_context import attention_backends, get_server_args, get_spec

    if role != "scheduler":
        return
    arguments = get_server_args()  # They stay as they were given, whatever SGLang makes of them.
    if NAME in (*attention_backends(), get_spec().speculative_draft_attention_backend):
        from pagewarp.integrations.sglang import handover, log

        handover.register()
        log.register()
    if NAME in attention_backends_of(arguments):
        _take_the_target(arguments)


def _take_the_target(arguments: Any) -> None:
    from sglang.srt.runtime_context import attention_backends

    from pagewarp.integrations._engine_parts import Part
    from pagewarp.integrations.sglang import experts, log, naming

    names, reasons = attention_backends(), naming.reasons_of(arguments)
    if NAME in names:
        for phase, name in zip(("prefill", "decode"), names, strict=True):
            if name != NAME:
                log.roster.leave(f"{phase} attention", f"its back end is {name}", is_asked_for=True)
    elif names == ("dsa", "dsa"):
        from pagewarp.integrations.sglang import sparse

        sparse.register()
    elif "dsv4" not in names and (reasons or Part.ATTENTION.is_off):
        log.roster.takes(Part.ATTENTION, reasons)
    else:
        log.roster.leave("attention and experts", f"SGLang has put {names[0]} in pagewarp's place")
        return log.report()
    experts.register()
    log.register()


def _create(runner: Any) -> Any:
    from pagewarp.integrations._engine_parts import Part
    from pagewarp.integrations.sglang import backend, drafts, latent, log

    log.roster.takes(Part.LATENT_ATTENTION if runner.use_mla_backend else Part.ATTENTION)
    drafts.register()
    latent.register()
    return backend.PagewarpBackend(runner)
