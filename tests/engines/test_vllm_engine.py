"""Whole models through vLLM's scheduler, cache manager and model runner."""

from unittest.mock import patch

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import tiny_models
import vllm_on_cpu
import vllm_sparse_models
from pagewarp.integrations.vllm.backend import PagewarpBackend

OPTIONS = {
    "attention_backend": "PAGEWARP",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 1 << 23,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    vllm_on_cpu.install(monkeypatch)

    def serve(name, lengths=(5, 70, 41, 33), prepare=None, check=tiny_models.check, **options):
        model = tiny_models.save(name, tmp_path, **options.pop("changes", {}))
        engine = LLM(str(tmp_path), **OPTIONS | options)
        layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        if prepare:
            prepare(model, layers)
        prompts = tiny_models.prompts(*lengths)
        sampling = SamplingParams(temperature=0, max_tokens=9, logprobs=0, ignore_eos=True)
        results = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling)
        for prompt, result in zip(prompts, results, strict=True):
            check(model, prompt, *vllm_on_cpu.answer_of(result))
        assert any(result.num_cached_tokens for result in results)
        assert all(type(layer.impl).__name__.startswith("Pagewarp") for layer in layers)
        return engine, next(iter(layers)).kv_cache

    yield serve
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize(("layout", "is_head_major"), [("LBNHC", False), ("BLHNC", True)])
def test_chunked_prompts_mixed_steps_and_cached_prefixes(serve, monkeypatch, layout, is_head_major):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    _, cache = serve("llama")
    assert (cache.stride(1) > cache.stride(2)) == is_head_major


def test_windowed_and_full_layers_with_a_softcap(serve):
    serve("gemma2")


def test_chunked_local_and_full_layers(serve):
    serve("llama4", language_model_only=True)


def test_alibi(serve):
    def prepare(model, _):
        for block in model.transformer.h:  # vLLM does not approximate it, as transformers does.
            block.mlp.gelu_impl = torch.nn.GELU()

    serve("bloom", prepare=prepare)


def test_latent_attention_with_short_and_long_chunks(serve):
    from pagewarp.integrations.vllm.latent import PagewarpMLAPrefill as Prefill

    method = Prefill.run_prefill_context_chunk
    with patch.object(Prefill, method.__name__, autospec=True, side_effect=method) as context:
        serve("deepseek", (400, 5, 41, 33), max_num_batched_tokens=160)
    assert context.called


def test_latent_attention_over_an_fp8_cache(serve):
    """An FP8 cache needs 16-bit queries. The chunks are short, so every key is read from it."""
    scale, errors = 0.3, []

    def prepare(model, layers):
        def in_cache(row):
            return (row / scale).to(torch.float8_e4m3fn).double() * scale

        vllm_sparse_models.round_latents(model, in_cache)
        for layer in layers:
            layer._k_scale.fill_(scale)

    def check(*result):
        errors.append(vllm_sparse_models.errors(*result))

    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    options["changes"] = {"initializer_range": 0.1}  # Sharper attention magnifies the rounding.
    _, cache = serve("deepseek", prepare=prepare, check=check, **options)
    assert (cache.dtype, cache.shape[-1]) == (torch.uint8, 576)
    assert torch.cat(errors).median() < 0.03


def test_a_draft_model_that_is_the_target_is_always_accepted(serve, tmp_path):
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    draft["attention_backend"] = "PAGEWARP"
    # A prompt with one uncached token would be padded with drafts that count as rejected.
    engine, _ = serve("llama", (5, 70, 41, 35), speculative_config=draft, disable_log_stats=False)
    counts = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
    drafted = counts["vllm:spec_decode_num_draft_tokens"]
    assert counts["vllm:spec_decode_num_accepted_tokens"] == drafted > 0


def test_layers_that_pagewarp_cannot_run_stay_with_vllm(tmp_path, monkeypatch, log):
    vllm_on_cpu.install(monkeypatch)
    monkeypatch.setattr(PagewarpBackend, "supports_sliding_window", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: vllm_on_cpu.HOPPER)
    model = tiny_models.save("gemma2", tmp_path)
    engine = LLM(str(tmp_path), **OPTIONS)
    assert log == [
        ("attention", "vLLM", "pagewarp does not take these layers (sliding window not supported)"),
        ("attention", "pagewarp"),
    ]
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    assert [layer.attn_backend.get_name() for layer in layers] == ["TRITON_ATTN", "PAGEWARP"]
    [prompt] = tiny_models.prompts(30)
    sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    [result] = engine.generate({"prompt_token_ids": prompt}, sampling)
    tiny_models.check(model, prompt, *vllm_on_cpu.answer_of(result))
    engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
