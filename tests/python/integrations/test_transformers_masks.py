"""Masks other than the plain causal one, and padding between tokens, against eager attention."""

import pytest
import torch
import transformers

from support.small_models import (
    COMMON,
    VOCABULARY,
    WINDOW,
    assert_as_accurate,
    assert_trains_alike,
    generate_greedily,
    models,
    tokens,
    trio_of,
)

LENGTH = 21
SIDES = [range(LENGTH), range(6, LENGTH), range(12), range(3, 17)]
GAPS = [range(LENGTH), [0, 1, 4, 5, 6, 11, 20], [2, 3, 9, 10, 11, 12], range(5, LENGTH)]
either_padding = pytest.mark.parametrize("rows", [SIDES, GAPS], ids=["sides", "gaps"])

BERT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
    "attention_probs_dropout_prob": 0.0,
    "hidden_dropout_prob": 0.0,
}
BART = {"vocab_size": VOCABULARY, "d_model": 64, "init_std": 0.1, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
NO_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
MODERNBERT = BERT | NO_TOKENS | {"local_attention": 6, "pad_token_id": 0}
LLAMA4 = COMMON | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "moe_layers": []}


def build(kind, model_type, device, options):
    """Without biases for the keys. A softmax ignores them, so their gradient is rounding alone."""
    trio = trio_of(kind, model_type, device, options)
    for model in trio:
        for name, module in model.named_modules():
            if name.endswith((".key", ".k_proj")):
                module.bias = None
    return trio


def mask_of(rows, device, length=LENGTH):
    return torch.tensor([[int(i in row) for i in range(length)] for row in rows], device=device)


def assert_real_tokens_train(trio, device, rows, **options):
    ids, mask = tokens(device, len(rows), LENGTH), mask_of(rows, device)
    assert_trains_alike(
        trio, lambda model: model(ids, attention_mask=mask, **options).logits[mask.bool()]
    )


@either_padding
@pytest.mark.parametrize("width", [64, 52], ids=["heads of 16", "heads of 13"])
def test_an_encoder_trains(device, rows, width):
    trio = build(transformers.AutoModelForMaskedLM, "bert", device, BERT | {"hidden_size": width})
    assert_real_tokens_train(trio, device, rows)


@either_padding
def test_an_encoder_with_a_window_trains(device, rows):
    trio = build(transformers.AutoModelForMaskedLM, "modernbert", device, MODERNBERT)
    assert_real_tokens_train(trio, device, rows)


@pytest.mark.parametrize(("family", "row"), [("roberta", [0, 1, 2]), ("llama", [0, 1, 3, 4])])
def test_one_short_row_with_one_pad(device, family, row):
    kind = transformers.AutoModelForMaskedLM
    trio = models(family, device) if family == "llama" else build(kind, family, device, BERT)
    ids, mask = tokens(device, 1, len(row) + 1), mask_of([row], device, len(row) + 1)
    assert_trains_alike(trio, lambda model: model(ids, mask).logits[mask.bool()])


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_a_window_counts_the_padding_between_tokens(device, family):
    assert_real_tokens_train(models(family, device), device, GAPS)


def test_padding_with_many_gaps_trains(device):
    ids, mask = tokens(device, 2, 150), (tokens(device, 2, 151)[:, 1:] % 3 > 0).long()
    trio = models("llama", device)
    assert_trains_alike(trio, lambda model: model(ids, mask).logits[mask.bool()])


@either_padding
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_decoder_trains_in_either_direction(device, rows, is_causal):
    assert_real_tokens_train(models("llama", device), device, rows, is_causal=is_causal)


@either_padding
@pytest.mark.parametrize("answer_length", [3, LENGTH])
def test_cross_attention_trains(device, rows, answer_length):
    trio = build(transformers.AutoModelForSeq2SeqLM, "bart", device, BART)
    ids, answer = tokens(device, len(rows), LENGTH), tokens(device, len(rows), answer_length)
    mask = mask_of(rows, device)
    assert_trains_alike(trio, lambda model: model(ids, mask, answer).logits.flatten(0, 1))


@either_padding
def test_chunked_attention_trains(device, rows):
    trio = build(transformers.AutoModelForCausalLM, "llama4_text", device, LLAMA4)
    assert_real_tokens_train(trio, device, rows)


def test_chunks_count_from_the_left_padding(device):
    options = LLAMA4 | {"attention_chunk_size": 4}
    trio = build(transformers.AutoModelForCausalLM, "llama4_text", device, options)
    ids, mask = tokens(device, 1, 9), mask_of([range(1, 9)], device, 9)
    assert_trains_alike(trio, lambda model: model(ids, mask).logits[0, 1:])


def assert_generates_alike(trio, device, rows, length, cache):
    """The eager models score pagewarp's text in one pass, at the positions that `generate` gave."""
    ours, *eager = trio
    mask, new = mask_of(rows, device, length), 14
    texts, logits = generate_greedily(ours, tokens(device, len(rows), length), mask, new, cache)
    mask = torch.nn.functional.pad(mask, (0, new - 1), value=1)
    inputs = texts[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0)
    assert_as_accurate(
        {"logits": logits},
        *({"logits": model(*inputs).logits[:, -new:]} for model in eager),
    )


broken_upstream = pytest.mark.xfail(
    transformers.__version__.startswith("5.17."),
    raises=TypeError,
    reason="this release's `generate` cannot make a static cache's chunked mask",
)


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=broken_upstream)])
@pytest.mark.parametrize("length", [5, 13])
@torch.no_grad()
def test_generate_crosses_chunks(device, cache, length):
    trio = build(transformers.AutoModelForCausalLM, "llama4_text", device, LLAMA4)
    rows = [range(start, length) for start in (0, 3, length - 1)]
    assert_generates_alike(trio, device, rows, length, cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_generate_skips_padding_between_tokens(device, family, cache):
    rows = [range(7), [0, 1, 5, 6], [2, 6]]
    assert_generates_alike(models(family, device), device, rows, 7, cache)


@torch.no_grad()
def test_generate_follows_prompts_that_are_padded_on_the_right(device):
    ours, *eager = models("llama", device)
    ids, mask = tokens(device, 2, 3), mask_of([range(3), [0]], device, 3)
    texts, logits = generate_greedily(ours, ids, mask, 4, "dynamic")
    # `generate` continues from the last column's position, and that column is padding in one row.
    places = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 2, 3]], device=device)
    inputs = texts[:, :-1], torch.nn.functional.pad(mask, (0, 3), value=1), places
    assert_as_accurate(
        {"logits": logits[:, 1:]}, *({"logits": model(*inputs).logits[:, 3:]} for model in eager)
    )


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_images_attend_both_ways(device, family):
    options = BERT | {"image_size": 32, "patch_size": 8, "num_labels": VOCABULARY}
    trio = build(transformers.AutoModelForImageClassification, family, device, options)
    for model in trio:  # Only masked images use it.
        model.base_model.embeddings.mask_token = None
    images = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    assert_trains_alike(trio, lambda model: model(images).logits)


def test_a_causal_flag_that_only_eager_attention_ever_got_is_ignored():
    bridgetower = transformers.models.bridgetower.modeling_bridgetower
    config = transformers.AutoConfig.for_model("bridgetower_text_model", **BERT)
    layer = bridgetower.BridgeTowerSelfAttention(config, is_causal=True)
    q, k, v = torch.randn(3, 1, 4, 5, 16)
    out, _ = transformers.AttentionInterface()["pagewarp"](layer, q, k, v, None)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(out, expected.transpose(1, 2))
