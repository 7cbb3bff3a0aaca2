"""The plugin's table in SGLang's log."""

from functools import cache

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.utils.log_utils import print_info_once, print_warning_once

from pagewarp.integrations._engine_parts import Roster

roster = Roster("SGLang")


@cache
def register() -> None:
    """A runner builds its attention back end last, after its model."""
    target = "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends"
    HookRegistry.register(target, lambda *_: report(), HookType.AFTER)
    HookRegistry.apply_hooks()


def report() -> None:
    roster.report(print_info_once, print_warning_once)
