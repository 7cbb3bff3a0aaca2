"""vLLM's back-end selection, and its `Attention` layers in bfloat16 against float64."""

import re
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend
from vllm.v1.kv_cache_interface import KVCacheLayout

import tiny_models
import vllm_on_cpu
from pagewarp.integrations.vllm.backend import PagewarpBackend
from pagewarp.integrations.vllm.layer import append_latent, attend_latent
from pagewarp.integrations.vllm.log import report
from support.memory import same_bits
from support.reference import Flex
from support.traffic import STEPS, Traffic, padded
from support.vllm_steps import LAYOUTS, new_cache, new_step

SLOPES = 0.7 ** torch.arange(1, 9)


@pytest.fixture
def config(tmp_path, monkeypatch):
    vllm_on_cpu.install(monkeypatch)
    tiny_models.save("llama", tmp_path)
    arguments = EngineArgs(
        str(tmp_path), attention_backend="PAGEWARP", dtype="bfloat16", skip_tokenizer_init=True
    )
    config = arguments.create_engine_config()
    _cached_get_attn_backend.cache_clear()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        yield config


def describe(traffic, batch, **changes):
    """A step padded as for a full CUDA graph."""
    step = new_step(traffic, batch, 6, 192)
    common = CommonAttentionMetadata(
        query_start_loc=step.query_start_loc,
        query_start_loc_cpu=step.query_start_loc,
        seq_lens=step.seq_lens,
        num_reqs=6,
        num_actual_tokens=192,
        max_query_len=step.max_query_len,
        max_seq_len=step.max_seq_len,
        block_table_tensor=step.block_table,
        slot_mapping=step.slot_mapping,
        seq_lens_cpu_upper_bound=step.seq_lens,
    )
    return replace(common, **changes)


def run(config, layer, traffic, batch, causal=True, **changes):
    common = describe(traffic, batch, causal=causal, **changes)
    builder = layer.get_attn_backend().get_builder_cls()(None, ["layer"], config, "cpu")
    metadata = builder.build_for_cudagraph_capture(common)
    with set_forward_context(
        {"layer": metadata}, config, slot_mapping={"layer": common.slot_mapping}
    ):
        out = layer(*(padded(x.flatten(1), 192, torch.nan) for x in (batch.q, batch.k, batch.v)))
    assert not out[len(batch.q) :].any()
    return out


def test_the_replay_tests_have_every_cache_order():
    orders = {layout.name: layout.stride_order for layout in KVCacheLayout}
    assert orders == {name: tuple(map("LBHNC".index, name)) for name in LAYOUTS}


@pytest.mark.parametrize(("fp8", "causal"), [(False, True), (False, False), (True, True)])
def test_a_window_a_softcap_sinks_and_narrower_values(config, fp8, causal):
    config.cache_config.cache_dtype = "fp8" if fp8 else "auto"
    traffic, sinks = Traffic("cpu", 16, widths=(96, 64)), torch.randn(8)
    layer = Attention(
        8,
        96,
        0.2,
        2,
        cache_config=config.cache_config,
        logits_soft_cap=2.0,
        per_layer_sliding_window=20,
        prefix="layer",
        head_size_v=64,
        sinks=sinks,
    )
    layer.kv_cache = new_cache(traffic, fp8=fp8)
    assert layer.kv_cache.dtype == layer.kv_cache_torch_dtype
    descales = layer._k_scale.fill_(0.03), layer._v_scale.fill_(0.7)
    options = {"causal": causal, "scale": 0.2, "softcap": 2.0, "window": (19, 19), "sinks": sinks}
    for batch in map(traffic.advance, STEPS):
        out = run(config, layer, traffic, batch, causal)
        traffic.check(batch, out, descales if fp8 else None, **options)


@pytest.mark.parametrize(("window", "fp8"), [(None, True), (20, False)])
def test_alibi(config, window, fp8):
    config.cache_config.cache_dtype = "fp8" if fp8 else "auto"
    traffic, options = Traffic("cpu", 16), {"cache_config": config.cache_config, "prefix": "layer"}
    layer = Attention(8, 64, 0.2, 2, SLOPES.tolist(), per_layer_sliding_window=window, **options)
    layer.kv_cache = new_cache(traffic, fp8=fp8)
    descales = layer._k_scale.fill_(0.03), layer._v_scale.fill_(0.7)
    expected = {"causal": True, "window": ((window or 0) - 1, 0), "flex": Flex(slopes=SLOPES)}
    for batch in map(traffic.advance, STEPS):
        out = run(config, layer, traffic, batch)
        traffic.check(batch, out, descales if fp8 else None, scale=0.2, **expected)


def test_a_layer_that_shares_a_cache_does_not_write_it(config):
    traffic = Traffic("cpu", 16)
    layer = Attention(8, 64, 0.2, 2, prefix="layer")
    layer.kv_cache, batch = new_cache(traffic), traffic.advance(STEPS[0])
    out = run(config, layer, traffic, batch)
    written = layer.kv_cache.clone()
    layer.kv_sharing_target_layer_name = "earlier"  # As Gemma 4's speculator sets it.
    assert same_bits(run(config, layer, traffic, replace(batch, k=-batch.k, v=-batch.v)), out)
    assert same_bits(layer.kv_cache, written)


