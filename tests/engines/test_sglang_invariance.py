"""Under deterministic inference, a token's log-probability has the same bits in every phase."""

import pytest
import torch
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.model_executor.model_runner import ModelRunner

import sglang_dsa_on_cpu as dsa
import tiny_models
from invariance import invariant_calls, invariant_kernels
from sglang_on_cpu import Changed, forked, generate, start
from test_sglang_engine import CHAIN

FLAGS = " --enable-deterministic-inference --chunked-prefill-size 128 "
TOKENS = 4


def serve(name, flags, folder):
    ModelRunner.maybe_enable_batch_invariant_mode = lambda _: None  # Those kernels are for a GPU.
    if name in tiny_models.CONFIGS:
        tiny_models.save(name, folder)
        return start(folder, FLAGS + flags.format(folder=folder))
    _, scheduler, _ = dsa.serve(name, FLAGS + flags, folder, index_topk=48)
    # Without the mode, SGLang would now expand short prompts into heads.
    backend = scheduler.tp_worker.model_runner.attn_backend
    dsa_backend._supports_dsa_mha_one_shot = lambda _: True
    backend.token_to_kv_pool = Changed(backend.token_to_kv_pool, dtype=torch.bfloat16)
    return scheduler


def scores(scheduler, text):
    """The log-probabilities of its tokens as a prompt's, from the second on."""
    [request], _ = generate(scheduler, [text], 1, since=0)
    return list(request.logprob.input_token_logprobs_val[1:])


def check_phases(name, flags, folder):
    """Returns the names of pagewarp's operators that ran."""
    scheduler, prompts = serve(name, flags, folder), tiny_models.prompts(30, 100)
    with invariant_kernels(), invariant_calls() as names:
        (_, request), _ = generate(scheduler, prompts, TOKENS, since=0)  # It takes two chunks.
        text = prompts[1] + list(request.output_ids)[:TOKENS]
        whole, short = scores(scheduler, text), scores(scheduler, text[:20])
        [cached], _ = generate(scheduler, [text[:-1]], 1)
    in_chunks = request.logprob.input_token_logprobs_val[1:]
    assert [*in_chunks, *request.logprob.output_token_logprobs_val[:TOKENS]] == whole
    assert short == whole[:19]
    assert cached.cached_tokens
    assert cached.logprob.output_token_logprobs_val[0] == whole[-1]
    return names


@pytest.mark.parametrize(
    ("name", "flags", "operators"),
    [
        ("gemma2", "--page-size 1", {"append_and_attend"}),
        ("llama", CHAIN, {"append_and_attend"}),
        ("deepseek", "--page-size 16", {"append_kv", "attention"}),
        ("glm", "", {"sparse_attention", "select_keys", "moe"}),
    ],
    ids=["window", "chain", "latent", "sparse"],
)
def test_prefill_chunks_decoding_and_a_cached_prefix(name, flags, operators, tmp_path):
    assert forked(check_phases, name, flags, tmp_path) == operators
