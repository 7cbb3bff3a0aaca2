"""Image ranges (mm_prefix), in a whole Gemma 3 and in single layers."""

from unittest.mock import patch

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionCGSupport

import image_models
import tiny_models
import vllm_on_cpu
from image_models import PROMPTS
from pagewarp.integrations import _image_ranges
from pagewarp.integrations.vllm import layer as calls
from pagewarp.integrations.vllm.backend import PagewarpBuilder
from support.reference import Flex, visible
from support.traffic import STEPS, Traffic
from support.vllm_steps import new_cache
from test_vllm_engine import OPTIONS
from test_vllm_layer import config, describe, run  # noqa: F401

# For each of `Traffic`'s requests: several in a step, cut by steps, longer than a window, and none.
RANGES = [[(100, 139), (0, 9), (10, 12)], [(0, 0)], [(10, 24), (58, 61)], []]


def test_gemma_3_matches_transformers_with_one_mask_for_a_step(tmp_path, monkeypatch, log):
    vllm_on_cpu.install(monkeypatch)
    model = image_models.save(tmp_path)
    options = {"skip_tokenizer_init": False, "disable_chunked_mm_input": True}  # As CUDA forces it.
    engine = LLM(str(tmp_path), **OPTIONS | options, skip_mm_profiling=True)
    assert log == [("attention", "pagewarp")]
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    with (
        patch.object(_image_ranges, "Mask", wraps=_image_ranges.Mask) as make,
        patch.object(calls, "append_and_attend", wraps=calls.append_and_attend) as attend,
    ):
        results = engine.generate([prompt.for_vllm() for prompt in PROMPTS], sampling)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.prompt_token_ids == prompt.tokens
        tiny_models.check(prompt.shown_to(model), prompt.tokens, *vllm_on_cpu.answer_of(result))
    [(first, last)] = PROMPTS[-1].spans
    assert first < results[-1].num_cached_tokens < last
    masked = [call.kwargs for call in attend.call_args_list if call.kwargs["mask"]]
    assert len(masked) == 3 * make.call_count  # The layers, which lie in several groups.
    assert all(call["max_seqlen_q"] > 1 for call in masked)
    engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def shown(batch, index, window):
    """What vLLM's Triton kernel shows a request under `mm_prefix_clamp_sliding_window`."""
    queries, keys = batch.queries[index], batch.lengths[index]
    seen = visible(keys, keys, "cpu", causal=True)
    for first, last in RANGES[batch.rows[index]]:
        seen[first : last + 1, first : last + 1] = True
    left = -1 if window is None else window - 1
    return Flex((seen & visible(keys, keys, "cpu", window=(left, -1)))[None, -queries:])


def ranges_of(batch):
    return {"mm_req_doc_ranges": {index: RANGES[row] for index, row in enumerate(batch.rows)}}


@pytest.mark.parametrize(("window", "fp8"), [(None, True), (20, False)])
def test_a_padded_layer_sees_its_ranges(config, window, fp8):  # noqa: F811
    config.cache_config.cache_dtype = "fp8" if fp8 else "auto"
    traffic, options = Traffic("cpu", 16), {"cache_config": config.cache_config, "prefix": "layer"}
    layer = Attention(
        8,
        64,
        0.2,
        2,
        per_layer_sliding_window=window,
        mm_prefix_clamp_sliding_window=True,
        **options,
    )
    layer.kv_cache = new_cache(traffic, fp8=fp8)
    descales = layer._k_scale.fill_(0.03), layer._v_scale.fill_(0.7)
    for batch in map(traffic.advance, STEPS):
        out = run(config, layer, traffic, batch, **ranges_of(batch))
        flexes = [shown(batch, index, window) for index in range(len(batch.rows))]
        traffic.check(batch, out, descales if fp8 else None, flexes=flexes, scale=0.2)


def test_only_a_step_that_looks_ahead_has_a_mask(config):  # noqa: F811
    Attention(8, 64, 0.2, 2, prefix="layer")
    builder, traffic = PagewarpBuilder(None, ["layer"], config, "cpu"), Traffic("cpu", 16)
    steps = [
        describe(traffic, batch, **ranges_of(batch))
        for batch in map(traffic.advance, [*STEPS, (9, 9, 9, 9)])
    ]
    has_mask = [builder.build(0, step).mm_prefix_range is not None for step in steps]
    assert has_mask == [True, True, False, True, False, False]


def test_a_draft_is_causal_although_the_host_overrates_its_length(config):  # noqa: F811
    traffic, layer = Traffic("cpu", 16), Attention(8, 64, 0.2, 2, prefix="layer")
    layer.kv_cache = new_cache(traffic)
    run(config, layer, traffic, traffic.advance((0, 9, 0, 0)))
    batch = traffic.advance((20, 4, 0, 0))
    bounds = torch.tensor([20, 16, 0, 0, 0, 0])
    out = run(config, layer, traffic, batch, seq_lens_cpu_upper_bound=bounds, **ranges_of(batch))
    traffic.check(batch, out, flexes=[shown(batch, index, None) for index in (0, 1)], scale=0.2)


def test_full_graphs_are_for_decoding_if_a_model_has_ranges(config):  # noqa: F811
    assert PagewarpBuilder.get_cudagraph_support(config, None) == AttentionCGSupport.ALWAYS
    config.model_config.is_mm_prefix_lm = True
    assert PagewarpBuilder.get_cudagraph_support(config, None) == AttentionCGSupport.UNIFORM_BATCH
    assert PagewarpBuilder.get_varlen_cudagraph_max_query_len(config, None) >= 64


def test_ranges_that_cannot_be_kept_are_refused_by_name(config, monkeypatch):  # noqa: F811
    traffic = Traffic("cpu", 16)
    layer = Attention(8, 64, 0.2, 2, per_layer_sliding_window=20, prefix="layer")
    batch = traffic.advance(STEPS[0])
    with pytest.raises(ValueError, match="range of 40 tokens over a sliding window of 20"):
        run(config, layer, traffic, batch, **ranges_of(batch))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="image ranges under VLLM_BATCH_INVARIANT"):
        run(config, layer, traffic, batch, **ranges_of(batch))
