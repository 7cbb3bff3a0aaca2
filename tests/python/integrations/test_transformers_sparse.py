"""The sparse models attend to what their indexers pick, as under eager attention."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import Tensor

import pagewarp
from support.blind_rows import same_blind_rows
from support.same_choices import SameChoices
from support.small_models import COMMON, assert_as_accurate, assert_trains_alike, tokens, trio_of

LENGTH = 24
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 6}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = INDEXER | EXPERTS | {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 8}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"mlp_layer_types": ["dense"] * 2}
FAMILIES = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": INDEXER
    | EXPERTS
    | {
        "head_dim": 512,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "index_head_dim": 64,
        "index_topk": 2,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "sliding_window": 4,
        "mlp_layer_types": ["moe"] * 2,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "minimax_m3_vl_text": {
        "layer_types": ["minimax_m3_sparse"] * 2,
        "mlp_layer_types": ["dense"] * 2,
        "dense_intermediate_size": 48,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def exact_first(family: str, device: str) -> Iterator[Any]:
    return reversed(trio_of(transformers.AutoModel, family, device, COMMON | FAMILIES[family]))


def same_choices(device: str) -> Any:
    """In float32 each model picks for itself, which also checks the mask that its indexer gets."""
    return nullcontext() if device == "cpu" else SameChoices()


def real_tokens(device: str, gaps: bool) -> Tensor:
    real = torch.ones(3, LENGTH, dtype=torch.bool, device=device)
    real[1, :3] = False
    real[2, 9:12] = not gaps
    return real


@every_family
def test_it_trains(device: str, family: str) -> None:
    ids, real, choices = tokens(device, 3, LENGTH), real_tokens(device, True), same_choices(device)
    outputs, gradients = [], []
    for model in exact_first(family, device):
        with choices, same_blind_rows(family):
            hidden = model.train()(ids, real).last_hidden_state[real].float()
        torch.nn.functional.cross_entropy(hidden, tokens(device, len(hidden)) % 64).backward()
        outputs.insert(0, {"hidden": hidden.detach()})
        found = (weight.grad for weight in model.parameters() if weight.grad is not None)
        gradients.insert(0, {"all": torch.cat([each.flatten().float() for each in found])})
    assert_as_accurate(*outputs)
    assert_as_accurate(*gradients)


@every_family
@pytest.mark.parametrize("gaps", [False, True])
@torch.no_grad()
def test_it_decodes(device: str, family: str, gaps: bool) -> None:
    ids, real, choices = tokens(device, 3, LENGTH), real_tokens(device, gaps), same_choices(device)
    outputs = []
    for model in exact_first(family, device):
        cache, steps = transformers.DynamicCache(config=model.config), []
        spy = patch.object(pagewarp, "attention", wraps=pagewarp.attention)
        with choices, same_blind_rows(family), spy as attention:
            for first, last in (0, 20), (20, 23), (23, 24):
                steps.append(model(ids[:, first:last], real[:, :last], None, cache)[0])
        outputs.insert(0, {"hidden": torch.cat(steps, 1)[real]})
    assert_as_accurate(*outputs)
    is_listed = family == "minimax_m3_vl_text" and not gaps
    assert ("block_indices" in attention.call_args.kwargs) == is_listed


@pytest.mark.parametrize("kept", [6, LENGTH])
def test_a_bias_for_each_key_trains(device: str, kept: int) -> None:
    """Doge adds one to its mask, and keeps the keys where that is largest."""
    options = COMMON | {"keep_window_size": kept}
    trio = trio_of(transformers.AutoModelForCausalLM, "doge", device, options)
    for model in trio:  # At its initial 0, every key has the same bias.
        for layer in model.model.layers:
            layer.self_attn.A.data.copy_(torch.tensor([0.75, -1.5]))
    ids, real, choices = tokens(device, 3, LENGTH), real_tokens(device, True), same_choices(device)

    def run(model: Any) -> Tensor:
        with choices:
            return model(ids, real).logits[real]

    assert_trains_alike(trio, run)
