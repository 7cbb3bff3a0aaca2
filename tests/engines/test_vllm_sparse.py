"""vLLM's CUDA models of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, whole, through its engine."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import pagewarp
import tiny_models
import vllm_own_kernels
import vllm_sparse_models as models
import vllm_sparse_on_cpu
from pagewarp.integrations.vllm.latent import PagewarpMLABuilder
from test_vllm_engine import OPTIONS

# The second prompt ends past the longest list, and shares a page with the last.
V32 = {"lengths": (5, 200, 126), "shared": 64, "block_size": 64, "max_num_batched_tokens": 100}
V4 = {"lengths": (2, 270, 262), "shared": 256, "block_size": 256, "max_num_batched_tokens": 144}


@pytest.fixture
def start(tmp_path, monkeypatch):
    rows, calls, engines = models.Rows(), Counter(), []
    vllm_sparse_on_cpu.install(monkeypatch, rows)
    vllm_own_kernels.install(monkeypatch)

    def counted(operation, *args, **options):
        calls[operation.__name__] += 1
        return operation(*args, **options)

    for name in "attention", "sparse_attention", "select_keys", "moe":
        monkeypatch.setattr(pagewarp, name, partial(counted, getattr(pagewarp, name)))

    def start(name, lengths, shared, **options):
        model = models.save(name, tmp_path)
        models.round_indexers(model, rows)
        if name == "deepseek_v4":
            models.round_v4_keys(monkeypatch, rows)
        elif options.get("kv_cache_dtype"):
            models.round_latents(model, lambda keys: models.in_record(rows.settle(keys), 128, 1e-4))
        options = OPTIONS | {"kv_cache_memory_bytes": 1 << 26} | options
        engine = LLM(str(tmp_path), **options)
        engines.append(engine)
        runner = engine.llm_engine.model_executor.driver_worker.model_runner
        calls.clear()
        prompts = torch.randint(3, tiny_models.VOCABULARY, (len(lengths), max(lengths)))
        prompts[:, :shared] = prompts[0, :shared]
        prompts = [row[:n].tolist() for row, n in zip(prompts, lengths, strict=True)]
        return SimpleNamespace(
            model=model, engine=engine, runner=runner, prompts=prompts, calls=calls
        )

    yield start
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def generate(served, prompts, tokens):
    """Yields each prompt, its answer, and that answer's log-probabilities."""
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    sampling = [SamplingParams(max_tokens=n, **options) for n in tokens]
    results = served.engine.generate([{"prompt_token_ids": p} for p in prompts], sampling)
    served.cached = sum(result.num_cached_tokens for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        chosen = zip(output.logprobs, output.token_ids, strict=True)
        yield prompt, list(output.token_ids), [row[token].logprob for row, token in chosen]


def check(served, prompts=None, tokens=(3, 4, 6)):
    """Requests end at different steps, so a graph's padding takes over rows that held tokens."""
    for result in generate(served, prompts or served.prompts, tokens):
        tiny_models.check(served.model, *result)


def check_in_graphs(served, patch):
    graphs = vllm_sparse_on_cpu.imitate_graphs(patch, served.runner)
    check(served)
    assert set(graphs) == {"FULL", "PIECEWISE"}
    assert served.cached


def check_that_a_wrong_choice_shows(served, patch):
    """The prompt is cached by now, so only a few rows go wrong."""
    select = pagewarp.select_keys

    def one_key_short(*args, seqused_k, row_lengths, **options):
        lengths = {"seqused_k": seqused_k, "row_lengths": row_lengths}
        shorter = {name: (n - 1).clamp(min=0) for name, n in lengths.items() if n is not None}
        return select(*args, **shorter, **options)

    def worst_keys(q, cache, weights, *args, **options):
        return select(q, cache, -weights, *args, **options)

    for wrong in one_key_short, worst_keys:
        patch.setattr(pagewarp, "select_keys", wrong)
        with pytest.raises(AssertionError, match=r"not close|assert \["):
            check(served, served.prompts[1:2], tokens=[2])


def test_deepseek_v32(start, monkeypatch):
    """Steps whose prompts fit in a list run dense, and the layer's pages lie between others'."""
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "BLHNC")
    monkeypatch.setattr(PagewarpMLABuilder, "reorder_batch_threshold", 1)
    served = start("deepseek_v32", **V32)
    for layer in served.runner.model.model.layers:  # On a GPU, dense steps skip the indexer.
        layer.self_attn._dense_mha_metadata_layer_name = layer.self_attn.layer_name
    check_in_graphs(served, monkeypatch)
    assert set(served.calls) == {"attention", "sparse_attention", "select_keys", "moe"}
    assert served.calls["select_keys"] < 2 * served.calls["moe"]
    check_that_a_wrong_choice_shows(served, monkeypatch)


def test_glm_over_fp8_records_with_a_shared_list(start, monkeypatch):
    served = start("glm", **V32, kv_cache_dtype="fp8")
    check_in_graphs(served, monkeypatch)
    assert served.calls["sparse_attention"] == 2 * served.calls["select_keys"] > 0
    assert served.engine.llm_engine.vllm_config.cache_config.cache_dtype == "fp8_ds_mla"


def test_a_model_and_its_cache_in_bfloat16(start):
    served = start("glm", **V32, dtype="bfloat16")
    [result] = generate(served, served.prompts[1:2], [12])
    from_sparse = models.errors(served.model, *result).median()
    served.model.model.layers[0].self_attn.indexer.index_topk = 512
    from_dense = models.errors(served.model, *result).median()
    assert from_sparse < 0.2 * from_dense


def test_drafting_and_verifying_with_mtp(start, monkeypatch):
    """vLLM accepts every draft, so the answer shows the drafts, and each verifying row counts."""
    draft = {"method": "mtp", "num_speculative_tokens": 2, "rejection_sample_method": "synthetic"}
    draft["synthetic_acceptance_rates"] = [1.0, 1.0]
    served = start("deepseek_v32", **V32, speculative_config=draft)
    graphs = vllm_sparse_on_cpu.imitate_graphs(monkeypatch, served.runner)
    for prompt, answer, logprobs in generate(served, served.prompts[1:], [7, 7]):
        assert models.errors(served.model, prompt, answer, logprobs).max() < 2e-4
        for place in 1, 2, 4, 5:
            assert answer[place] == models.next_draft(served.model, prompt + answer[:place])
    assert "FULL" in graphs
    drafter = served.runner.speculator.model.model.layers["2"].mtp_block.self_attn
    assert drafter.attn_backend.get_name() == "PAGEWARP"


def test_deepseek_v4(start, monkeypatch):
    served = start("deepseek_v4", **V4)
    check_in_graphs(served, monkeypatch)
    assert set(served.calls) == {"sparse_attention", "select_keys", "moe"}
    check_that_a_wrong_choice_shows(served, monkeypatch)


@pytest.mark.parametrize(
    ("name", "variable", "left"),
    [
        ("glm", "PAGEWARP_SPARSE", "select_keys"),
        ("glm", "PAGEWARP_INDEXER", "sparse_attention"),
        ("deepseek_v4", "PAGEWARP_INDEXER", "sparse_attention"),
    ],
)
def test_one_part_with_the_other_left_to_vllm(start, monkeypatch, name, variable, left):
    monkeypatch.setenv(variable, "0")
    served = start(name, **(V4 | {"lengths": (2, 80, 9)} if name == "deepseek_v4" else V32))
    check(served)
    assert set(served.calls) == {left, "moe"}
