"""Whole models through vLLM's engine on two ranks, each of which holds half of the cache."""

from safetensors.torch import load_file, save_file

import tiny_models
import vllm_on_cpu
import vllm_ranks
import vllm_sparse_models
from test_vllm_engine import OPTIONS

# The ranks that divide a cache must have the same KV head.
LLAMA = {"num_key_value_heads": 1, "num_hidden_layers": 1}


def serve(folder, lengths, **options):
    """Every rank's prompts with their answers and log-probabilities, and one rank's metrics."""
    prompts, answers = tiny_models.prompts(*lengths), []
    prompts[2] = prompts[1][: lengths[2]]  # A page spans both ranks, and MTP reuses one page fewer.
    options = OPTIONS | {"decode_context_parallel_size": vllm_ranks.RANKS} | options
    ranks = vllm_ranks.generate(folder, prompts, **options)
    for results, _ in ranks:
        assert any(result.num_cached_tokens for result in results)
        for prompt, result in zip(prompts, results, strict=True):
            answers.append((prompt, *vllm_on_cpu.answer_of(result)))
    return answers, ranks[0][1]


def test_chunked_prompts_mixed_steps_and_cached_prefixes(tmp_path):
    """One rank has no key of the first prompt. vLLM's merge takes no width of 24 as it is."""
    model = tiny_models.save("llama", tmp_path, **LLAMA | {"head_dim": 24, "num_hidden_layers": 2})
    answers, _ = serve(tmp_path, (1, 55, 35))
    for answer in answers:
        tiny_models.check(model, *answer)


def test_a_draft_model_that_is_the_target_is_always_accepted(tmp_path):
    model = tiny_models.save("llama", tmp_path, **LLAMA)
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    draft["attention_backend"] = "PAGEWARP"
    options = {"dcp_comm_backend": "a2a", "cp_kv_cache_interleave_size": 4}
    answers, metrics = serve(tmp_path, (2, 50, 35), speculative_config=draft, **options)
    for answer in answers:
        tiny_models.check(model, *answer)
    drafted = metrics["vllm:spec_decode_num_draft_tokens"]
    assert metrics["vllm:spec_decode_num_accepted_tokens"] == drafted > 0


def test_latent_attention_with_short_and_long_chunks_and_mtp(tmp_path):
    """The long prompt's second chunk is expanded into heads, and its third reads the cache.

    vLLM accepts every draft, so the answer shows the drafts, and each verifying row counts.
    """
    changes = {"first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
    model = tiny_models.save("deepseek", tmp_path, **changes).requires_grad_(False)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors |= vllm_sparse_models._draft_layer(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    draft = {"method": "mtp", "num_speculative_tokens": 2, "rejection_sample_method": "synthetic"}
    draft["synthetic_acceptance_rates"] = [1.0, 1.0]
    options = {"max_num_batched_tokens": 76, "cp_kv_cache_interleave_size": 2}
    answers, _ = serve(tmp_path, (2, 150, 67), speculative_config=draft, **options)
    for prompt, answer, logprobs in answers:
        assert vllm_sparse_models.errors(model, prompt, answer, logprobs).max() < 2e-4
        for place in 1, 2, 4, 5:
            assert answer[place] == vllm_sparse_models.next_draft(model, prompt + answer[:place])
