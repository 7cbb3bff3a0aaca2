"""Checkpoints with routed experts, through vLLM's own loader and runner."""

from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.plugins import load_general_plugins

import expert_checkpoints
import tiny_models
import vllm_on_cpu
from expert_checkpoints import CHECKPOINTS
from pagewarp.integrations.vllm import expert_support
from pagewarp.integrations.vllm import experts as plugin
from pagewarp.integrations.vllm.log import report

OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 256,
    "max_num_seqs": 2,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 23,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
# Three requests decode in a graph for four, and their prompts are padded too.
GRAPHS = {
    "enforce_eager": False,
    "max_num_seqs": 4,
    "compilation_config": OPTIONS["compilation_config"]
    | {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [4, 256]},
}


@pytest.fixture
def start(tmp_path, platform):
    engines = []

    def start(name, format, **options):
        checkpoint = expert_checkpoints.write(name, format, tmp_path)
        backend = "PAGEWARP_MLA" if name == "deepseek" else "PAGEWARP"
        engines.append(LLM(str(tmp_path), attention_backend=backend, **OPTIONS | options))
        return checkpoint, engines[-1]

    yield start
    for engine in engines:  # Left to the collector, it would end a later test's process groups.
        engine.llm_engine.engine_core.shutdown()


@pytest.fixture
def platform(monkeypatch):
    if not torch.cuda.is_available():
        vllm_on_cpu.install(monkeypatch)
        vllm_on_cpu.skip_expert_kernels(monkeypatch)
    yield
    cleanup_dist_env_and_memory()


def be_one_of_two(patch, rank):
    """For the experts alone, so no other process is needed."""
    root, group = "vllm.model_executor", SimpleNamespace(world_size=2, rank_in_group=rank)
    patch.setattr(f"{root}.layers.fused_moe.layer.get_tensor_model_parallel_world_size", lambda: 2)
    patch.setattr(f"{root}.models.gpt_oss.get_ep_group", lambda: group)
    patch.setattr(
        FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", lambda *_, **__: (2, rank)
    )


def load_experts(config):
    """Builds the model anew, and returns its layer of experts."""
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config):
        modules = get_model(vllm_config=config).modules()
    [experts] = (module for module in modules if isinstance(module, RoutedExperts))
    return experts


def run(experts, layer):
    return experts.forward_modular(layer.x, layer.weights, layer.ids)


def why_it_stays(config, experts, log):
    log.clear()
    with set_current_vllm_config(config):
        method = experts._get_quant_method("", None, experts.moe_config)
    assert not isinstance(method, plugin.Experts)
    report()
    return log and log.why()


def check_whole_and_in_shards(patch, config, layer):
    layer = expert_checkpoints.on(config.device_config.device, layer)
    layer.check(run(load_experts(config), layer))
    for by_experts in False, True:
        config.parallel_config.enable_expert_parallel = by_experts
        parts = []
        for rank in range(2):
            be_one_of_two(patch, rank)
            shard = load_experts(config)
            assert shard.local_num_experts == layer.experts // (2 if by_experts else 1)
            assert shard.quant_method.storage.format == layer.down.format
            parts.append(run(shard, layer))
        assert all(part.any() for part in parts)
        layer.check(sum(parts))


def check_generation(engine, model, lengths=(100,), tokens=(9,)):
    prompts = tiny_models.prompts(*lengths)
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    sampling = [SamplingParams(max_tokens=n, **options) for n in tokens]
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    for prompt, result in zip(prompts, results, strict=True):
        answer = list(result.outputs[0].token_ids)
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        got = [row[token].logprob for row, token in zip(rows, prompt[1:] + answer, strict=True)]
        expert_checkpoints.check_logprobs(model, prompt, answer, got)


@pytest.mark.parametrize(("name", "format"), CHECKPOINTS)
def test_a_checkpoint_whole_and_in_shards(start, monkeypatch, log, name, format):
    checkpoint, engine = start(name, format)
    assert (f"{format} experts", "pagewarp") in log
    check_generation(engine, checkpoint.model)
    check_whole_and_in_shards(monkeypatch, engine.llm_engine.vllm_config, checkpoint.layer)


