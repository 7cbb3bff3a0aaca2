"""Who gets each layer of vLLM's models, and what the log says of it."""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.model_executor.model_loader import utils as loader
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum

import tiny_models
import vllm_on_cpu
import vllm_own_kernels
import vllm_sparse_models
import vllm_sparse_on_cpu
from pagewarp.integrations.vllm import backend, choice
from test_vllm_engine import OPTIONS


@pytest.fixture
def build(tmp_path, monkeypatch):
    vllm_sparse_on_cpu.install(monkeypatch, rows=None)
    vllm_own_kernels.install(monkeypatch)
    load_general_plugins()

    def build(name, change=lambda _: None, **options):
        """The model's configuration and its modules, without weights."""
        (tiny_models if name in tiny_models.CONFIGS else vllm_sparse_models).save(
            name, tmp_path / name
        )
        options = OPTIONS | {"dtype": "bfloat16", "block_size": 256} | options
        config = EngineArgs(str(tmp_path / name), **options).create_engine_config()
        change(config)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            if not model_parallel_is_initialized():
                init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
                initialize_model_parallel()
            return config, list(loader.initialize_model(config).modules())

    yield build
    cleanup_dist_env_and_memory()


@pytest.fixture
def on_cuda(monkeypatch):
    """What pagewarp is told of the machine. The tensors stay on the CPU."""
    platform = SimpleNamespace(
        device_type="cuda", is_cuda=lambda: True, get_device_capability=lambda: vllm_on_cpu.HOPPER
    )
    for module in backend, choice:
        monkeypatch.setattr(module, "current_platform", platform)
    monkeypatch.setattr(torch.ops.pagewarp, "built_with_cuda", lambda: True)
    return platform


def attention(built):
    """The cache's type, and every class that takes part in attention."""
    config, modules = built
    layers = [module for module in modules if hasattr(module, "get_attn_backend")]
    return (
        config.cache_config.cache_dtype,
        [type(module).__name__ for module in modules],
        [
            (layer.get_attn_backend(), type(getattr(layer, "prefill_backend", 0)))
            for layer in layers
        ],
    )


def pagewarps(built):
    _, modules, layers = attention(built)
    names = modules + [each.__name__ for pair in layers for each in pair]
    return {name.removeprefix("Pagewarp") for name in names if name.startswith("Pagewarp")}


@pytest.mark.parametrize(
    ("name", "prefill", "expected"),
    [
        ("PAGEWARP", None, {"MLABackend", "MLAPrefill"}),
        ("PAGEWARP", "CPU", {"MLABackend"}),
        ("PAGEWARP_MLA", None, {"MLABackend"}),
        ("PAGEWARP_MLA", "PAGEWARP", {"MLABackend", "MLAPrefill"}),
    ],
)
def test_the_names_of_latent_attention(build, name, prefill, expected):
    def name_prefill(config):
        config.attention_config.mla_prefill_backend = prefill and MLAPrefillBackendEnum[prefill]

    assert pagewarps(build("deepseek", name_prefill, attention_backend=name)) == expected


def test_layers_with_kernels_of_their_own_are_named(build, log, monkeypatch):
    hybrid = transformers.Lfm2Config(
        **tiny_models.SIZES, conv_dim=64, block_dim=64, layer_types=["conv", "full_attention"]
    )
    monkeypatch.setitem(tiny_models.CONFIGS, "hybrid", lambda: hybrid)
    build("hybrid", attention_backend=None)
    assert not log
    for name in "gemma2", "deepseek":
        build(name)
    assert log == [("attention", "pagewarp"), ("latent attention", "pagewarp")]
    assert pagewarps(build("hybrid")) == {"Backend"}
    assert log[2:] == [
        ("attention", "pagewarp"),
        ("ShortConv", "vLLM", "the layer brings its own kernels"),
    ]


@pytest.mark.usefixtures("on_cuda")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm", {"SparseBackend", "MLAPrefill", "DeepseekV32IndexerBackend", "Indexer"}),
        ("deepseek_v4", {"V4Attention", "DeepseekV4IndexerBackend", "Indexer"}),
    ],
)
def test_on_cuda_every_part_is_taken(build, log, name, expected):
    assert pagewarps(build(name)) == expected
    assert set(log) == {
        (part, "pagewarp") for part in ("sparse attention", "indexer", "plain experts")
    }


