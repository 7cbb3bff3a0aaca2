"""vLLM's own loader finds the plugin, which only adds names."""

import pickle
import subprocess
import sys

from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins

LOAD = """
import sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
parse = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
assert {name.name for name in Names if name.is_overridden()} == {"PAGEWARP", "PAGEWARP_MLA"}
assert parse([]).attention_config.backend is None
assert parse(["--attention-backend", "PAGEWARP"]).attention_backend == "PAGEWARP"
both = '{"backend": "PAGEWARP_MLA", "mla_prefill_backend": "PAGEWARP"}'
assert parse(["--attention-config", both]).attention_config.backend is Names.PAGEWARP_MLA
added = {name for name in sys.modules if name.startswith("pagewarp.integrations.")}
assert added == {"pagewarp.integrations.vllm", "pagewarp.integrations.vllm.hooks"}, added
"""
UNPICKLE = """
import pickle, sys
config = pickle.load(sys.stdin.buffer)
from vllm.plugins import load_general_plugins
load_general_plugins()
assert config == type(config)(backend="pagewarp_mla", mla_prefill_backend="pagewarp")
"""


def test_the_command_line_gets_the_names_and_imports_no_back_end():
    subprocess.run([sys.executable, "-c", LOAD], check=True)


def test_a_spawned_process_reads_the_name_before_it_loads_plugins():
    load_general_plugins()
    config = AttentionConfig(backend="PAGEWARP_MLA", mla_prefill_backend="PAGEWARP")
    subprocess.run([sys.executable, "-c", UNPICKLE], input=pickle.dumps(config), check=True)
