"""What a side does with its SGLang. Only the sides' processes import this."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.entrypoints.engine import Engine

from engine_parts import sglang_weights
from engine_parts.engines import SGLANG
from engine_parts.loads import Load
from engine_parts.runner import BaseRunner, check_count, check_fit

BIAS = 256.0  # Beyond the range of any model's logits.


class RandomEngine(Engine):
    run_scheduler_process_func = staticmethod(sglang_weights.run_scheduler)


class Runner(BaseRunner):
    def start(self, model: str, options: dict[str, Any], timed: dict[str, Load]) -> dict[str, str]:
        is_random = options.get("load_format") == SGLANG.random_weights["load_format"]
        self.engine = (RandomEngine if is_random else Engine)(**options | {"model_path": model})
        config = self.engine.tokenizer_manager.model_config
        check_fit(timed, config.context_len, config.vocab_size)
        self.random_model = config.hf_config.model_type if is_random else None
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        return {"device": device, "engine": version("sglang"), "torch": version("torch")}

    def _scale_embeddings(self, factor: float) -> None:
        self.engine.collective_rpc(sglang_weights.SCALE, factor=factor)

    def _of_prompt(self, load: Load, tokens: list[int]) -> list[float]:
        [result] = self._generate(load, [tokens], return_logprob=True, logprob_start_len=0)
        return [value for value, *_ in result["input_token_logprobs"][1:]]

    def _of_decoding(self, load: Load, prompts: list[list[int]], forced: list[int]) -> list[float]:
        """A token is forced by a bias, which also leaves it a log-probability of 0.

        So this reads that of the token before it, which is the difference of their logits.
        """
        extras = [{"logit_bias": {str(token): BIAS}} for token in forced]
        others = [[token - 1] for token in forced]
        results = self._generate(
            load, prompts, extras, return_logprob=True, token_ids_logprob=others
        )
        return [
            value + BIAS
            for result in results
            for [(value, *_)] in result["output_token_ids_logprobs"]
        ]

    def _generate(
        self,
        load: Load,
        prompts: list[list[int]],
        extras: Sequence[dict[str, Any]] = (),
        **wanted: object,
    ) -> list[dict[str, Any]]:
        sampling = [
            {"max_new_tokens": answer, "temperature": 0, "ignore_eos": True, **extra}
            for (_, answer), extra in zip(load.lengths, extras or [{}] * len(prompts), strict=True)
        ]
        answers = self.engine.generate(input_ids=prompts, sampling_params=sampling, **wanted)
        results = [answer["meta_info"] for answer in answers]
        check_count(load, sum(result["completion_tokens"] for result in results))
        return results
