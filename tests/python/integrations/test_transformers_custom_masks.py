"""Masks that only a custom mask can say: images, overlays, tensors, and models that read theirs."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import MagicMock, patch

import pytest
import torch
import transformers
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from transformers import masking_utils

import pagewarp
from pagewarp.integrations.transformers._description import Description
from support.small_models import (
    COMMON,
    assert_as_accurate,
    assert_trains_alike,
    generate_greedily,
    models,
    tokens,
    trio_of,
)

LENGTH = 13


@pytest.fixture
def make_mask() -> Iterator[MagicMock]:
    with patch.object(pagewarp, "make_mask", wraps=pagewarp.make_mask) as spy:
        yield spy


def scattered(device: str, *shape: int) -> Tensor:
    draw = torch.rand(*shape, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0))
    return (draw + torch.eye(LENGTH) > 0.6).to(device)


def additive(visible: Tensor, dtype: torch.dtype, hidden: float | None = None) -> Tensor:
    return torch.where(visible, 0.0, hidden or torch.finfo(dtype).min).to(dtype)


@pytest.mark.parametrize("types", [[0] * 6, [0, 1, 1, 1, 1, 0]], ids=["text", "image"])
def test_the_tokens_of_an_image_see_each_other(
    device: str, types: list[int], make_mask: MagicMock
) -> None:
    kinds = ["sliding_attention", "full_attention"] * 2
    text = COMMON | {"sliding_window": 3, "layer_types": kinds, "num_hidden_layers": 4}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    options = {
        "text_config": text | {"query_pre_attn_scalar": 16},
        "vision_config": vision | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    }
    trio = trio_of(transformers.AutoModelForImageTextToText, "gemma3", device, options)
    for model in trio:
        model.model.vision_tower = model.model.multi_modal_projector = None
    ids, token_types = tokens(device, 1, 6), torch.tensor([types], device=device)
    assert_trains_alike(trio, lambda model: model(ids, token_type_ids=token_types).logits[0])
    assert make_mask.call_count == (2 if any(types) else 0)  # One for each kind of layer.


def every_third(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key + batch) % 3 == query % 3


@pytest.mark.parametrize("overlay", ["and_mask_function", "or_mask_function"])
def test_an_overlay_trains(device: str, overlay: str) -> None:
    ids, real = tokens(device, 2, LENGTH), torch.ones(2, LENGTH, dtype=torch.bool, device=device)
    real[0, 4] = real[1, :2] = False

    def run(model: Any) -> Tensor:
        embeddings = model.model.embed_tokens(ids)
        extra = {overlay: lambda b, h, q, k: every_third(b, h, q, k) | (q == k)}
        mask = masking_utils.create_causal_mask(model.config, embeddings, real, None, **extra)
        return model(ids, mask).logits[real]

    assert_trains_alike(models("llama", device), run)


@pytest.mark.parametrize(
    ("form", "shape"),
    [("min", (2, 1)), (-torch.inf, (1, 8)), (-1e4, (2, 8)), ("bool", (1, 1)), ("blocks", (2, 1))],
)
def test_a_ready_made_mask_trains(
    device: str, form: Any, shape: tuple[int, int], make_mask: MagicMock
) -> None:
    trio, ids, visible = (
        models("llama", device),
        tokens(device, 2, LENGTH),
        scattered(device, *shape),
    )
    mask = {
        "min": lambda: additive(visible, trio[0].dtype),
        "bool": lambda: visible,
        "blocks": lambda: create_block_mask(
            lambda b, h, q, k: visible[b, 0, q, k], *visible.shape, device
        ),
    }.get(form, lambda: additive(visible, trio[0].dtype, form))()
    assert_trains_alike(
        trio,
        lambda model: model(ids, mask).logits.flatten(0, 1),
        lambda model: model(ids, additive(visible, model.dtype)).logits.flatten(0, 1),
    )
    assert make_mask.call_count == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_makes_a_mask_once_for_each_pass(
    reentrant: bool, make_mask: MagicMock
) -> None:
    trio, ids = models("llama", "cpu", num_hidden_layers=3), tokens("cpu", 2, LENGTH)
    trio[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    mask = additive(scattered("cpu", 2, 1), torch.float32)
    assert_trains_alike(trio, lambda model: model(ids, mask).logits.flatten(0, 1))
    assert make_mask.call_count == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_refilled_is_read_again(mode: Callable[[], Any]) -> None:
    trio, ids = models("llama", "cpu"), tokens("cpu", 2, LENGTH)
    with mode():
        mask = torch.zeros(2, 1, LENGTH, LENGTH)
        trio[0](ids, mask)
        mask.copy_(additive(scattered("cpu", 2, 1), torch.float32))
        assert_as_accurate(*({"logits": model(ids, mask).logits} for model in trio))


@torch.no_grad()
def test_offsets_divide_a_ready_made_mask(device: str) -> None:
    ours, *eager = models("llama", device)
    ids, visible = tokens(device, 1, LENGTH), scattered(device, 1, 1)
    offsets = torch.tensor([0, 6, LENGTH], device=device)
    logits = ours(ids, visible, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    visible[..., :6, 6:] = visible[..., 6:, :6] = False
    assert_as_accurate(
        {"logits": logits}, *({"logits": m(ids, additive(visible, m.dtype)).logits} for m in eager)
    )


def causal_masks() -> list[Any]:
    """pagewarp's and eager attention's."""
    real, embeddings = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]), torch.zeros(2, 4, 64)
    configs = (transformers.LlamaConfig(attn_implementation=name) for name in ("pagewarp", "eager"))
    return [masking_utils.create_causal_mask(config, embeddings, real, None) for config in configs]


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask.to(torch.bool),
        lambda mask: mask.to(dtype=torch.float64),
        lambda mask: mask[:, 0],
        lambda mask: mask[:, :, -2:] + 0,
        lambda mask: mask[:, :, :2, 1:],
        lambda mask: mask == 0,
        lambda mask: mask != 0,
        lambda mask: 1 - mask,
        lambda mask: mask * mask,
        lambda mask: torch.ones(4) + mask,
        lambda mask: mask.expand(-1, 3, -1, -1),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.nn.functional.pad(mask, (0, 1)),
    ],
)
def test_a_mask_is_eager_attentions_tensor_to_a_model_that_reads_it(use: Any) -> None:
    assert torch.equal(*map(use, causal_masks()))


def test_a_mask_tells_its_sizes_and_moves_without_becoming_a_tensor() -> None:
    mask = causal_masks()[0]
    with patch.object(Description, "additive", side_effect=AssertionError):
        assert (mask.shape, mask.size(2), mask.dim()) == ((2, 1, 4, 4), 4, 4)
        assert mask[:, :, :, :4] is mask
        assert mask[:, :, -1:].shape == (2, 1, 1, 4)
        assert mask.to("meta", non_blocking=True).layout.lengths["seqused_k"].is_meta


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_a_model_changes_in_place_counts_as_changed(mode: Callable[[], Any]) -> None:
    trio, ids, logits = models("llama", "cpu"), tokens("cpu", 2, 4), []
    with mode():
        ours, eager = causal_masks()
        for model, mask in zip(trio, (ours, eager, eager), strict=True):
            mask[:, :, 1, 3] = 0
            logits.append({"logits": model(ids, mask).logits[:, 1:]})
    assert_as_accurate(*logits)


GEMMA4 = COMMON | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "global_head_dim": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}


def gemma4(device: str) -> list[Any]:
    trio = trio_of(transformers.AutoModelForCausalLM, "gemma4_text", device, GEMMA4)
    for model in trio:  # Its logits have no scale, so that norms of 1 would leave one key a row.
        for layer in model.model.layers:
            torch.nn.init.constant_(layer.self_attn.q_norm.weight, 1 / 16)
    assert trio[0].model.layers[1].self_attn.head_dim == 512
    return trio


def test_heads_of_512_train(device: str) -> None:
    ids, real = tokens(device, 2, LENGTH), scattered(device)[:2]
    assert_trains_alike(gemma4(device), lambda model: model(ids, real).logits[real])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_model_that_drops_a_prompts_first_queries_makes_no_tensor(
    device: str, cache: str
) -> None:
    ours, *eager = gemma4(device)
    ids = tokens(device, 2, LENGTH)
    with patch.object(Description, "additive", side_effect=AssertionError):
        texts, logits = generate_greedily(ours, ids, torch.ones_like(ids), 3, cache)
    assert_as_accurate(
        {"logits": logits}, *({"logits": model(texts[:, :-1]).logits[:, -3:]} for model in eager)
    )


@torch.no_grad()
def test_a_compiled_layer_takes_custom_masks(device: str) -> None:
    trio = models("llama", device, num_hidden_layers=1)
    ids, real = tokens(device, 2, LENGTH), scattered(device)[:2]
    torch.compiler.reset()
    trio[0].model.layers[0].self_attn.compile(backend="eager")
    for mask in (lambda _: real), (lambda dtype: additive(scattered(device, 2, 1), dtype)):
        assert_as_accurate(*({"logits": m(ids, mask(m.dtype)).logits[real]} for m in trio))
