"""Who runs what, when pagewarp is named for a model with sparse attention."""

import json
import os
import pickle
from unittest.mock import patch

import pytest
import torch
import transformers
from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.runtime_context import attention_backends, override_platform

import sglang_dsa_on_cpu as dsa
import sglang_on_cpu
import sglang_sparse_models as models
import tiny_models
from pagewarp.integrations._engine_parts import Part
from pagewarp.integrations.sglang import backend as dense
from pagewarp.integrations.sglang import experts, sparse, sparse_support, support
from pagewarp.integrations.sglang.log import report
from sglang_on_cpu import Changed, changed, configure, forked, listen, resolve

GPU = "--device cuda --dtype bfloat16 --chunked-prefill-size 256 --random-seed 0 "
MTP = "--speculative-algorithm EAGLE --speculative-draft-attention-backend {name}"


def resolved(folder, flags):
    """Every setting, as a scheduler's process gets it on Hopper."""
    dsa.as_on_hopper()
    with override_platform(is_cuda=True, is_sm90=True):
        arguments = resolve(folder, GPU + flags)
    arguments = pickle.loads(pickle.dumps(arguments))
    return {name: resolution_result(arguments, name) for name in arguments._raw_input}


@pytest.mark.parametrize(
    ("name", "flags"), [("deepseek", ""), ("glm", dsa.FP8 + MTP)], ids=["deepseek", "glm-fp8-mtp"]
)
def test_on_a_gpu_sglang_sets_itself_up_as_for_its_own_back_end(name, flags, tmp_path):
    models.save(name, tmp_path)
    ours, theirs = (
        forked(resolved, tmp_path, f"--attention-backend {backend} {flags.format(name=backend)}")
        for backend in ("pagewarp", "dsa")
    )
    assert theirs.pop("speculative_draft_attention_backend") == ("dsa" if flags else None)
    assert ours.pop("speculative_draft_attention_backend") is None  # It follows the target's.
    assert ours == theirs
    assert ours["dsa_decode_backend"] == ("flashmla_kv" if flags else "fa3")


def test_with_its_attention_off_pagewarp_changes_no_setting(tmp_path, monkeypatch):
    tiny_models.save("deepseek", tmp_path)
    monkeypatch.setenv("PAGEWARP_ATTENTION", "0")
    ours = forked(resolved, tmp_path, "")
    unnamed = sglang_on_cpu.FLAGS.replace("--attention-backend pagewarp", "")
    monkeypatch.setattr(sglang_on_cpu, "FLAGS", unnamed)
    assert ours == forked(resolved, tmp_path, "")


@pytest.mark.parametrize(
    ("name", "flag", "backend"),
    [
        ("llama", "--enable-deterministic-inference", "pagewarp"),
        ("deepseek", "--rl-on-policy-target fsdp", "pagewarp"),
        ("glm", "--enable-deterministic-inference", "dsa"),
    ],
)
def test_deterministic_inference_keeps_pagewarp_and_the_radix_cache(name, flag, backend, tmp_path):
    (models if backend == "dsa" else tiny_models).save(name, tmp_path)
    settings = forked(resolved, tmp_path, flag)
    assert settings["enable_deterministic_inference"]
    assert (settings["attention_backend"], settings["disable_radix_cache"]) == (backend, False)


def test_sglangs_own_sparse_kernels_are_still_refused_as_deterministic(tmp_path):
    models.save("glm", tmp_path)
    with pytest.raises(ValueError, match="supported for deterministic inference"):
        forked(resolved, tmp_path, "--attention-backend dsa --enable-deterministic-inference")


def test_llama_4_is_admitted_on_a_gpu(tmp_path):
    tiny_models.save("llama4", tmp_path)
    assert forked(resolved, tmp_path, "")["attention_backend"] == "pagewarp"
    with pytest.raises(AssertionError, match="required for Llama4"):
        forked(resolved, tmp_path, "--attention-backend torch_native")


def test_one_phase_alone_is_refused(tmp_path):
    models.save("deepseek", tmp_path)
    with pytest.raises(ValueError, match="sparse attention for prefill or decode alone"):
        forked(resolved, tmp_path, "--decode-attention-backend dsa")


def configure_v4(folder, flags):
    log = listen()
    dsa.as_on_hopper()
    with override_platform(is_cuda=True, is_sm90=True):
        configure(folder, GPU + flags)
    assert attention_backends() == ("dsv4", "dsv4")
    assert not experts.register.cache_info().currsize
    return log


