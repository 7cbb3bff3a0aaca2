"""SGLang's `RadixAttention` over its own pools in bfloat16, against float64."""

from unittest.mock import patch

import pytest
import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import baichuan
from sglang.srt.models.deepseek_common.attention_backend_handler import AttnForwardMethod

import tiny_models
from sglang_on_cpu import Changed, forked, generate, start
from support.reference import Flex
from support.traffic import STEPS, Traffic


def new_runner(folder, flags="", **changes):
    tiny_models.save("llama", folder, head_dim=64, num_attention_heads=8, **changes)
    flags = f"--dtype bfloat16 --page-size 16 --max-running-requests 4 --context-length 300 {flags}"
    return start(folder, flags).tp_worker.model_runner


def run(runner, layer, batch, **arguments):
    decodes = max(batch.queries) == 1
    forward_batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE if decodes else ForwardMode.MIXED,
        batch_size=len(batch.rows),
        input_ids=torch.zeros_like(batch.slots),
        req_pool_indices=torch.tensor(batch.rows) + 1,
        seq_lens=torch.tensor(batch.lengths),
        seq_lens_cpu=torch.tensor(batch.lengths),
        seq_lens_sum=sum(batch.lengths),
        out_cache_loc=batch.slots,
        extend_seq_lens=None if decodes else torch.tensor(batch.queries, dtype=torch.int32),
        extend_seq_lens_cpu=None if decodes else list(batch.queries),
    )
    runner.attn_backend.init_forward_metadata(forward_batch)
    with forward_context(ForwardContext(attn_backend=runner.attn_backend)):
        q, k, v = (x.flatten(1) for x in (batch.q, batch.k, batch.v))
        return layer(q, k, v, forward_batch, **arguments)


def serve(folder, fp8, causal):
    runner = new_runner(folder, "--kv-cache-dtype fp8_e4m3" if fp8 else "")
    traffic = Traffic("cpu", 16)
    runner.req_to_token_pool.req_to_token[1:5, :256] = traffic.slots
    kind = AttentionType.DECODER if causal else AttentionType.DECODER_BIDIRECTIONAL
    layer = RadixAttention(8, 64, 0.2, 2, 1, logit_cap=2.0, sliding_window_size=19, attn_type=kind)
    layer.k_scale, layer.v_scale = descales = torch.tensor(0.03), torch.tensor(0.7)
    sinks = torch.randn(8).bfloat16()
    options = {"causal": causal, "scale": 0.2, "softcap": 2.0, "window": (19, 19), "sinks": sinks}
    for batch in map(traffic.advance, STEPS):
        out = run(runner, layer, batch, sinks=sinks)
        traffic.check(batch, out, descales if fp8 else None, **options)
    return runner.token_to_kv_pool.kv_cache_layout


@pytest.mark.parametrize(
    ("order", "fp8", "causal"), [("nhd", False, False), ("nhd", True, True), ("hnd", False, True)]
)
def test_a_window_a_softcap_and_sinks(order, fp8, causal, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", str(int(order == "hnd")))
    assert forked(serve, tmp_path, fp8, causal) == order


def serve_baichuan(folder, flags=""):
    """Only SGLang has the model, so it gets Llama's configuration and no weights."""
    flags += (
        ' --load-format dummy --json-model-override-args {"architectures":["BaichuanForCausalLM"]}'
    )
    on_cpu = Changed(torch, tensor=lambda data, dtype, **_: torch.tensor(data, dtype=dtype))
    with patch.object(baichuan, "torch", on_cpu):
        runner = new_runner(folder, flags, hidden_size=512, num_key_value_heads=8)
    traffic, layer = Traffic("cpu", 16, heads=(8, 8)), runner.model.model.layers[1].self_attn.attn
    runner.req_to_token_pool.req_to_token[1:5, :256] = traffic.slots
    alibi = Flex(slopes=0.5 ** torch.arange(1, 9))
    for batch in map(traffic.advance, STEPS):
        traffic.check(batch, run(runner, layer, batch), causal=True, flex=alibi)


def test_baichuan_gets_the_slopes_that_sglang_does_not_pass(tmp_path):
    forked(serve_baichuan, tmp_path)


def test_alibi_is_refused_with_a_tree_of_drafts(tmp_path):
    with pytest.raises(ValueError, match="a tree of drafts with ALiBi"):
        forked(serve_baichuan, tmp_path, "--speculative-algorithm NGRAM --page-size 1")


def refuse(folder):
    from pagewarp.integrations.sglang.backend import PagewarpBackend

    runner = new_runner(folder)
    layer = runner.model.model.layers[0].self_attn.attn
    with pytest.raises(ValueError, match="argument score_mod"):
        run(runner, layer, Traffic("cpu", 16).advance(STEPS[0]), score_mod=abs)
    with pytest.raises(ValueError, match="q_rope and k_rope without a latent cache"):
        run(runner, layer, Traffic("cpu", 16).advance(STEPS[0]), q_rope=torch.ones(1))
    layer.is_cross_attention, layer.v_head_dim = True, 60
    with pytest.raises(ValueError, match="is_cross_attention=True; heads of width 64/60"):
        PagewarpBackend(runner)


def read_the_right_keys(folder):
    from pagewarp.integrations.sglang.backend import PagewarpBackend

    runner, traffic = new_runner(folder, "--page-size 4"), Traffic("cpu", 4)
    runner.req_to_token_pool.req_to_token[1:5, :256] = traffic.slots
    layer, batch = RadixAttention(8, 64, 0.2, 2, 1), traffic.advance(STEPS[0])
    traffic.check(batch, run(runner, layer, batch), causal=True, scale=0.2)
    batch.k.neg_()  # As a kernel may leave them that has rotated them on their way to the cache.
    out = run(runner, layer, batch, save_kv_cache=False)
    batch.k.neg_()
    traffic.check(batch, out, causal=True, scale=0.2)

    assert not runner.attn_backend.needs_cpu_seq_lens
    runner.req_to_token_pool.req_to_token = torch.zeros(1, 2**20, dtype=torch.int32)
    assert PagewarpBackend(runner).needs_cpu_seq_lens
    assert not PagewarpBackend(Changed(runner, page_size=1)).needs_cpu_seq_lens


def test_stored_keys_come_from_the_cache_and_long_rows_are_cut(tmp_path):
    forked(read_the_right_keys, tmp_path)


def expand_after_a_prefix(folder):
    tiny_models.save("deepseek", folder)
    scheduler = start(folder)
    for layer in scheduler.tp_worker.model_runner.model.model.layers:
        layer.self_attn.dispatch_attn_forward_method = lambda batch: AttnForwardMethod.MHA
    generate(scheduler, tiny_models.prompts(70), 1)  # In two chunks.


def test_expanded_latent_keys_are_refused_if_they_leave_out_a_prefix(tmp_path):
    with pytest.raises(ValueError, match="expanded into heads after a cached prefix"):
        forked(expand_after_a_prefix, tmp_path)


def idle(folder):
    runner = new_runner(folder)
    runner.attn_backend.forward_metadata = None  # As SGLang's eager runner leaves an idle rank.
    runner.attn_backend.update_verify_buffers_to_fill_after_draft(None, None)
    return runner.attn_backend.forward_metadata


def test_an_idle_rank_has_no_tree_to_update(tmp_path):
    assert forked(idle, tmp_path) is None


def test_a_layers_options_are_refused_by_name(tmp_path):
    forked(refuse, tmp_path)