@pytest.mark.usefixtures("on_cuda")
def test_on_cuda_an_fp8_latent_cache_is_taken(build):
    assert pagewarps(build("deepseek", kv_cache_dtype="fp8")) == {"MLABackend", "MLAPrefill"}


@pytest.mark.parametrize(
    ("name", "options", "variable", "why"),
    [
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, None, "kv_cache_dtype not supported"),
        ("llama", {}, "PAGEWARP_ATTENTION", "PAGEWARP_ATTENTION is 0"),
        ("deepseek", {}, "PAGEWARP_ATTENTION", "PAGEWARP_ATTENTION is 0"),
    ],
)
def test_a_model_that_pagewarp_cannot_run_is_as_without_it(
    build, log, monkeypatch, name, options, variable, why
):
    if variable:
        monkeypatch.setenv(variable, "0")
    assert attention(build(name, **options)) == attention(
        build(name, attention_backend=None, **options)
    )
    assert why in log.why()
    assert not log


def test_compiled_graphs_are_kept_apart_by_who_runs_what(build, monkeypatch):
    def key():
        config, _ = build("deepseek_v32")
        return compute_env_and_config_hashes(config)[:2]

    keys = [key(), key()]
    for variable in "PAGEWARP_EXPERTS", "PAGEWARP_SPARSE":
        monkeypatch.setenv(variable, "0")
        keys.append(key())
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_another_gpu_keeps_every_part(build, log, on_cuda):
    on_cuda.get_device_capability = lambda: (10, 0)
    assert not pagewarps(build("deepseek_v4"))
    assert len(log) == 3
    assert all(why == "pagewarp does not take a GPU other than Hopper" for _, _, why in log)


def test_what_keeps_a_part_with_vllm_is_named(build, log, monkeypatch):
    def other_indexer(config):
        config.attention_config.indexer_logits_dtype = "bfloat16"

    monkeypatch.setenv("PAGEWARP_EXPERTS", "0")
    assert not pagewarps(build("deepseek_v4", other_indexer, dtype="float16"))
    monkeypatch.setenv("PAGEWARP_INDEXER", "0")
    assert not pagewarps(build("glm", dtype="float16"))
    assert {(part, why) for part, _, why in log} == {
        ("plain experts", "PAGEWARP_EXPERTS is 0"),
        ("indexer", "PAGEWARP_INDEXER is 0"),
        ("indexer", "pagewarp does not take indexer_logits_dtype torch.bfloat16"),
        ("sparse attention", "pagewarp does not take torch.float16 queries"),
        ("sparse attention", "pagewarp does not take these layers (dtype not supported)"),
    }


def test_an_indexer_whose_tokens_vllms_attention_shards_stays(build, log, monkeypatch):
    monkeypatch.setenv("PAGEWARP_SPARSE", "0")
    impl = import_module(vllm_own_kernels.BACKEND).FlashAttnMLASparseImpl
    sharded = property(lambda _: True, lambda *_: None)  # As under tensor parallelism.
    monkeypatch.setattr(impl, "use_shardq", sharded, raising=False)
    monkeypatch.setattr(f"{vllm_on_cpu.MLA}.allocate_shardq_buffers", lambda *_: None)
    assert not pagewarps(build("glm"))
    assert ("indexer", "vLLM", "pagewarp does not take sparse_mla_shard_q") in log


def test_other_sparse_models_get_what_vllm_would_pick(build, log, monkeypatch):
    """On a GPU, V4.1 has a faster layer that it picks only if no back end is named."""
    v41 = import_module("vllm.models.deepseek_v41.nvidia.model")
    monkeypatch.setattr(choice, "get_model_cls", lambda _: v41.DeepseekV41LLMForCausalLM)
    config, _ = built = build("deepseek_v32", attention_backend="PAGEWARP_MLA")
    assert "SparseBackend" not in pagewarps(built)

    hopper = SimpleNamespace(DeepseekV41HopperAttention=torch.nn.Identity)
    path = "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.attention"
    monkeypatch.setitem(sys.modules, path, hopper)
    monkeypatch.setattr(v41, "is_hopper", lambda: True)
    assert v41._select_dsv4_attn_cls(config) is torch.nn.Identity
    assert config.attention_config.backend.name == "PAGEWARP_MLA"
    assert ("indexer", "vLLM", "pagewarp does not take DeepseekV41LLMForCausalLM") in log
