"""vLLM's layouts and call shapes, through the part of its back end that needs no vLLM."""

import pytest
import torch

from pagewarp.integrations.vllm.layer import Layer, append_latent, attend_latent
from support.traffic import STEPS, Traffic, padded, replayable
from support.vllm_steps import LAYOUTS, new_cache, new_scales, new_step


def serve(layer, scales, batch, cache, step):
    out = batch.q.new_full((*batch.q.shape[:2], batch.v.shape[2]), torch.nan)
    layer.attend(scales, batch.q, cache, step, out, (batch.k, batch.v))
    return out


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("heads", "widths"), [((8, 2), (128, 128)), ((4, 1), (192, 128))])
def test_every_cache_order(device, layout, heads, widths):
    traffic = Traffic(device, 16, heads=heads, widths=widths)
    # vLLM keeps scales for a 16-bit cache too, where they must do nothing.
    cache, scales = new_cache(traffic, layout), new_scales(device, 3.0, 5.0)
    for batch in map(traffic.advance, STEPS):
        out = serve(Layer(widths[0], 0.1), scales, batch, cache, new_step(traffic, batch))
        traffic.check(batch, out, causal=True, scale=0.1)


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_with_freed_blocks_a_softcap_and_sinks(device, causal):
    traffic = Traffic(device, 16)
    cache, scales = new_cache(traffic), new_scales(device)
    options = {"softcap": 2.0, "sinks": torch.randn(8).to(device, torch.bfloat16)}
    for batch in map(traffic.advance, STEPS):
        step = new_step(traffic, batch)
        step.causal = causal
        for row, length, queries in zip(
            step.block_table, batch.lengths, batch.queries, strict=True
        ):
            row[: max(0, length - queries - 19) // 16] = 0
        out = serve(Layer(64, 0.2, 20, **options), scales, batch, cache, step)
        traffic.check(batch, out, causal=causal, window=(19, 19), scale=0.2, **options)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("values", [(0.03, 0.7), ([0.03, 0.4], [0.7, 0.05])], ids=["one", "each"])
def test_an_fp8_cache_with_scales_for_its_heads(device, layout, values):
    traffic = Traffic(device, 32, widths=(128, 128))
    cache, scales = new_cache(traffic, layout, fp8=True), new_scales(device, *values)
    for batch in map(traffic.advance, STEPS):
        out = serve(Layer(128, 0.1), scales, batch, cache, new_step(traffic, batch))
        traffic.check(batch, out, (scales._k_scale, scales._v_scale), causal=True, scale=0.1)


@pytest.mark.parametrize("one_call", [True, False])
def test_piecewise_graphs_pad_the_tokens_alone(device, one_call):
    traffic = Traffic(device, 16)
    cache, scales, layer = new_cache(traffic), new_scales(device), Layer(64, 0.2)
    for batch in map(traffic.advance, STEPS):
        q, k, v = (padded(x, 192, torch.nan) for x in (batch.q, batch.k, batch.v))
        step, out = new_step(traffic, batch), torch.full_like(q, torch.nan)
        if not one_call:
            layer.append(scales, k, v, cache, step.slot_mapping)
        layer.attend(scales, q, cache, step, out, (k, v) if one_call else None)
        traffic.check(batch, out, causal=True, scale=0.2)
        assert not out[len(batch.q) :].any()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("longest_query", [1, 192])
def test_one_full_graph_serves_every_padded_step(device, fp8, longest_query):
    traffic = Traffic(device, 16)
    cache, scales = new_cache(traffic, fp8=fp8), new_scales(device, 0.03, 0.7)
    batches = list(map(traffic.advance, STEPS))
    step = new_step(traffic, batches[0], 6, 192)
    step.max_query_len = longest_query
    q, k, v = (padded(x, 192, 0) for x in (batches[0].q, batches[0].k, batches[0].v))
    layer, out = Layer(64, 0.2), torch.empty_like(q)

    def forward():
        layer.attend(scales, q, cache, step, out, (k, v))

    replay = replayable(forward, device)
    for batch in batches:
        for name, value in vars(new_step(traffic, batch, 6, 192)).items():
            if isinstance(value, torch.Tensor):
                getattr(step, name).copy_(value)
        for buffer, tokens in (q, batch.q), (k, batch.k), (v, batch.v):
            buffer.copy_(padded(tokens, 192, torch.nan))
        replay()
        descales = (scales._k_scale, scales._v_scale) if fp8 else None
        traffic.check(batch, out, descales, causal=True, scale=0.2)
        assert not out[len(batch.q) :].any()


@pytest.mark.parametrize("window", [None, 20])
def test_an_encoder(device, window):
    traffic = Traffic(device, 16)
    batch = traffic.advance(STEPS[0])
    out = torch.empty_like(batch.q)
    Layer(64, 0.2, window).encode(batch.q, batch.k, batch.v, new_step(traffic, batch), out)
    traffic.check(batch, out, scale=0.2, window=(19, 19) if window else (-1, -1))


def test_latent_attention(device):
    traffic = Traffic(device, 16, heads=(16, 1), widths=(576, 512), latent=True)
    cache = torch.full((traffic.pages, 16, 576), torch.nan, dtype=torch.bfloat16, device=device)
    for batch in map(traffic.advance, STEPS):
        step = new_step(traffic, batch, 6)
        append_latent(batch.k[:, 0, :512], batch.k[..., 512:], cache, step.slot_mapping)
        head_major = batch.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
        out = attend_latent(
            head_major,
            batch.q[..., 512:],
            cache,
            0.05,
            offsets=step.query_start_loc,
            lengths=step.seq_lens,
            table=step.block_table,
            longest_query=step.max_query_len,
        )
        traffic.check(batch, out, causal=True, scale=0.05)
