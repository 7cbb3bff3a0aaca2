"""DeepSeek-V3.2 and GLM-5 through SGLang's scheduler, `dsa` back end, indexer and pools."""

import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from sglang.kernels.ops.attention.dsa.dequant_k_cache import dequantize_k_cache_paged_dsa
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer

import pagewarp
import sglang_dsa_on_cpu as dsa
import sglang_sparse_models as models
import tiny_models
from pagewarp.integrations.sglang import indexer, sparse
from pagewarp.integrations.sglang.sparse_support import indexers_of
from sglang_checks import check_generation, check_rows
from sglang_dsa_on_cpu import FP8, serve
from sglang_graphs import capture_decode, capture_draft, capture_draft_extend, capture_prefill
from sglang_on_cpu import Changed, forked, generate

EXPERTS = "plain experts", "pagewarp"
ATTENTION = "sparse attention", "pagewarp"
INDEXER = "indexer", "pagewarp"
GRAPHS = [capture_prefill, capture_decode]
MTP = """
    --speculative-algorithm EAGLE --speculative-num-steps 3
    --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
"""


def prompts():
    """The third takes two chunks, and the last finds a page of it in the cache."""
    *firsts, tail = tiny_models.prompts(5, 41, 100, 44)
    return [*firsts, firsts[2][:70] + tail[32:]]


def whole(name, flags, graphs, folder):
    model, scheduler, log = serve(name, flags, folder)
    assert log == [EXPERTS, ATTENTION, INDEXER]
    check_generation(model, scheduler, flags, prompts(), graphs)
    assert not dsa.calls


@pytest.mark.parametrize(
    ("name", "flags", "graphs"),
    [("deepseek", "", []), ("glm", FP8, GRAPHS), ("glm", "--enable-mixed-chunk", [])],
    ids=["deepseek", "glm-fp8-graphs", "glm-mixed"],
)
def test_generation_matches_transformers(name, flags, graphs, tmp_path):
    forked(whole, name, flags, graphs, tmp_path)


def in_part(name, flags, variables, graphs, left, folder):
    os.environ.update(variables)
    model, scheduler, log = serve(name, flags, folder)
    assert [ATTENTION in log, INDEXER in log] == [left != "attention", left != "indexer"]
    check_generation(model, scheduler, flags, prompts(), graphs)
    assert set(dsa.calls) == {left}


@pytest.mark.parametrize(
    "case",
    [
        ("deepseek", FP8, {"PAGEWARP_INDEXER": "0"}, [capture_decode], "indexer"),
        # SGLang's attention then reads positions, and places in a copy of the keys.
        ("deepseek", "", {"PAGEWARP_SPARSE": "0", "SGLANG_DSA_FUSE_TOPK": "0"}, [], "attention"),
        (
            "deepseek",
            FP8 + "--dsa-prefill-backend flashmla_sparse",
            {},
            [capture_decode],
            "attention",
        ),
    ],
    ids=["indexer", "attention-by-positions", "attention-over-a-copy"],
)
def test_either_part_works_with_the_other_left_to_sglang(case, tmp_path):
    forked(in_part, *case, tmp_path)


def check_one(model, scheduler, prompt):
    [request], _ = generate(scheduler, [prompt], 3)
    logprobs = request.logprob.output_token_logprobs_val
    tiny_models.check(model, prompt, list(request.output_ids), logprobs)


def select_wrongly(folder):
    model, scheduler, _ = serve("deepseek", "--disable-radix-cache", folder)
    [prompt], select = tiny_models.prompts(models.TOP + 16), pagewarp.select_keys

    def one_short(*arguments, row_lengths, **options):
        select(*arguments, row_lengths=(row_lengths - 1).clamp(min=1), **options)

    def the_worst(q, cache, weights, *arguments, **options):
        select(q, cache, -weights, *arguments, **options)

    for mistake in one_short, the_worst:
        with patch.object(pagewarp, "select_keys", mistake), pytest.raises(AssertionError):
            check_one(model, scheduler, prompt)
    check_one(model, scheduler, prompt)
    for layer in model.model.layers:
        layer.self_attn.indexer.index_topk = 256
    with pytest.raises(AssertionError):  # Nor is it dense attention.
        check_one(model, scheduler, prompt)


