"""Pretrained models give eager attention's results. This downloads 1.5 GB from Hugging Face."""

import pytest
import torch
import transformers

import pagewarp.integrations.transformers  # noqa: F401

TEXTS = ["The capital of France is", "A paged cache keeps the keys of many requests in one pool"]


def both(kind, name):
    return [kind.from_pretrained(name, attn_implementation=each) for each in ("pagewarp", "eager")]


def assert_close(ours, eager):
    assert (ours - eager).norm() <= 1e-4 * eager.norm()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_a_text_model_and_its_gradients(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.unk_token
    batch, results = tokenizer(TEXTS, padding=True, return_tensors="pt"), []
    for model in both(transformers.AutoModel, name):
        out = model(**batch).last_hidden_state[batch.attention_mask.bool()]
        out.backward(noise(*out.shape))
        results.append((out, model.get_input_embeddings().weight.grad))
    for ours, eager in zip(*results, strict=True):
        assert_close(ours, eager)


@torch.no_grad()
def test_vit():
    pair = both(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    assert_close(*(model(noise(1, 3, 224, 224)).logits for model in pair))


def test_whisper_generates():
    ours, eager = (
        model.generate(
            noise(1, 80, 3000),
            language="en",
            max_new_tokens=8,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for model in both(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    )
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(eager.logits))
