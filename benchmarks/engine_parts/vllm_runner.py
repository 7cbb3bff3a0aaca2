"""What a side does with its vLLM. Only the sides' processes import this."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from vllm import LLM, EngineArgs, SamplingParams
from vllm.platforms import current_platform

from engine_parts.engines import VLLM
from engine_parts.loads import Load
from engine_parts.runner import BaseRunner, check_count, check_fit

MAX_CONTEXT = 32768


class Runner(BaseRunner):
    def start(self, model: str, options: dict[str, Any], timed: dict[str, Load]) -> dict[str, str]:
        options = options | {"model": model}
        # Read apart from the engine, whose start can take minutes.
        config = EngineArgs(**options).create_model_config()
        check_fit(timed, config.max_model_len, config.get_vocab_size())
        # vLLM refuses to start unless its cache could hold a request of the full length.
        context = {"max_model_len": min(config.max_model_len, MAX_CONTEXT)}
        self.llm = LLM(**context | options)
        is_random = options.get("load_format") == VLLM.random_weights["load_format"]
        self.random_model = config.hf_config.model_type if is_random else None
        device = current_platform.get_device_name()
        return {"device": device, "engine": version("vllm"), "torch": version("torch")}

    def _scale_embeddings(self, factor: float) -> None:
        self.llm.collective_rpc("scale_routed_embeddings", args=(factor,))

    def _of_prompt(self, load: Load, tokens: list[int]) -> list[float]:
        [result] = self._generate(load, [tokens], [{"prompt_logprobs": 0}])
        return [result.prompt_logprobs[at][tokens[at]].logprob for at in range(1, len(tokens))]

    def _of_decoding(self, load: Load, prompts: list[list[int]], forced: list[int]) -> list[float]:
        extras = [{"allowed_token_ids": [token], "logprobs": 0} for token in forced]
        return [
            step[token].logprob
            for token, result in zip(forced, self._generate(load, prompts, extras), strict=True)
            for step in result.outputs[0].logprobs
        ]

    def _generate(
        self, load: Load, prompts: list[list[int]], extras: Sequence[dict[str, Any]] = ()
    ) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = [
            SamplingParams(max_tokens=answer, **greedy, **extra)
            for (_, answer), extra in zip(load.lengths, extras or [{}] * len(prompts), strict=True)
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(inputs, sampling, use_tqdm=False)
        check_count(load, sum(len(result.outputs[0].token_ids) for result in results))
        return results
