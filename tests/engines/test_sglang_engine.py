"""Whole models through SGLang's scheduler, radix cache, pools and model runner."""

import math

import pytest
import torch
from sglang.srt.model_executor.forward_mode import ForwardMode

import tiny_models
from sglang_checks import check_generation
from sglang_graphs import GRAPHS, capture_decode, capture_draft, capture_prefill
from sglang_on_cpu import OVERLAP, forked, generate, start
from sglang_overheads import watched

DRAFT = """
    --speculative-algorithm STANDALONE --speculative-draft-model-path {folder}
    --speculative-num-steps 3
"""
CHAIN = DRAFT + "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --page-size 4"
TREE = DRAFT + "--speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
NGRAM = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 6 "
ADAPTIVE = CHAIN + " --speculative-algorithm EAGLE --speculative-adaptive "
CASES = {
    "plain": ("llama", "--page-size 1"),
    "mixed": ("llama", "--page-size 16 --enable-mixed-chunk"),
    "window": ("gemma2", "--page-size 4"),
    "chunks": ("llama4", "--page-size 4"),
    "chunks-chain": ("llama4", CHAIN),
    "latent": ("deepseek", "--page-size 16"),
    "chain": ("llama", CHAIN),
    "tree": ("llama", TREE),
    "ngram": ("llama", NGRAM),
}
DRAFTS = {
    "chain": ("llama", CHAIN),
    "tree": ("llama", TREE),
    "window": ("gemma2", CHAIN),
}
BOTH_WAYS = pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])


def serve(name, flags, folder, graphs):
    model = tiny_models.save(name, folder)
    scheduler = start(folder, GRAPHS + flags.format(folder=folder))
    runner = scheduler.tp_worker.model_runner
    assert type(runner.attn_backend.resolve(ForwardMode.EXTEND)).__name__ == "PagewarpBackend"
    with watched() as modes:
        check_generation(model, scheduler, flags, tiny_models.prompts(5, 70, 41, 33), graphs)
    assert "EXTEND" in modes
    assert ("DRAFT_EXTEND_V2" in modes) == ("STANDALONE" in flags)


@BOTH_WAYS
@pytest.mark.parametrize("case", CASES)
def test_generation_matches_transformers(case, graphs, tmp_path):
    forked(serve, *CASES[case], tmp_path, [capture_prefill, capture_decode] if graphs else [])


def test_a_tree_is_verified_without_lengths_on_the_host(tmp_path):
    forked(serve, "llama", TREE + OVERLAP, tmp_path, [capture_decode])


def scale_by_position(folder):
    scaling = {"original_max_position_embeddings": 4, "beta": 1.0}
    tiny_models.save("deepseek", folder, llama_4_scaling=scaling)
    scheduler = start(folder)
    model, queries = scheduler.tp_worker.model_runner.model.model, []
    layer = model.layers[0].self_attn.attn_mqa
    layer.register_forward_pre_hook(lambda _, arguments: queries.append(arguments[0].clone()))
    for beta in 0.0, 1.0:  # The second step of each has position 5, with the same token.
        model.llama_4_scaling_config["beta"] = beta
        generate(scheduler, tiny_models.prompts(5), 2)
    torch.testing.assert_close(queries[-1], queries[0] * (1 + math.log(2)))


def test_latent_queries_keep_a_scale_for_each_position(tmp_path):
    """SGLang would drop it from queries that come in two parts."""
    forked(scale_by_position, tmp_path)


def test_prefill_graphs_under_one_of_sglangs_wrappers(tmp_path):
    flags = "--prefill-attention-backend pagewarp --decode-attention-backend torch_native"
    forked(serve, "llama", flags, tmp_path, [capture_prefill])


def draft(name, flags, folder, graphs):
    model = tiny_models.save(name, folder)
    scheduler = start(folder, GRAPHS + flags.format(folder=folder))
    worker = scheduler.draft_worker.draft_worker
    assert type(worker.draft_attn_backend).__name__ == "PagewarpDraftBackend"
    steps, forward = [], worker.draft_runner.model.forward

    @torch.library.custom_op("test::note", mutates_args=())  # So that a graph repeats it.
    def note(tokens: torch.Tensor, positions: torch.Tensor, logits: torch.Tensor) -> None:
        steps.append((tokens.tolist(), int(positions[0]), logits.clone()))

    def record(tokens, positions, batch, **options):
        output = forward(tokens, positions, batch, **options)
        if batch.forward_mode.is_decode():
            note(tokens, positions, output.next_token_logits)
        return output

    worker.draft_runner.model.forward = record
    [prompt] = tiny_models.prompts(37)
    with watched():
        captured = [capture_draft(worker)] if graphs else []
        steps.clear()
        [request], _ = generate(scheduler, [prompt], 8)
    tables = [backend.forward_metadata.table for backend in worker.draft_attn_backend.attn_backends]
    assert len({table.data_ptr() for table in tables}) == 1
    text = [*prompt, *request.output_ids][1:]  # SGLang shifts a draft model's text by one token.
    assert len(steps) >= 4
    assert all(2 * graph.replays == len(steps) for graph in captured)
    for (firsts, at, early), (seconds, _, late) in zip(steps[::2], steps[1::2], strict=True):
        for branch, tokens in enumerate(zip(firsts, seconds, strict=True)):
            expected = tiny_models.logprobs_after(model, [*text[:at], *tokens])[-2:]
            logits = torch.stack([early[branch], late[branch]])
            tiny_models.check_close(logits.log_softmax(-1), expected)


@BOTH_WAYS
@pytest.mark.parametrize("case", DRAFTS)
def test_the_draft_model_matches_transformers(case, graphs, tmp_path):
    """Verification would hide a wrong draft."""
    forked(draft, *DRAFTS[case], tmp_path, graphs)


@pytest.mark.parametrize(("name", "page"), [("llama", 1), ("gemma2", 4)])
def test_a_chain_is_drafted_without_lengths_on_the_host(name, page, tmp_path):
    forked(draft, name, f"{CHAIN} --page-size {page} {OVERLAP}", tmp_path, True)