def test_keys_that_were_written_apart_are_read(config):
    traffic = Traffic("cpu", 16)
    layer = Attention(8, 64, 0.2, 2, prefix="layer")
    layer.kv_cache, batch = new_cache(traffic), traffic.advance(STEPS[0])
    layer.impl.do_kv_cache_update(layer, batch.k, batch.v, layer.kv_cache, batch.slots)
    with set_forward_context({"layer": new_step(traffic, batch)}, config):
        traffic.check(batch, layer(batch.q.flatten(1), None, None), causal=True, scale=0.2)


def test_a_latent_cache_in_fp8():
    traffic = Traffic("cpu", 16, heads=(16, 1), widths=(576, 512), latent=True)
    cache = torch.full((traffic.pages, 16, 576), 0x7F, dtype=torch.uint8)  # NaN
    descale = torch.tensor(0.03)
    for batch in map(traffic.advance, STEPS):
        step = new_step(traffic, batch, 6)
        append_latent(batch.k[:, 0, :512], batch.k[..., 512:], cache, step.slot_mapping, descale)
        out = attend_latent(
            *batch.q.split([512, 64], -1),
            cache,
            0.05,
            offsets=step.query_start_loc,
            lengths=step.seq_lens,
            table=step.block_table,
            longest_query=step.max_query_len,
            descale=descale,
        )
        traffic.check(batch, out, (descale, descale), causal=True, scale=0.05)


@pytest.mark.parametrize("slopes", [None, SLOPES], ids=["plain", "alibi"])
def test_an_encoder(config, slopes):
    traffic = Traffic("cpu", 16)
    layer = EncoderOnlyAttention(8, 64, 0.2, num_kv_heads=2, alibi_slopes=slopes, prefix="layer")
    batch = traffic.advance(STEPS[0])
    traffic.check(batch, run(config, layer, traffic, batch), scale=0.2, flex=Flex(slopes=slopes))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_size": 60}, "head_size"),
        ({"dtype": torch.float64}, "dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "is not the model's"),
        ({"kv_cache_dtype": "fp8", "head_size": 512}, "an FP8 cache needs"),
        ({"use_mla": True}, "head_size"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True, "use_mla": True, "head_size": 576}, "multimodal"),
    ],
)
def test_selection_leaves_a_layer_to_vllm_and_says_why(config, log, options, reason):
    with suppress(ValueError):  # vLLM may have no back end for it either.
        backend = get_attn_backend(
            **{"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"} | options
        )
        assert backend.__module__.startswith("vllm.")
        report()
    assert reason in log.why()


def test_selection_leaves_a_deployment_to_vllm_and_says_why(config, log, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "get_device_capability", lambda *_: DeviceCapability(10, 0))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(parallel_state, "_DCP", SimpleNamespace(world_size=2, rank_in_group=1))
    assert get_attn_backend(64, torch.bfloat16, "auto").__module__.startswith("vllm.")
    report()
    assert re.search("compute capability.*context parallelism under VLLM_BATCH_INV", log.why())


def test_selection_leaves_alibi_and_ranges_to_vllm_where_they_cannot_run(config, log, monkeypatch):
    def why_not_ranges():
        with suppress(ValueError):  # vLLM may have no back end for it either.
            assert get_attn_backend(64, torch.bfloat16, "auto", use_mm_prefix=True)
            report()
        return log.why()

    assert why_not_ranges() is None
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert why_not_ranges() == "pagewarp does not take image ranges under VLLM_BATCH_INVARIANT"
    monkeypatch.setattr(parallel_state, "_DCP", SimpleNamespace(world_size=2, rank_in_group=1))
    assert why_not_ranges() == "pagewarp does not take decode context parallelism with image ranges"
    assert Attention(2, 64, 0.2, 1, [0.5, 0.25]).attn_backend is not PagewarpBackend
    report()
    assert log.why() == "pagewarp does not take decode context parallelism with ALiBi"


def test_selection_says_that_it_has_no_prefill_context_parallelism(config, log):
    config.parallel_config.prefill_context_parallel_size = 2
    with suppress(ValueError):  # vLLM has none on the CPU.
        get_attn_backend(64, torch.bfloat16, "auto")
    assert "PCP" in log.why()


def test_a_layers_options_are_left_to_vllm_or_refused_by_name(config, log):
    with set_default_torch_dtype(torch.float32):  # vLLM then picks Triton, which alone has it.
        layer = Attention(2, 64, 0.2, 2, [0.5, 0.25], use_alibi_sqrt=True, prefix="alibi")
    assert layer.impl.use_alibi_sqrt
    report()
    assert log.why() == "pagewarp does not take use_alibi_sqrt"
    with pytest.raises(ValueError, match="dual_chunk_attention_config"):
        Attention(2, 64, 0.2, attn_backend=PagewarpBackend, dual_chunk_attention_config={})
    traffic = Traffic("cpu", 16)
    with pytest.raises(ValueError, match="a causal flag for each request"):
        run(config, Attention(8, 64, 0.2, 2), traffic, traffic.advance(STEPS[0]), torch.ones(6))
