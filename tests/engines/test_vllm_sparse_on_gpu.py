"""The sparse models on a GPU, in CUDA graphs, against vLLM's own back ends."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import pagewarp
import tiny_models
import vllm_sparse_models as models
import vllm_v4_streams

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and ENGINE_DEVICE=cuda"
)

# vLLM's kernels take only the published lists and indexers.
SIZES = {
    "hidden_size": 256,
    "q_lora_rank": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "initializer_range": 0.06,
    "max_position_embeddings": 8192,
}
V32 = SIZES | {"index_topk": 2048}
# The layer with an indexer comes first, where its choice weighs most.
V4_LAYERS = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]
CHANGES = {
    "deepseek_v32": V32
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 64}
    | {"rope_parameters": tiny_models.YARN | {"original_max_position_embeddings": 2048}},
    "glm": V32 | {"num_attention_heads": 8, "num_key_value_heads": 8, "index_n_heads": 32},
    "deepseek_v4": SIZES
    | {"index_topk": 512, "index_n_heads": 64, "sliding_window": 128, "o_groups": 1}
    | {"o_lora_rank": 256, "layer_types": V4_LAYERS},
}
OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 8192,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 2048,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 29,
    "compilation_config": {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [4, 256],
    },
    "kernel_config": {"enable_jit_warmup": False},
}
# They end at different steps, so a graph's padding takes over rows that held tokens.
PROMPTS, TOKENS = tiny_models.prompts(6300, 5, 5100, 4200), (60, 10, 40, 50)
SELECTIVE = slice(4096, None)  # These rows keep at most half of their keys.


@contextmanager
def serving(folder, **options):
    engine = LLM(str(folder), **OPTIONS | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def prefill(engine):
    prompt, sampling = PROMPTS[0], SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    [result] = engine.generate({"prompt_token_ids": prompt}, sampling)
    rows = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    return torch.tensor([row[token].logprob for row, token in rows])


def decode(engine):
    """Each request is made to answer with a token of its own."""
    sampling = [
        SamplingParams(max_tokens=n, temperature=0, logprobs=0, allowed_token_ids=[n])
        for n in TOKENS
    ]
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling)
    answers = zip(results, TOKENS, strict=True)
    return torch.tensor([row[n].logprob for done, n in answers for row in done.outputs[0].logprobs])


@pytest.mark.parametrize(
    ("name", "cache"),
    [("deepseek_v32", "auto"), ("deepseek_v32", "fp8"), ("glm", "fp8"), ("deepseek_v4", "fp8")],
)
def test_the_log_probabilities_are_those_of_vllm(tmp_path, monkeypatch, name, cache):
    """Rounding moves a few keys in or out of a list. The worst keys show how little that is."""
    models.save(name, tmp_path, **CHANGES[name])
    options = {"kv_cache_dtype": cache, "block_size": 64}
    if name == "deepseek_v4":
        vllm_v4_streams.install(monkeypatch)
        options["block_size"] = 256
    calls, select = Counter(), pagewarp.select_keys

    def counted(operation, *args, **named):
        calls[operation.__name__, torch.cuda.is_current_stream_capturing()] += 1
        return operation(*args, **named)

    def worst_keys(q, keys, weights, *args, **named):
        return select(q, keys, -weights, *args, **named)

    operations = "sparse_attention", "select_keys", "moe"
    for operation in operations:
        monkeypatch.setattr(pagewarp, operation, partial(counted, getattr(pagewarp, operation)))
    with serving(tmp_path, attention_backend="PAGEWARP", **options) as engine:
        ours = prefill(engine), decode(engine)
        with patch.object(pagewarp, "select_keys", worst_keys):
            wrong = prefill(engine)
    assert all(calls[operation, captured] for operation in operations for captured in (False, True))

    calls.clear()
    with serving(tmp_path, **options) as engine:
        theirs = prefill(engine), decode(engine)
    assert not calls

    from_wrong = (wrong - theirs[0])[SELECTIVE].abs().mean()
    in_prefill, in_decode = ((a - b).abs() for a, b in zip(ours, theirs, strict=True))
    errors = in_prefill.mean(), in_prefill[SELECTIVE].mean(), in_decode.mean()
    print(f"{name}, {cache}: {[round(e.item(), 4) for e in errors]} against {from_wrong:.4f}")
    assert all(error < 0.15 * from_wrong for error in errors)