@pytest.mark.parametrize(
    ("flags", "is_told"),
    [
        ("", True),
        ("--prefill-attention-backend pagewarp --decode-attention-backend pagewarp", True),
        ("--attention-backend dsv4", False),
    ],
)
def test_deepseek_v4_says_that_pagewarp_is_not_running(flags, is_told, tmp_path):
    config = transformers.DeepseekV4Config(num_hidden_layers=2).to_dict()
    config |= {"architectures": ["DeepseekV4ForCausalLM"], "compress_ratios": [4, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    log = forked(configure_v4, tmp_path, flags)
    told = "attention and experts", "SGLang", "SGLang has put dsv4 in pagewarp's place"
    assert log == [told] * is_told


def name_the_obstacles(folder):
    _, scheduler, log = dsa.serve("deepseek", "", folder)
    runner = scheduler.tp_worker.model_runner
    given, config, pool = runner.server_args, runner.model_config, runner.token_to_kv_pool

    def stays(backend=runner.attn_backend, **changes):
        """Why the attention and the indexer stay with SGLang, or None for one that does not."""
        parts = Part.INDEXER, Part.SPARSE_ATTENTION
        taken = [sparse_support.takes(part, backend, Changed(runner, **changes)) for part in parts]
        report()
        reasons = log.why(), log.why()
        assert taken[::-1] == [why is None for why in reasons]
        return reasons

    def backend_with(**changes):
        return {"backend": Changed(runner.attn_backend, **changes)}

    def flagged(**changes):
        return {"server_args": Changed(given, **changes)}

    def check(words, attention, indexer, **changes):
        why = f"pagewarp does not take {words}"
        assert stays(**changes) == (why if attention else None, why if indexer else None)

    assert stays() == (None, None)
    assert stays(device="cuda") == ("pagewarp does not take a torch.float32 model", None)
    with patch.dict(os.environ, PAGEWARP_SPARSE="0"):
        assert stays() == ("PAGEWARP_SPARSE is 0", None)

    other = Changed(config, hf_config=Changed(config.hf_config, architectures=["HYV4ForCausalLM"]))
    half = {"model_config": Changed(config, dtype=torch.half), "kv_cache_dtype": torch.half}
    for words, changes in {
        "HYV4ForCausalLM": {"model_config": other},
        "--enable-hisparse": flagged(enable_hisparse=True),
        "--enable-nvidia-megakernel": flagged(enable_nvidia_megakernel=True),
        "deterministic inference with a tree of drafts": flagged(rl_on_policy_target="fsdp")
        | {"spec_algorithm": Changed(None, is_ngram=lambda: True)},
        "--enable-unified-memory": {"runner_ids": Changed(None, is_translating=True)},
        "pooled index keys": backend_with(dsa_index_kpool=4),
        "a cache in a Changed": {"token_to_kv_pool": Changed(pool)},
    }.items():
        check(words, attention=True, indexer=True, **changes)
    for setting in {"attn_cp_size": 2}, {"dcp_enabled": True}:
        with changed(sparse_support, "get_parallel", **setting):
            check("context parallelism", attention=True, indexer=True)
    for words, changes in {
        "--dsa-decode-backend fa3": flagged(dsa_decode_backend="fa3"),
        "a torch.float16 model": half,
        "a torch.bfloat16 cache under torch.float32": {"kv_cache_dtype": torch.bfloat16},
        "latent and rotary widths of 512 and 0": backend_with(qk_rope_head_dim=0),
    }.items():
        check(words, attention=True, indexer=False, **changes)
    for words, changes in {
        "--dsa-topk-backend torch": backend_with(dsa_topk_backend=DSATopKBackend.TORCH),
        "an index_topk of 8193": backend_with(dsa_index_topk=8193),
    }.items():
        check(words, attention=False, indexer=True, **changes)
    first = sparse_support.indexers_of(runner)[0]
    kernel = Changed(sparse_support.get_exec().kernel, dsa_paged_mqa_logits_backend="deepgemm")
    for words, change in {
        "--dsa-paged-mqa-logits-backend deepgemm": changed(
            sparse_support, "get_exec", kernel=kernel
        ),
        "an FP4 indexer": patch.object(pool, "use_fp4_indexer", True),
        "index_init_tokens or index_local_tokens": patch.object(first, "num_local_tokens", 4),
        "FlashIndexer's choice of heads": patch.object(first, "linear_gate", abs),
    }.items():
        with change:
            check(words, attention=False, indexer=True)

    mode = Changed(None, enable_deterministic_inference=True)
    with (
        changed(sparse, "get_exec", deterministic=mode),
        patch.dict(os.environ, PAGEWARP_INDEXER="0"),
        pytest.raises(ValueError, match="needs pagewarp for both"),
    ):
        sparse.adopt(runner.attn_backend, runner)
    assert log[-1] == ("indexer", "SGLang", "PAGEWARP_INDEXER is 0")

    with pytest.raises(ValueError, match="its name for a separate sparse draft model"):
        dense.PagewarpBackend(runner)
    support.ops = Changed(None, why_no_gpu=lambda: "this is not Hopper")
    with pytest.raises(RuntimeError, match="pagewarp cannot run: this is not Hopper"):
        sparse.adopt(runner.attn_backend, Changed(runner, device="cuda"))


def test_what_stays_with_sglang_is_named(tmp_path):
    forked(name_the_obstacles, tmp_path)
