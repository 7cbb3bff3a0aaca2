"""Image ranges, chunks and ALiBi on a GPU, in CUDA graphs, beside vLLM's Triton back end."""

import pytest
import torch
from vllm import SamplingParams

import image_models
import tiny_models
from image_models import PROMPTS
from test_vllm_sparse_on_gpu import pytestmark, serving  # noqa: F401
from vllm_on_cpu import answer_of

OPTIONS = {
    "block_size": 16,
    "max_model_len": 512,
    "max_num_batched_tokens": 64,
    "compilation_config": {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [4, 64],
    },
}
SAMPLING = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)


@pytest.fixture
def answer(tmp_path):
    def answer(backend, requests, **options):
        with serving(tmp_path, attention_backend=backend, **OPTIONS | options) as engine:
            context = engine.llm_engine.vllm_config.compilation_config.static_forward_context
            assert {layer.attn_backend.get_name() for layer in context.values()} == {backend}
            return engine.generate(requests, SAMPLING)

    return answer


def error(models, results):
    """The mean distance from float64 of the log-probabilities of the tokens that were chosen."""
    errors = []
    for model, result in zip(models, results, strict=True):
        prompt, (tokens, logprobs) = result.prompt_token_ids, answer_of(result)
        rows = tiny_models.logprobs_after(model, prompt + tokens[:-1])[len(prompt) - 1 :]
        errors.append(rows[range(len(tokens)), tokens] - torch.tensor(logprobs))
    return torch.cat(errors).abs().mean().item()


def test_gemma_3_with_images(answer, tmp_path):
    model = image_models.save(tmp_path)
    requests = [prompt.for_vllm() for prompt in PROMPTS]
    ours, theirs = (
        answer(backend, requests, skip_tokenizer_init=False, skip_mm_profiling=True)
        for backend in ("PAGEWARP", "TRITON_ATTN")
    )
    right, causal = ([p.shown_to(model, causally) for p in PROMPTS] for causally in (False, True))
    errors = error(right, ours), error(right, theirs), error(causal, ours)
    print("pagewarp {:.4f}, Triton {:.4f}, from causal images {:.4f}".format(*errors))
    assert errors[0] < min(2 * errors[1], errors[2] / 3)


@pytest.mark.parametrize(
    ("name", "options"), [("bloom", {}), ("llama4", {"language_model_only": True})]
)
def test_alibi_and_chunked_attention(answer, tmp_path, name, options):
    prompts = tiny_models.prompts(5, 300, 41, 33)
    models = [tiny_models.save(name, tmp_path)] * len(prompts)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    errors = [
        error(models, answer(backend, requests, **options))
        for backend in ("PAGEWARP", "TRITON_ATTN")
    ]
    print("pagewarp {:.4f}, Triton {:.4f}".format(*errors))
    assert errors[0] < 2 * errors[1]
