"""Whole models on pagewarp, against transformers' eager attention and experts."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers

from support.small_models import (
    FAMILIES,
    assert_as_accurate,
    assert_trains_alike,
    generate_greedily,
    models,
    tokens,
)

every_family = pytest.mark.parametrize("family", FAMILIES)


def padding(device, spans, length):
    index = torch.arange(length, device=device)
    return torch.stack([(start <= index) & (index < end) for start, end in spans]).long()


@every_family
def test_a_full_batch_trains(device, family):
    ids = tokens(device, 2, 37)
    assert_trains_alike(models(family, device), lambda model: model(ids).logits.flatten(0, 1))


@every_family
def test_a_batch_padded_on_either_side_trains(device, family):
    ids = tokens(device, 4, 37)
    mask = padding(device, [(0, 37), (13, 37), (0, 20), (5, 30)], 37)
    assert_trains_alike(
        models(family, device), lambda model: model(ids, attention_mask=mask).logits[mask.bool()]
    )


def test_float32_weights_train_under_autocast_and_checkpointing(device):
    ours, plain, exact = (model.float() for model in models("llama", device))
    ours.gradient_checkpointing_enable()
    ids = tokens(device, 2, 37)

    def run(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not exact):
            return model(ids, use_cache=False).logits.flatten(0, 1)

    assert_trains_alike((ours, plain, exact), run)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("norms", [("q_norm", "k_norm"), ("q_norm",), ("k_norm",)])
def test_float32_norms_in_a_bfloat16_layer_train(device, norms, use_cache):
    """Eager attention fails on this model, so it runs with its norms in bfloat16."""
    ours, plain, exact = models("qwen3_moe", device, dtype=torch.bfloat16)
    for name, module in ours.named_modules():
        if name.endswith(norms):
            module.float()
    ids = tokens(device, 2, 37)
    assert_trains_alike(
        (ours, plain, exact), lambda model: model(ids, use_cache=use_cache).logits.flatten(0, 1)
    )


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generate_gives_the_logits_of_each_prompt_alone(device, family, cache):
    ours, *eager = models(family, device)
    starts, length, new = [0, 9, 12], 13, 10
    mask = padding(device, [(start, length) for start in starts], length)
    rows, logits = generate_greedily(ours, tokens(device, len(starts), length), mask, new, cache)
    texts = [row[None, start:-1] for row, start in zip(rows, starts, strict=True)]
    assert_as_accurate(
        {"logits": logits},
        *({"logits": torch.cat([m(text).logits[:, -new:] for text in texts])} for m in eager),
    )


@torch.no_grad()
def test_a_compiled_step_reads_a_static_cache(device):
    """On a GPU, `generate` compiles this step unasked."""
    ours, *eager = models("llama", device)
    ids, mask = tokens(device, 2, 9), padding(device, [(0, 9), (4, 9)], 9)
    cache = transformers.StaticCache(ours.config, max_cache_len=16)
    ours(ids[:, :-1], mask[:, :-1], None, cache)
    step = torch.compile(ours, backend="eager")(ids[:, -1:], mask, None, cache)
    assert_as_accurate(
        {"logits": step.logits}, *({"logits": m(ids, mask).logits[:, -1:]} for m in eager)
    )


@every_family
def test_continuous_batching_picks_the_greedy_tokens(device, family, monkeypatch):
    ours, plain, exact = models(family, device)
    # With FlashAttention installed, transformers would move the model to it.
    monkeypatch.setattr(
        "transformers.generation.continuous_batching.continuous_api.is_flash_attn_3_available",
        lambda **_: True,
    )
    # Without psutil, some releases take the CPU's free memory for 0.
    monkeypatch.setattr(
        "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown",
        lambda: (torch.device(device), 2**30, 0, 0),
        raising=False,
    )
    prompts = [tokens("cpu", length).tolist() for length in (3, 40, 11, 1)]
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    page = "page_size" if "page_size" in fields else "block_size"
    new = 10
    # 16 tokens a step cut the long prompt up, and mix its parts with decoding rows.
    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=16, **{page: 8}
        ),
        progress_bar=False,
    )
    assert ours.config._attn_implementation == "pagewarp"
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        assert len(result.generated_tokens) == new
        text = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        with torch.no_grad():
            rough, logits = (model(text[:, :-1]).logits[0, -new:] for model in (plain, exact))
        # The best logit and the chosen one may each be off by twice eager's error.
        shortfall = logits.amax(1) - logits.gather(1, text[0, -new:, None])[:, 0]
        assert shortfall.max() <= max(2e-5, 4 * (rough - logits).abs().max())


def test_a_cache_that_is_handed_over_is_updated_first():
    """Releases 5.19 to 5.23 call like this. The tests install the newest, which does not."""
    module = models("llama", "cpu")[0].model.layers[1].self_attn
    q = torch.randn(1, 8, 1, 16)
    k, v = torch.randn(2, 1, 2, 5, 16)

    def update(new_k, new_v, layer, options):
        options["cu_seq_lens_k"] = options["cu_seq_lens_k"][layer]
        return torch.cat([k[:, :, :4], new_k], 2), torch.cat([v[:, :, :4], new_v], 2)

    out, _ = transformers.AttentionInterface()["pagewarp"](
        module,
        q,
        k[:, :, 4:],
        v[:, :, 4:],
        None,
        cache=SimpleNamespace(update=update),
        cu_seq_lens_q=torch.tensor([0, 1]),
        cu_seq_lens_k={1: torch.tensor([0, 5])},
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))