def test_a_wrong_selection_shows(tmp_path):
    forked(select_wrongly, tmp_path)


def pad(folder):
    """As data and tensor parallelism do, outside graphs."""
    model, scheduler, _ = serve("deepseek", "--disable-radix-cache", folder)
    backend = scheduler.tp_worker.model_runner.attn_backend
    attend, [prompt] = backend._forward_fa3, tiny_models.prompts(30)

    def longer(x):
        return torch.cat([x, x[-1:]])

    def select(method, batch, layer_id, q, weights, *arguments, **options):
        lists = method(batch, layer_id, longer(q), longer(weights), *arguments, **options)
        assert (lists[-1] == -1).all()
        return lists[:-1]

    def more_rows(q_nope, q_rope, page_table, **options):
        slots = backend._pad_topk_indices(page_table, len(page_table) + 1)
        out = attend(q_nope=longer(q_nope), q_rope=longer(q_rope), page_table=slots, **options)
        assert not out[-1].any()
        return out[:-1]

    def more_counts(cache_seqlens, **options):
        return attend(cache_seqlens=longer(cache_seqlens), **options)

    for each in indexers_of(scheduler.tp_worker.model_runner):
        each._get_topk_paged = partial(select, each._get_topk_paged)
        each._get_topk_ragged = partial(select, each._get_topk_ragged)
    for padded in more_rows, more_counts:
        backend._forward_fa3 = padded
        check_one(model, scheduler, prompt)


def test_rows_and_counts_may_be_padded(tmp_path):
    forked(pad, tmp_path)


def expand_short_prompts(folder):
    model, scheduler, _ = serve("glm", "", folder, index_topk=90)
    backend = scheduler.tp_worker.model_runner.attn_backend
    # SGLang expands them on Hopper, and over a cache in 8 or 16 bits.
    dsa_backend._supports_dsa_mha_one_shot = lambda _: True
    backend.token_to_kv_pool = Changed(backend.token_to_kv_pool, dtype=torch.bfloat16)
    first, tail = tiny_models.prompts(70, 52)
    with patch.object(pagewarp, "attention", wraps=pagewarp.attention) as attention:
        check_one(model, scheduler, first)
        check_one(model, scheduler, first + tail[32:])  # Its decoding selects.
    sizes = [(len(call.args[0]), len(call.args[1])) for call in attention.call_args_list]
    assert sizes == [(70, 70)] * 3 + [(26, 90)] * 3


def test_short_prompts_attend_densely(tmp_path):
    forked(expand_short_prompts, tmp_path)


def in_16_bits(flags, folder):
    """Rounding would change a whole model's selections, so one layer is checked from its inputs."""
    _, scheduler, log = serve("deepseek", flags, folder, exact=False, num_hidden_layers=1)
    assert log == [ATTENTION, INDEXER]
    runner, calls = scheduler.tp_worker.model_runner, []
    pool, layer = runner.token_to_kv_pool, runner.model.model.layers[0].self_attn.attn_mqa
    layer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    with (
        patch.object(
            pool, "set_index_k_scale_buffer", wraps=pool.set_index_k_scale_buffer
        ) as write,
        patch.object(pagewarp, "select_keys", wraps=pagewarp.select_keys) as select,
    ):
        generate(scheduler, tiny_models.prompts(66), 1)
    [(_, (latent_q, latent, *_), named, out)], written = calls, write.call_args.kwargs

    q, _, weights, _ = select.call_args.args
    index_keys = models.dequantise(written["index_k"], written["index_k_scale"])
    scores = ((q.double() @ index_keys.T).relu() * weights[..., None]).sum(1)
    is_seen = torch.ones(66, 66, dtype=torch.bool).tril()
    is_best = scores >= scores.where(is_seen, -torch.inf).topk(models.TOP).values[:, -1:]

    keys = torch.cat([latent, named["k_rope"]], -1)
    if flags:  # SGLang's own reader agrees, but rounds to bfloat16.
        keys = dsa.unpack(pool.get_key_buffer(0)[written["loc"]])
        check_rows(dequantize_k_cache_paged_dsa(pool.get_key_buffer(0), written["loc"]), keys)
    keys, queries = keys[:, 0].double(), torch.cat([latent_q, named["q_rope"]], -1).double()
    logits = (queries @ keys.T * layer.scaling).where((is_seen & is_best)[:, None], -torch.inf)
    check_rows(out, logits.softmax(-1) @ keys[:, :512])


