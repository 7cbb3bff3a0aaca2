"""The plugin's table in vLLM's log."""

from vllm.logger import init_logger

from pagewarp.integrations._engine_parts import Roster

# vLLM configures only the loggers under its own name.
logger = init_logger("vllm.pagewarp")
roster = Roster("vLLM")


def report() -> None:
    roster.report(logger.info_once, logger.warning_once)
