"""SGLang's own loader finds the plugin, which changes nothing until its name is picked."""

import subprocess
import sys

LOAD = """
import sys
import sglang.srt.entrypoints.engine
before = set(sys.modules)
from sglang.srt.plugins import hook_registry, load_plugins
load_plugins()
from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
assert "pagewarp" in ATTENTION_BACKEND_CHOICES and "pagewarp" in ATTENTION_BACKENDS
assert list(hook_registry.HookRegistry._hooks) == ["sglang.srt.runtime_context.publish"]
added = {name for name in set(sys.modules) - before if "sglang" in name}
assert added <= {
    "pagewarp.integrations.sglang",
    "pagewarp.integrations.sglang.admission",
    "pagewarp.integrations.sglang.naming",
    "pagewarp.integrations.sglang.settings",
    "pagewarp.integrations.sglang.traits",
    "sglang.srt.arg_groups.resolution_hooks",
    "sglang.srt.layers.attention.attention_registry",
}, added
"""


def test_loading_imports_no_back_end_and_hooks_no_layer():
    subprocess.run([sys.executable, "-c", LOAD], check=True)
