"""The plugin's lines in vLLM's log."""

from vllm.logger import init_logger

from pagewarp.integrations._engine_parts import Engine

# vLLM configures only the loggers under its own name.
logger = init_logger("vllm.pagewarp")


def engine() -> Engine:
    return Engine("vLLM", logger.info_once, logger.warning_once)
