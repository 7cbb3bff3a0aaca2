"""Pretrained models give eager attention's results. This downloads 1.5 GB from Hugging Face."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor

from support.small_models import PRECISION

GPT2, WHISPER = "openai-community/gpt2", "openai/whisper-tiny"
TEXTS = ["The capital of France is", "A paged cache keeps the keys of many requests in one pool"]


def assert_alike(kind: Any, name: str, device: str, run: Callable[[Any], list[Tensor]]) -> None:
    """Within 0.0001 in float32. In 16 bits, within twice eager attention's own error more."""

    def results(attention: str, dtype: torch.dtype) -> list[Tensor]:
        model = kind.from_pretrained(name, attn_implementation=attention, dtype=PRECISION[device])
        return [x.float() for x in run(model.to(device, dtype))]

    dtype, exact = PRECISION[device], results("eager", torch.float32)
    plain = exact if dtype == torch.float32 else results("eager", dtype)
    for ours, rough, right in zip(results("pagewarp", dtype), plain, exact, strict=True):
        assert (ours - right).norm() <= 1e-4 * right.norm() + 2 * (rough - right).norm()


def noise(model: Any, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(model.device, model.dtype)


def assert_trains_alike(kind: Any, name: str, device: str, run: Callable[[Any], Tensor]) -> None:
    def with_gradients(model: Any) -> list[Tensor]:
        out = run(model)
        out.backward(noise(model, *out.shape))
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        return [out.detach(), torch.cat(gradients)]

    assert_alike(kind, name, device, with_gradients)


def padded_texts(name: str, side: str, device: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.unk_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)


@pytest.mark.parametrize(("side", "gap"), [("left", False), ("right", False), ("right", True)])
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", GPT2])
def test_a_text_model_and_its_gradients(device: str, name: str, side: str, gap: bool) -> None:
    batch = padded_texts(name, side, device)
    batch.attention_mask[1, 3:6] = not gap
    real = batch.attention_mask.bool()
    assert_trains_alike(transformers.AutoModel, name, device, lambda model: model(**batch)[0][real])


def test_gpt2_is_fine_tuned_with_its_dropout(device: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="pagewarp")
    assert model.config.attn_pdrop == 0.1
    batch = padded_texts(GPT2, "right", device)
    batch["labels"] = batch.input_ids.where(batch.attention_mask.bool(), -100)
    optimiser = torch.optim.Adam(model.to(device).parameters(), 1e-4)

    def loss(training: bool) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return model.train(training)(**batch).loss

    before = loss(training=False).item()
    torch.manual_seed(0)
    for _ in range(5):
        optimiser.zero_grad()
        loss(training=True).backward()
        optimiser.step()
    assert loss(training=False) < before / 2


def test_vit_and_its_gradients(device: str) -> None:
    def run(model: Any) -> Tensor:
        return model(noise(model, 1, 3, 224, 224)).logits

    kind = transformers.AutoModelForImageClassification
    assert_trains_alike(kind, "google/vit-base-patch16-224", device, run)


def test_whisper_and_its_gradients(device: str) -> None:
    def run(model: Any) -> Tensor:
        ids = torch.tensor([[50258, 50259, 50359, 440, 4238]], device=device)
        return model(noise(model, 1, 80, 3000), decoder_input_ids=ids)[0]

    assert_trains_alike(transformers.AutoModel, WHISPER, device, run)


def test_whisper_generates(device: str) -> None:
    chosen: list[int] = []

    def as_the_first_model(ids: Tensor, scores: Tensor) -> Tensor:
        """In 16 bits a near tie would start another text."""
        step = ids.shape[1] - 4  # The prompt names the task and the language.
        if step == len(chosen):
            chosen.append(int(scores.argmax()))
        forced = torch.full_like(scores, -torch.inf)
        forced[:, chosen[step]] = 0
        return forced

    def run(model: Any) -> list[Tensor]:
        result = model.generate(
            noise(model, 1, 80, 3000),
            language="en",
            min_new_tokens=8,
            max_new_tokens=8,
            logits_processor=[as_the_first_model],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [torch.stack(result.logits)]

    assert_alike(transformers.AutoModelForSpeechSeq2Seq, WHISPER, device, run)
    assert len(chosen) == 8
