"""Under `VLLM_BATCH_INVARIANT`, a token's log-probability has the same bits in every phase."""

import pytest
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import tiny_models
import vllm_on_cpu
import vllm_sparse_models
import vllm_sparse_on_cpu
from invariance import invariant_calls, invariant_kernels
from pagewarp.integrations.vllm.latent import PagewarpMLABuilder
from test_vllm_engine import OPTIONS

DETERMINISM = "vllm.model_executor.determinism.batch_invariant"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # It replaces PyTorch's kernels, and changes the environment, for the rest of the process.
    monkeypatch.setattr(f"{DETERMINISM}.init_batch_invariance", lambda: None)
    engines = []

    def start(name, **options):
        if name in tiny_models.CONFIGS:
            vllm_on_cpu.install(monkeypatch)
            tiny_models.save(name, tmp_path)
        else:
            vllm_sparse_on_cpu.install(monkeypatch, vllm_sparse_models.Rows())
            vllm_sparse_models.save(name, tmp_path)
        sizes = {"max_num_batched_tokens": 150, "kv_cache_memory_bytes": 1 << 26}
        engines.append(LLM(str(tmp_path), **OPTIONS | sizes | options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def generate(engine, prompts, tokens):
    """The last prompt's answer, the best log-probabilities after it, and its cached tokens."""
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=8)
    result = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)[-1]
    [output] = result.outputs
    best = {token: entry.logprob for token, entry in output.logprobs[-1].items()}
    return list(output.token_ids), best, result.num_cached_tokens


def assert_same_in_every_phase(engine, prompts, tokens):
    """Decodes after the last prompt, then prefills the same text after a prefix, and whole."""
    answer, decoded, _ = generate(engine, prompts, tokens)
    text = prompts[-1] + answer[:-1]
    _, after_a_prefix, cached = generate(engine, [text], 1)
    assert engine.reset_prefix_cache()
    _, whole, _ = generate(engine, [text], 1)
    assert cached
    assert decoded == after_a_prefix == whole


def check_phases(engine, length=140):
    """Returns the names of pagewarp's operators that ran."""
    prompts = tiny_models.prompts(15, length)  # The last takes two chunks.
    with invariant_kernels(), invariant_calls() as names:
        assert_same_in_every_phase(engine, prompts, 4)
    return names


def test_verifying_a_chain_in_windowed_and_full_layers(start, tmp_path):
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    engine = start("gemma2", speculative_config=draft | {"attention_backend": "PAGEWARP"})
    assert check_phases(engine) == {"append_and_attend"}


def test_latent_attention(start):
    assert check_phases(start("deepseek")) == {"append_kv", "attention"}


def test_sparse_attention(start, monkeypatch):
    """The prompt fits in a list, so it would run densely without the mode. Its answer does not."""
    monkeypatch.setattr(PagewarpMLABuilder, "reorder_batch_threshold", 1)
    names = check_phases(start("deepseek_v32", block_size=64, max_num_batched_tokens=130), 126)
    assert {"sparse_attention", "select_keys", "moe"} <= names
