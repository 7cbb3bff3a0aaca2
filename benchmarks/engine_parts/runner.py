"""What a side does with its engine, whichever that is."""

import time
from abc import ABC, abstractmethod
from typing import Any

from engine_parts import loads
from engine_parts.loads import Load

# A change in the last bit sends a token to another expert, and random layers amplify that until
# vLLM correlates by only 0.8 with itself. Embeddings this much larger damp it, and wrong experts
# still show, though wrong attention may not. A power of two can be undone exactly.
DAMPING = 16
MORE_DAMPING = {"qwen3_moe": 32, "deepseek_v32": 256}  # At 16, vLLM misses the bound by itself.


class BaseRunner(ABC):
    random_model: str | None  # The `model_type`, if the weights are random. `start` sets it.

    @abstractmethod
    def start(self, model: str, options: dict[str, Any], timed: dict[str, Load]) -> dict[str, str]:
        """Returns what the figures depend on: `device`, and the versions `engine` and `torch`."""

    def seconds(self, load: Load, seed: str) -> float:
        prompts = load.prompts(seed)
        start = time.perf_counter()
        self._generate(load, prompts)
        return time.perf_counter() - start

    def logprobs(self, prompt: Load, decoding: Load) -> dict[str, list[float]]:
        """Decoded tokens are forced, so that near ties cannot send the sides apart.

        Each request has its own, or the values would differ by little more than their rounding.
        """
        requests = len(decoding.lengths)
        forced = list(loads.TOKENS[:: len(loads.TOKENS) // requests][:requests])
        damping = MORE_DAMPING.get(self.random_model, DAMPING) if self.random_model else None
        if damping:
            self._scale_embeddings(damping)
        values = {
            "prompt": self._of_prompt(prompt, *prompt.prompts("prompt")),
            "decoding": self._of_decoding(decoding, decoding.prompts("decoding"), forced),
        }
        if damping:
            self._scale_embeddings(1 / damping)
        return values

    @abstractmethod
    def _generate(self, load: Load, prompts: list[list[int]]) -> Any: ...

    @abstractmethod
    def _scale_embeddings(self, factor: float) -> None: ...

    @abstractmethod
    def _of_prompt(self, load: Load, tokens: list[int]) -> list[float]:
        """From the second token on, since nothing predicts the first."""

    @abstractmethod
    def _of_decoding(self, load: Load, prompts: list[list[int]], forced: list[int]) -> list[float]:
        """One for each step of each request."""


def check_fit(timed: dict[str, Load], context: int, vocabulary: int) -> None:
    if reasons := loads.misfits(timed, context, vocabulary):
        raise SystemExit("; ".join(reasons))


def check_count(load: Load, tokens: int) -> None:
    if tokens != load.tokens_out:
        raise SystemExit(f"it generated {tokens} tokens in place of {load.tokens_out}")
