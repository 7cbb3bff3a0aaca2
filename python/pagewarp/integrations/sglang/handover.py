"""Hands attention back to SGLang for what shows only in a built model.

SGLang has by then set itself up for pagewarp's name, but has built no back end. So the name can
still change, provided that SGLang would have made all its other settings the same.
"""

from functools import cache
from typing import Any

from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import attention_backends, get_context

from pagewarp.integrations._engine_parts import Part
from pagewarp.integrations.sglang import NAME, support
from pagewarp.integrations.sglang.log import roster
from pagewarp.integrations.sglang.naming import DRAFT_FLAG, TARGET_FLAGS, give_reasons


@cache
def register() -> None:
    """Here a scheduler has the models of the target and of its drafts, so all change together."""
    target = "sglang.srt.managers.scheduler.Scheduler.init_all_attention_backends"
    HookRegistry.register(target, _hand_back_if_needed, HookType.BEFORE)
    HookRegistry.apply_hooks()


def _hand_back_if_needed(scheduler: Any) -> None:
    worker = scheduler.draft_worker
    drafts = () if worker is None else worker._draft_model_runners()
    runners = [runner for runner in (scheduler.tp_worker.model_runner, *drafts) if _is_ours(runner)]
    if not (reasons := _reasons(runners)):
        return
    changes = _changes_without_pagewarp(scheduler.server_args, reasons)
    # A draft that gets a name of its own may also get another cache, which is there already.
    names = {*TARGET_FLAGS} if changes.get(DRAFT_FLAG) else {*TARGET_FLAGS, DRAFT_FLAG}
    if others := sorted(changes.keys() - names):
        raise ValueError(
            f"pagewarp does not support {'; '.join(reasons)}. It cannot hand attention back to "
            f"SGLang, whose own back end needs another {', '.join(others)}. "
            "Set PAGEWARP_ATTENTION=0 to start with that back end and pagewarp's experts."
        )
    get_context().override(NAME, **changes)
    for runner in drafts:
        if runner.draft_attention_backend == NAME:
            runner.draft_attention_backend = None  # It then follows the target.
    roster.takes(Part.ATTENTION, reasons, kind="draft" if runners[0].is_draft_worker else "")


def _is_ours(runner: Any) -> bool:
    own = runner.draft_attention_backend  # None for the target, and for a draft that follows it.
    return NAME in ((own,) if own else attention_backends())


def _reasons(runners: list[Any]) -> list[str]:
    """The target comes first, so a draft is blamed only for what is its own."""
    found: dict[str, str] = {}
    for runner in runners:
        support.check_refusals(runner)
        for obstacle in support.obstacles(runner):
            found.setdefault(obstacle, " in the draft model" if runner.is_draft_worker else "")
    return [obstacle + place for obstacle, place in found.items()]


def _changes_without_pagewarp(arguments: Any, reasons: list[str]) -> dict[str, Any]:
    """The settings that would differ, had the reasons been known from the start."""
    ours, theirs = _resolved_anew(arguments, []), _resolved_anew(arguments, reasons)
    return {
        name: value
        for name, value in theirs.items()
        # What differs even with the same arguments, such as a random seed, is not due to the name.
        if value != ours[name] and ours[name] == resolution_result(arguments, name)
    }


def _resolved_anew(arguments: Any, reasons: list[str]) -> dict[str, Any]:
    fresh = type(arguments)(**arguments._raw_input)
    give_reasons(fresh, reasons)
    fresh.resolve_once()
    return {name: resolution_result(fresh, name) for name in arguments._raw_input}
