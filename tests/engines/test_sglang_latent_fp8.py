"""DeepSeek-V3 in bfloat16 over an e4m3 latent cache, which both SGLang and pagewarp write."""

from functools import partial
from unittest.mock import patch

import torch

import tiny_models
from expert_checkpoints import check_logprobs
from pagewarp.integrations.sglang import support
from sglang_checks import check_rows
from sglang_graphs import GRAPHS, capture_decode, capture_prefill
from sglang_on_cpu import Changed, forked, generate, start


def rounded(x, scale):
    return (x.float() / scale).to(torch.float8_e4m3fn).double() * scale


def check_first_layer(scheduler, scale, modes):
    """A prompt in two chunks, and then decoding. `modes` says who writes the keys of each step."""
    runner, keys, seen = scheduler.tp_worker.model_runner, [], []
    pool, layer = runner.token_to_kv_pool, runner.model.model.layers[0].self_attn.attn_mqa
    store = pool.set_kv_buffer

    def by_sglang(layer, slots, k, v):
        if layer.layer_id == 0:
            seen.append("sglang")
            keys.append(rounded(k[:, 0], scale))
        store(layer, slots, k, v)

    def by_pagewarp(_, arguments, options, out):
        seen.append("pagewarp")
        keys.append(rounded(torch.cat([arguments[1], options["k_rope"]], -1)[:, 0], scale))
        q, k = torch.cat([arguments[0], options["q_rope"]], -1).double(), torch.cat(keys)
        is_seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        logits = (q @ k.T * layer.scaling).where(is_seen[:, None], -torch.inf)
        check_rows(out, logits.softmax(-1) @ k[:, :512])

    hook = layer.register_forward_hook(by_pagewarp, with_kwargs=True)
    with patch.object(pool, "set_kv_buffer", by_sglang), hook:
        generate(scheduler, tiny_models.prompts(70), 2)
    assert seen == modes


def serve(folder):
    model = tiny_models.save("deepseek", folder)
    flags = "--dtype bfloat16 --kv-cache-dtype fp8_e4m3 --page-size 16 --disable-radix-cache"
    scheduler = start(folder, GRAPHS + flags)
    runner, scale = scheduler.tp_worker.model_runner, 0.03
    check_first_layer(scheduler, 1, ["sglang", "pagewarp", "pagewarp"])

    def expand(expand_kv, *parts):
        return expand_kv(*(rounded(part, scale) for part in parts))

    for ours, theirs in zip(runner.model.model.layers, model.model.layers, strict=True):
        layer = ours.self_attn.attn_mqa  # It gets what a checkpoint's scales would leave.
        layer.k_scale, layer.v_scale = torch.tensor(scale), torch.tensor(0.7)
        layer.k_scale_float = scale
        theirs.self_attn.expand_kv = partial(expand, theirs.self_attn.expand_kv)
    check_first_layer(scheduler, scale, ["pagewarp"] * 3)

    graphs, prompts = [capture_prefill(runner), capture_decode(runner)], tiny_models.prompts(70, 40)
    for prompt, request in zip(prompts, generate(scheduler, prompts, 9, since=0)[0], strict=True):
        got = request.logprob.input_token_logprobs_val[1:]
        got += request.logprob.output_token_logprobs_val
        check_logprobs(model, prompt, list(request.output_ids), got)
    assert all(graph.replays for graph in graphs)

    support.check_device = lambda _: None
    support.check(Changed(runner, device="cuda"))


def test_a_layer_and_the_model_with_and_without_a_scale(tmp_path):
    forked(serve, tmp_path)
