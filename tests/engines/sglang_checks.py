"""A running scheduler against transformers' model, or against float64."""

import tiny_models
from sglang_on_cpu import generate


def check_generation(model, scheduler, flags, prompts, graphs=()):
    """Also checks that the prefix cache, the graphs and what `flags` ask for were used."""
    captured = [capture(scheduler.tp_worker.model_runner) for capture in graphs]
    mixes = "mixed" in flags  # SGLang mixes no requests that ask for log-probabilities.
    requests, modes = generate(scheduler, prompts, 8, logprobs=not mixes)
    for prompt, request in zip(prompts, requests, strict=True):
        logprobs = request.logprob.output_token_logprobs_val[:8] if request.return_logprob else None
        tiny_models.check(model, prompt, list(request.output_ids)[:8], logprobs)
    assert any(request.cached_tokens for request in requests)
    assert all(graph.replays for graph in captured)
    assert ("MIXED" in modes) == mixes
    assert all(bool(request.spec_verify_ct) == ("speculative" in flags) for request in requests)


def check_rows(out, expected):
    """Each row of a layer's result is within two steps of bfloat16."""
    errors = (out.flatten(1) - expected.flatten(1)).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < 2**-7