@pytest.mark.parametrize(
    ("package", "format", "attention"),
    [
        ("deepseek_v32", "fp8-block", ("DeepseekV32Attention", nn.Identity)),
        ("deepseek_v4", "mxfp4", ("_select_dsv4_attn_cls", lambda _: nn.Identity)),
        ("qwen3_5", "fp8-block", None),
    ],
)
@pytest.mark.usefixtures("platform")
def test_the_cuda_models_of_vllm_models(monkeypatch, tmp_path, log, package, format, attention):
    """Their experts are loaded and run. The rest needs a GPU, and sparse attention is left out."""
    architecture, layer = expert_checkpoints.write_experts_alone(package, format, tmp_path)
    module = import_module(f"vllm.models.{package}.nvidia.model")
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model(architecture, getattr(module, architecture))
    if attention:
        monkeypatch.setenv("PAGEWARP_SPARSE", "0")
        monkeypatch.setattr(module, *attention)
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "Stream", torch.cpu.Stream)
        on_hopper = import_module(
            "vllm.models.deepseek_v41.nvidia.quantization"
        ).MarlinMxfp4MoEMethod
        monkeypatch.setattr("vllm.models.deepseek_v4.quant_config.Mxfp4MoEMethod", on_hopper)
    load_general_plugins()
    config = EngineArgs(
        str(tmp_path), attention_backend="PAGEWARP", **OPTIONS
    ).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        initialize_model_parallel()
    experts = load_experts(config)
    assert (f"{format} experts", "pagewarp") in log
    check_whole_and_in_shards(monkeypatch, config, layer)

    monkeypatch.setattr(expert_support, "_MODEL_PACKAGES", ())
    assert f"{architecture}, from vllm.models" in why_it_stays(config, experts, log)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and ENGINE_DEVICE=cuda")
@pytest.mark.parametrize(("name", "format"), CHECKPOINTS[1:])
def test_decoding_in_padded_cuda_graphs(start, log, name, format):
    """DeepSeek's shared expert runs on a second stream."""
    replay = torch.cuda.CUDAGraph.replay
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
        checkpoint, engine = start(name, format, **GRAPHS)
        assert (f"{format} experts", "pagewarp") in log
        replays.reset_mock()
        # They end at different steps, so the padding takes over rows that held tokens.
        check_generation(engine, checkpoint.model, lengths=(100, 45, 70), tokens=(12, 24, 18))
    assert replays.call_count >= 23


def test_options_are_honoured_or_named(start, monkeypatch, log):
    checkpoint, engine = start("qwen3", "plain")
    config = engine.llm_engine.vllm_config
    layer = expert_checkpoints.on(config.device_config.device, checkpoint.layer)
    experts = load_experts(config)
    experts.swiglu_limit = 0.5
    replace(layer, limit=0.5).check(run(experts, layer))

    experts.swiglu_limit, experts.apply_router_weight_on_input = None, True
    single = replace(layer, ids=layer.ids[:, :1], weights=layer.weights[:, :1])
    scaled = layer.x * single.weights.bfloat16()
    replace(single, x=scaled, weights=torch.ones_like(single.weights)).check(run(experts, single))

    for owner, option, value, words in (
        (experts, "swiglu_alpha", 1.702, "does not take swiglu_alpha"),
        (experts, "activation", type(experts.activation).GELU, "does not take the activation gelu"),
        (experts.moe_config, "hidden_dim", 48, "does not take a hidden size of 48"),
        (config.load_config, "load_format", "sharded_state", "--load-format sharded_state"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, option, value)
            assert words in why_it_stays(config, experts, log)
    monkeypatch.setenv("PAGEWARP_EXPERTS", "0")
    assert "PAGEWARP_EXPERTS is 0" in why_it_stays(config, experts, log)
    config.attention_config.backend = None
    assert not why_it_stays(config, experts, log)
