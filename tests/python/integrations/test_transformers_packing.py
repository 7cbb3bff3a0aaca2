"""Documents packed in a row, against each of them alone under eager attention."""

import pytest
import torch
import transformers

from pagewarp.integrations.transformers import _documents
from support.small_models import (
    COMMON,
    FAMILIES,
    OTHERS,
    PRECISION,
    assert_as_accurate,
    assert_trains_alike,
    models,
    tokens,
    trio_of,
)

LENGTHS = [21, 2, 1, 12, 11, 25]  # The first four fill one of two rows.
either_cache = pytest.mark.parametrize("use_cache", [False, True])


def positions(device, firsts=(0,) * 6):
    spans = zip(firsts, LENGTHS, strict=True)
    return torch.cat([torch.arange(length, device=device) + first for first, length in spans])


def alone(model, ids, places):
    parts = zip(ids.split(LENGTHS), places.split(LENGTHS), strict=True)
    return torch.cat([model(part[None], position_ids=at[None]).logits[0] for part, at in parts])


def assert_packs(trio, places, rows=1, **options):
    ids = tokens(places.device, len(places))
    packed = {"input_ids": ids.view(rows, -1), "position_ids": places.view(rows, -1)}
    assert_trains_alike(
        trio,
        lambda model: model(**packed, **options).logits.flatten(0, 1),
        lambda model: alone(model, ids, places),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_by_offsets(device, family):
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    trio = models(family, device)
    assert_packs(trio, positions(device), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@either_cache
@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_by_positions(device, family, use_cache):
    assert_packs(models(family, device), positions(device), rows=2, use_cache=use_cache)


@either_cache
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_by_positions_that_restart_at_other_values(device, family, use_cache):
    places = positions(device, firsts=(5, 7, 2, 2, 4, 3))
    assert_packs(models(family, device), places, use_cache=use_cache)


@either_cache
def test_a_mask_of_ones_changes_nothing(device, use_cache):
    places = positions(device)
    ones = torch.ones_like(places)[None]
    assert_packs(models("mistral", device), places, attention_mask=ones, use_cache=use_cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_each_document_has_chunks_of_its_own(device, cache):
    options = COMMON | {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "moe_layers": []}
    ours, *eager = trio_of(transformers.AutoModelForCausalLM, "llama4_text", device, options)
    places = positions(device)
    ids = tokens(device, len(places))
    held = transformers.StaticCache(ours.config, 80) if cache == "static" else None
    assert_as_accurate(
        {"logits": ours(ids[None], None, places[None], held, use_cache=True).logits[0]},
        *({"logits": alone(model, ids, places)} for model in eager),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(device, reentrant):
    trio = models("gpt_oss", device)
    trio[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_packs(trio, positions(device))


def test_compiled(device):
    trio = models("gpt_oss", device)
    torch.compiler.reset()
    trio[0].compile(backend="eager")
    assert_packs(trio, positions(device))


@pytest.mark.parametrize("way", ["by place", "static cache", "outside forward"])
@torch.no_grad()
def test_other_ways_into_a_model(device, way):
    ours, *eager = models("mistral", device, sliding_window=None)
    places = positions(device)
    ids = tokens(device, len(places))
    rows = ids.view(2, -1), places.view(2, -1)
    if way == "by place":
        hidden = ours.model.forward(rows[0], None, rows[1])[0]
    elif way == "static cache":
        hidden = ours.model(rows[0], None, rows[1], transformers.StaticCache(ours.config, 50))[0]
    else:
        embeddings = ours.model.embed_tokens(rows[0])
        mask = transformers.masking_utils.create_causal_mask(ours.config, embeddings, None, None)
        hidden = ours.model(rows[0], mask, rows[1])[0]
    assert_as_accurate(
        {"logits": ours.lm_head(hidden).flatten(0, 1)},
        *({"logits": alone(model, ids, places)} for model in eager),
    )


@pytest.mark.parametrize("axes", [3, 4])
@torch.no_grad()
def test_multimodal_positions_fall_inside_an_image_too(device, axes):
    def build(name, dtype):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        sizes = COMMON | {"num_attention_heads": 4, "rope_parameters": rope}
        torch.manual_seed(0)
        config = transformers.Qwen2VLTextConfig(**sizes, attn_implementation=name)
        return transformers.Qwen2VLTextModel(config).bfloat16().to(device, dtype).eval()

    ours, plain = (build(name, PRECISION[device]) for name in ("pagewarp", "eager"))
    # A word, an image of 2 by 3 patches, and a word: in the text, in time, down and across.
    text = list(range(8))
    grid = [[0, 1, 1, 1, 1, 1, 1, 4], [0, 1, 1, 1, 2, 2, 2, 4], [0, 1, 2, 3, 1, 2, 3, 4]]
    places = torch.tensor([text, *grid][-axes:], device=device)[:, None]
    ids = tokens(device, 2, 8)
    packed = ours(ids.view(1, -1), position_ids=places.repeat(1, 1, 2), use_cache=True)[0]
    assert_as_accurate(
        {"hidden": packed.view(2, 8, -1)},
        *(
            {"hidden": model(ids, position_ids=places.expand(-1, 2, -1))[0]}
            for model in (plain, build("eager", torch.float32))
        ),
    )


@either_cache
@torch.no_grad()
def test_positions_that_skip_ahead_are_as_in_eager(device, use_cache):
    ids, places = tokens(device, 2, 6), torch.tensor([[0, 1, 2, 7, 8, 9]], device=device)
    assert_as_accurate(
        *(
            {"logits": model(ids, position_ids=places, use_cache=use_cache).logits}
            for model in models("llama", device)
        )
    )


@torch.no_grad()
def test_positions_that_a_model_holds_at_0_mark_no_documents(device):
    options = {"state_dim": 4, "act_dim": 2, "hidden_size": 64, "initializer_range": 0.1}
    steps = torch.randn(2, 5, 7, device=device).split([4, 2, 1], -1)

    def run(model):
        states, actions, returns = (x.to(model.dtype) for x in steps)
        output = model(states, actions, returns_to_go=returns, timesteps=tokens(device, 2, 5))
        return {"states": output.last_hidden_state}

    trio = trio_of(transformers.AutoModel, "decision_transformer", device, options)
    assert_as_accurate(*map(run, trio))


@torch.no_grad()
def test_a_callers_positions_of_0_are_a_document_each(device):
    ids = tokens(device, 1, 6)
    ours, *eager = models("llama", device)
    assert_as_accurate(
        {"logits": ours(ids, position_ids=torch.zeros_like(ids)).logits[0]},
        *({"logits": model(ids.T).logits[:, 0]} for model in eager),
    )


@torch.no_grad()
def test_a_padded_row_is_one_document_with_a_warning(device):
    ids = tokens(device, 1, 6)
    mask, places = torch.tensor([[[1, 1, 1, 1, 1, 0]], [[0, 1, 2, 0, 1, 0]]], device=device)
    with pytest.warns(UserWarning, match="position_ids restart within a row"):
        logits = [model(ids, mask, places).logits[:, :5] for model in models("llama", device)]
    assert_as_accurate(*({"logits": result} for result in logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_positions_are_read_once_and_never_while_decoding(monkeypatch, cache):
    reads, offsets = [], _documents.offsets
    monkeypatch.setattr(_documents, "offsets", lambda ends: reads.append(ends) or offsets(ends))
    model = models("llama", "cpu")[0]
    model.generate(tokens("cpu", 1, 5), max_new_tokens=4, cache_implementation=cache)
    assert [ends.shape for ends in reads] == [(1, 4)]


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_pass_replays_with_other_documents():
    ours, *eager = models("llama", "cuda")
    places = torch.arange(sum(LENGTHS), device="cuda")
    ids = tokens("cuda", len(places))
    ours(ids[None], position_ids=places[None], use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = ours(ids[None], position_ids=places[None], use_cache=False).logits[0]
    places.copy_(positions("cuda"))
    graph.replay()
    assert_as_accurate({"logits": logits}, *({"logits": alone(m, ids, places)} for m in eager))
