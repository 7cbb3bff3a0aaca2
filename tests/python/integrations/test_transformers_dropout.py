"""Attention dropout follows the model's mode and PyTorch's seed."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor

from support.small_models import PRECISION, VOCABULARY, models, tokens


def test_gpt2_trains_as_configured(device: str) -> None:
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4)
    assert config.attn_pdrop == 0.1
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="pagewarp")
    optimiser = torch.optim.Adam(model.to(device).train().parameters(), 0.01)
    ids, losses = tokens(device, 2, 16), []
    for _ in range(20):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            losses.append(model(ids, labels=ids).loss)
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("training", [False, True])
def test_weights_are_dropped_and_rescaled_only_in_training(device: str, training: bool) -> None:
    q = torch.zeros(1, 2, 64, 64, dtype=PRECISION[device], device=device)
    ones = q.new_ones(1, 2, 4096, 64)
    layer = SimpleNamespace(training=training, parameters=list)
    torch.manual_seed(0)
    out, _ = transformers.AttentionInterface()["pagewarp"](layer, q, ones, ones, None, dropout=0.25)
    # The mean of 4096 weights, each 4/3 or 0, has a deviation of 0.009.
    assert (out.float() - 1).abs().max() < 0.05
    assert (out[..., 0].float().std() > 0.005) == training


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights(device: str, reentrant: bool) -> None:
    model, ids = models("llama", device, attention_dropout=0.5)[0].train(), tokens(device, 2, 20)

    def gradient(seed: int) -> Any:
        torch.manual_seed(seed)
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad.float()

    def distance(a: Tensor, b: Tensor) -> Tensor:
        return (a - b).norm() / b.norm()

    plain, other = gradient(0), gradient(1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(gradient(0), plain) < 0.01 < 0.3 < distance(other, plain)
