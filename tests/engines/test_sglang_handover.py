"""What pagewarp cannot run goes back to SGLang's own back end, however late it shows."""

import pickle

import pytest
from sglang.srt.runtime_context import attention_backends, override_platform

import image_models
import sglang_dsa_on_cpu as dsa
import sglang_on_cpu
import test_sglang_experts as with_experts
import tiny_models
from pagewarp.integrations.sglang import handover, naming, support
from pagewarp.integrations.sglang.log import report
from sglang_on_cpu import configure, forked, generate, listen, start
from test_sglang_engine import ADAPTIVE, CHAIN, NGRAM, TREE
from test_sglang_sparse_choices import GPU, resolved

DETERMINISTIC = "--enable-deterministic-inference "
DEFAULT_TREE = "--speculative-algorithm EAGLE --speculative-draft-model-path {folder} "
NARROW = "heads of width 20/20"


def left(words, part="attention"):
    return part, "SGLang", f"pagewarp does not take {words}"


def kind(backend):
    return type(backend).__name__


def configure_on_hopper(folder, flags):
    log = listen()
    dsa.as_on_hopper()
    with override_platform(is_cuda=True, is_sm90=True):
        arguments = configure(folder, GPU + flags.format(folder=folder))
    report()
    assert naming.reasons_of(pickle.loads(pickle.dumps(arguments))) == naming.reasons_of(arguments)
    return attention_backends(), log


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("llama", "--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        (
            "llama",
            "--kv-cache-dtype fp8_e4m3 --quantization-param-path x",
            "--quantization-param-path",
        ),
        ("llama", "--dtype float32", "a torch.float32 model on a GPU"),
        ("llama", DETERMINISTIC + NGRAM, "deterministic inference with a tree of drafts"),
        ("llama", DETERMINISTIC + DEFAULT_TREE, "deterministic inference with a tree of drafts"),
        (
            "llama",
            "--rl-on-policy-target fsdp --decode-attention-backend fa3",
            "deterministic inference with two back ends",
        ),
        (
            "gemma3",
            DETERMINISTIC + "--enable-multimodal",
            "deterministic inference with image ranges",
        ),
        ("gemma3", NGRAM, "a tree of drafts with a sliding window"),
        ("llama4", NGRAM, "a tree of drafts with chunked local attention"),
        ("llama", NGRAM + "--speculative-num-draft-tokens 65", "a tree of more than 64 drafts"),
        (
            "llama",
            TREE + " --speculative-num-steps 33",
            "--speculative-eagle-topk times --speculative-num-steps over 64",
        ),
        (
            "llama",
            DEFAULT_TREE + "--page-size 16",
            "--speculative-eagle-topk over 1 with --page-size over 1",
        ),
        (
            "llama",
            ADAPTIVE + "--cuda-graph-backend-prefill full",
            "--speculative-adaptive with --cuda-graph-backend-prefill full",
        ),
    ],
)
def test_the_arguments_and_the_configuration_decide_before_the_model(name, flags, words, tmp_path):
    if name == "gemma3":
        image_models.save(tmp_path)
    else:
        tiny_models.save(name, tmp_path)
    names, log = forked(configure_on_hopper, tmp_path, flags)
    assert "pagewarp" not in names
    assert log == [left(words)]


def test_sglang_then_sets_itself_up_as_without_the_flag(tmp_path, monkeypatch):
    tiny_models.save("llama", tmp_path)
    flags = DEFAULT_TREE.format(folder=tmp_path) + "--page-size 16"
    ours = forked(resolved, tmp_path, flags)
    unnamed = sglang_on_cpu.FLAGS.replace("--attention-backend pagewarp", "")
    monkeypatch.setattr(sglang_on_cpu, "FLAGS", unnamed)
    assert ours == forked(resolved, tmp_path, flags)


def keep_the_experts(folder):
    support._LAYER_DEFAULTS["pos_encoding_mode"] = "ALIBI"  # SGLang's Triton kernels ignore it.
    checkpoint, scheduler, log = with_experts.serve("qwen3", "plain", folder, "--dtype float32")
    assert log == [("plain experts", "pagewarp"), left("a layer with pos_encoding_mode='NONE'")]
    assert kind(scheduler.tp_worker.model_runner.attn_backend) == "TritonAttnBackend"
    with_experts.check_generation(scheduler, checkpoint.model, (20, 9), 3)


def test_a_layers_option_hands_attention_back_and_keeps_the_experts(tmp_path):
    forked(keep_the_experts, tmp_path)


def with_a_narrow_draft(folder, flags, generates):
    model, log = tiny_models.save("llama", folder), listen()
    tiny_models.save("llama", folder / "draft", head_dim=20)
    scheduler = start(folder, f"{CHAIN.format(folder=folder / 'draft')} {flags}")
    worker = scheduler.draft_worker.draft_worker
    for runner in scheduler.tp_worker.model_runner, worker.draft_runner:
        assert kind(runner.attn_backend) == "TritonAttnBackend"
    assert kind(worker.draft_attn_backend) == "TritonMultiStepDraftBackend"
    if generates:
        [prompt] = tiny_models.prompts(9)
        [request], _ = generate(scheduler, [prompt], 3)
        tokens, logprobs = request.output_ids, request.logprob.output_token_logprobs_val
        tiny_models.check(model, prompt, list(tokens)[:3], logprobs[:3])
        assert request.spec_verify_ct
    return log


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("", "attention"),
        ("--speculative-draft-attention-backend pagewarp", "attention"),
        (
            "--speculative-draft-attention-backend pagewarp --attention-backend triton",
            "draft attention",
        ),
    ],
    ids=["follows", "named", "alone"],
)
def test_a_draft_model_and_its_target_go_back_together(flags, part, tmp_path):
    log = forked(with_a_narrow_draft, tmp_path, flags, not flags)
    assert log == [left(f"{NARROW} in the draft model", part)]


def with_windows_in_one_pool(folder):
    tiny_models.save("gemma2", folder)
    log = listen()
    scheduler = start(folder, NGRAM + "--disable-hybrid-swa-memory")
    return kind(scheduler.tp_worker.model_runner.attn_backend), log


def test_a_window_that_only_the_layers_show_hands_a_tree_back(tmp_path):
    expected = "TritonAttnBackend", [left("a tree of drafts with a sliding window")]
    assert forked(with_windows_in_one_pool, tmp_path) == expected


def changes_on_hopper(folder):
    dsa.as_on_hopper()
    with override_platform(is_cuda=True, is_sm90=True, is_hopper_with_cuda_12_3=True):
        arguments = configure(folder, "--device cuda --dtype bfloat16")
        return handover._changes_without_pagewarp(arguments, [NARROW])


@pytest.mark.parametrize("name", ["llama", "deepseek", "llama4"])
def test_on_hopper_only_the_name_changes(name, tmp_path):
    tiny_models.save(name, tmp_path)
    assert forked(changes_on_hopper, tmp_path) == {"attention_backend": "fa3"}


def with_another_pool(folder):
    """SGLang keeps Gemma 3's windowed layers in a pool of their own, except on FlashAttention-3."""
    image_models.save(folder)
    support._LAYER_DEFAULTS["pos_encoding_mode"] = "ALIBI"
    with override_platform(is_hopper_with_cuda_12_3=True):
        start(folder)


def test_a_back_end_that_needs_another_set_up_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"needs another disable_hybrid_swa_memory\. Set"):
        forked(with_another_pool, tmp_path)