@pytest.mark.parametrize("flags", ["", FP8], ids=["bfloat16", "fp8"])
def test_bfloat16_over_the_caches_that_sglangs_own_kernels_write(flags, tmp_path):
    forked(in_16_bits, flags, tmp_path)


@contextmanager
def sglangs_kernels():
    ours, theirs = sparse.PagewarpSparseBackend, dsa_backend.DeepseekSparseAttnBackend
    select = dsa_indexer.Indexer._get_topk_paged
    with (
        patch.object(ours, "_forward_fa3", theirs._forward_fa3),
        patch.multiple(indexer.PagewarpIndexer, _get_topk_paged=select, _get_topk_ragged=select),
    ):
        yield


def speculate(folder, shares_lists):
    flags = MTP + "--disable-radix-cache"
    model, scheduler, log = serve("glm", flags, folder, index_share_for_mtp_iteration=shares_lists)
    assert set(log) == {EXPERTS, ATTENTION, INDEXER}
    runner, worker = scheduler.tp_worker.model_runner, scheduler.draft_worker.draft_worker
    texts, steps = tiny_models.prompts(30, 61), []  # The second one's drafts cross into a page.

    @torch.library.custom_op("test::note", mutates_args=())  # So that a graph repeats it.
    def note(mode: str, tokens: torch.Tensor, at: torch.Tensor, logits: torch.Tensor) -> None:
        steps.append((mode, tokens.tolist(), at.tolist(), logits.log_softmax(-1)))

    def record(forward, tokens, positions, batch, **options):
        output = forward(tokens, positions, batch, **options)
        if not batch.forward_mode.is_extend_without_speculative():
            note(batch.forward_mode.name, tokens, positions, output.next_token_logits)
        return output

    def run():
        """Checks each verified row, and returns the steps of the draft layer without padding."""
        steps.clear()
        requests, _ = generate(scheduler, texts, 3)
        for mode, tokens, positions, logprobs in steps:
            for n, request in enumerate(requests if mode == "TARGET_VERIFY" else []):
                text = [*texts[n], *request.output_ids][: positions[4 * n]]
                expected = tiny_models.logprobs_after(model, text + tokens[4 * n : 4 * n + 4])
                tiny_models.check_close(logprobs[4 * n : 4 * n + 4], expected[-4:])
        assert {step[0] for step in steps} == {"TARGET_VERIFY", "DECODE", "DRAFT_EXTEND_V2"}
        return [logprobs[:2] for mode, *_, logprobs in steps if mode == "DECODE"]

    for each in runner.model, worker.draft_runner.model:
        each.forward = partial(record, each.forward)
    eager = run()
    captured = [capture_decode(runner), capture_draft(worker), capture_draft_extend(worker)]
    replayed = run()
    assert all(graph.replays for graph in captured)
    assert not dsa.calls

    # transformers has no draft layer, so the oracle for that is SGLang without pagewarp's kernels.
    runner.decode_cuda_graph_runner = None
    worker.cuda_graph_runner = worker.cuda_graph_runner_for_draft_extend = None
    with sglangs_kernels():
        expected = run()
    assert set(dsa.calls) == {"attention", "indexer"}
    torch.testing.assert_close([eager, replayed], [expected] * 2, rtol=0, atol=2e-4)


@pytest.mark.parametrize("shares_lists", [False, True], ids=["own-lists", "shared-lists"])
def test_verification_and_the_draft_layer(shares_lists, tmp_path):
    forked(speculate, tmp_path, shares_lists)
