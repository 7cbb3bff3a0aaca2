"""Whole models through SGLang's scheduler, radix cache, pools and model runner."""

import pytest
import torch
from sglang.srt.model_executor.forward_mode import ForwardMode

import tiny_models
from sglang_checks import check_generation
from sglang_graphs import GRAPHS, capture_decode, capture_draft, capture_prefill
from sglang_on_cpu import forked, generate, start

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
    check_generation(model, scheduler, flags, tiny_models.prompts(5, 70, 41, 33), graphs)


@BOTH_WAYS
@pytest.mark.parametrize("case", CASES)
def test_generation_matches_transformers(case, graphs, tmp_path):
    forked(serve, *CASES[case], tmp_path, [capture_prefill, capture_decode] if graphs else [])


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
    captured = [capture_draft(worker)] if graphs else []
    steps.clear()
    [prompt] = tiny_models.prompts(37)
    [request], _ = generate(scheduler, [prompt], 8)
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


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama", "--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("llama", "--enable-deterministic-inference", "deterministic inference"),
        ("gemma2", NGRAM, "a tree of drafts with a sliding window"),
        ("llama", NGRAM + "--speculative-num-draft-tokens 65", "more than 64 drafts"),
        ("llama", ADAPTIVE + "--cuda-graph-backend-prefill full", "--speculative-adaptive with"),
    ],
)
def test_refusals_at_start_up(name, flags, message, tmp_path):
    tiny_models.save(name, tmp_path)
    with pytest.raises(ValueError, match=message):
        forked(start, tmp_path, flags.format(folder=tmp_path))
