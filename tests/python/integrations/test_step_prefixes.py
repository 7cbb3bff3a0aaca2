"""The engines' back ends find a step's shared prefixes once, inside its forward pass."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import pagewarp
from pagewarp.integrations.sglang import layer as sglang_layer
from pagewarp.integrations.sglang import steps
from pagewarp.integrations.vllm import layer as vllm_layer
from support.memory import int32, randn
from support.traffic import replayable
from support.vllm_steps import new_scales

BATCH, PAGES, PAGE = 8, 260, 16


@pytest.fixture
def searches(monkeypatch):
    tables, find = [], pagewarp.find_prefixes

    def noted(table, *args, **options):
        tables.append(table)
        options["out"].fill_(0x01010101)  # What the search leaves unwritten must not matter.
        return find(table, *args, **options)

    monkeypatch.setattr(pagewarp, "find_prefixes", noted)
    return tables


def in_vllm(q, cache, table, lengths, window=None):
    offsets, width = int32(range(BATCH + 1), q.device), q.shape[-1]
    step = vllm_layer.Step(BATCH, 1, PAGES * PAGE, offsets, lengths, table, lengths)
    layer, scales = vllm_layer.Layer(width, width**-0.5, window), new_scales(q.device)

    def attend(layer, step):
        out = torch.empty_like(q)
        layer.attend(scales, q, cache.transpose(1, 2), step, out)
        return out

    return step, [layer, replace(layer)], attend


def in_sglang(q, cache, table, lengths, window=None):
    step = steps.Step(int32(range(BATCH + 1), q.device), lengths, table, None, 1)
    width = q.shape[-1]
    sizes = {"tp_q_head_num": q.shape[1], "qk_head_dim": width, "v_head_dim": width}
    options = {"scaling": width**-0.5, "logit_cap": None, "sliding_window_size": window or -1}

    def attend(layer, step):
        return sglang_layer.attend(layer, q, *cache.chunk(2, -1), step, step.table).view(q.shape)

    return step, [SimpleNamespace(**sizes, **options) for _ in range(2)], attend


def tensors(device):
    """On a GPU, large enough that sharing pays."""
    heads, width = (8, 128) if device == "cuda" else (1, 8)
    q = randn(BATCH, 4 * heads, width, device=device)
    cache = randn(BATCH * PAGES, PAGE, heads, 2 * width, device=device, seed=1)
    table = int32(range(BATCH * PAGES), device).view(BATCH, PAGES)
    return q, cache, table, int32([PAGES * PAGE - n for n in range(BATCH)], device)


each_engine = pytest.mark.parametrize("engine", [in_vllm, in_sglang])


@each_engine
def test_a_graph_follows_the_table(device, engine, searches):
    q, cache, table, lengths = tensors(device)
    apart = table.clone()
    step, layers, attend = engine(q, cache, table, lengths)
    replay = replayable(lambda: [attend(layer, step) for layer in layers], device)
    for families in 1, BATCH, 2:
        table.copy_(apart)[:, :-2] = apart[torch.arange(BATCH) % families, :-2]
        k, v = cache.chunk(2, -1)
        plain = pagewarp.attention(q[:, None], k, v, page_table=table, seqused_k=lengths)[:, 0]
        for out in replay():
            torch.testing.assert_close(out, plain, atol=1e-3, rtol=2e-2)
    assert len(searches) == (2 if device == "cuda" else 3)  # One for each pass that Python ran.


@each_engine
def test_a_step_with_another_table_finds_its_own(engine, searches):
    q, cache, table, lengths = tensors("cpu")
    step, (first, second), attend = engine(q, cache, table, lengths)
    attend(first, step)
    other = table.flip(0)
    attend(second, replace(step, **{"block_table" if engine is in_vllm else "table": other}))
    assert [id(found) for found in searches] == [id(table), id(other)]


@each_engine
def test_a_window_needs_no_search(engine, searches):
    step, layers, attend = engine(*tensors("cpu"), window=100)
    attend(layers[0], step)
    assert not searches
