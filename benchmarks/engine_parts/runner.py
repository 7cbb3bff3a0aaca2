"""What a side does with its vLLM. Only the sides' processes import this."""

import time
from importlib.metadata import version
from typing import Any

from vllm import LLM, EngineArgs, SamplingParams
from vllm.platforms import current_platform

from engine_parts import loads
from engine_parts.loads import Load
from engine_parts.shapes import RANDOM_WEIGHTS

MAX_CONTEXT = 32768
# A change in the last bit sends a token to another expert, and random layers amplify that until
# vLLM correlates by only 0.8 with itself. Embeddings this much larger damp it, and wrong experts
# still show, though wrong attention may not. A power of two can be undone exactly.
DAMPING = 16
MORE_DAMPING = {"qwen3_moe": 32, "deepseek_v32": 256}  # At 16, vLLM misses the bound by itself.


class Runner:
    def start(self, options: dict[str, Any], timed: dict[str, Load]) -> dict[str, str]:
        """Returns what the figures depend on."""
        # Read apart from the engine, whose start can take minutes.
        model = EngineArgs(**options).create_model_config()
        if reasons := loads.misfits(timed, model.max_model_len, model.get_vocab_size()):
            raise SystemExit("; ".join(reasons))
        # vLLM refuses to start unless its cache could hold a request of the full length.
        context = {"max_model_len": min(model.max_model_len, MAX_CONTEXT)}
        self.llm = LLM(**context | options)
        self.is_random = options.get("load_format") == RANDOM_WEIGHTS["load_format"]
        self.damping = MORE_DAMPING.get(model.hf_config.model_type, DAMPING)
        versions = {package: version(package) for package in ("vllm", "torch")}
        return {"device": current_platform.get_device_name(), **versions}

    def seconds(self, load: Load, seed: str) -> float:
        prompts = load.prompts(seed)
        start = time.perf_counter()
        self._generate(load, prompts, [{}] * len(prompts))
        return time.perf_counter() - start

    def logprobs(self, prompt: Load, decoding: Load) -> dict[str, list[float]]:
        self._scale_embeddings(self.damping)
        values = {"prompt": self._of_prompt(prompt), "decoding": self._of_decoding(decoding)}
        self._scale_embeddings(1 / self.damping)
        return values

    def _scale_embeddings(self, factor: float) -> None:
        if self.is_random:
            self.llm.collective_rpc("scale_routed_embeddings", args=(factor,))

    def _of_prompt(self, load: Load) -> list[float]:
        [tokens] = load.prompts("prompt")
        [result] = self._generate(load, [tokens], [{"prompt_logprobs": 0}])
        # Nothing predicts the first token.
        return [result.prompt_logprobs[at][tokens[at]].logprob for at in range(1, len(tokens))]

    def _of_decoding(self, load: Load) -> list[float]:
        """Tokens are forced, so that near ties cannot send the sides apart.

        Each request has its own, or the values would differ by little more than their rounding.
        """
        prompts = load.prompts("decoding")
        forced = loads.TOKENS[:: len(loads.TOKENS) // len(prompts)][: len(prompts)]
        extras = [{"allowed_token_ids": [token], "logprobs": 0} for token in forced]
        return [
            step[token].logprob
            for token, result in zip(forced, self._generate(load, prompts, extras), strict=True)
            for step in result.outputs[0].logprobs
        ]

    def _generate(self, load: Load, prompts: list[list[int]], extras: list[dict[str, Any]]) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = [
            SamplingParams(max_tokens=answer, **greedy, **extra)
            for (_, answer), extra in zip(load.lengths, extras, strict=True)
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(inputs, sampling, use_tqdm=False)
        tokens = sum(len(result.outputs[0].token_ids) for result in results)
        if tokens != load.tokens_out:
            raise SystemExit(f"it generated {tokens} tokens in place of {load.tokens_out}")
        return results
