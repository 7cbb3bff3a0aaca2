"""Calls to the indexer of vLLM 0.35: DeepGEMM's scores, and then one of its top-k kernels.

They give positions. The kernel that turns those into slots is not timed, nor is the scores' plan.
"""

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from pagewarp._tools.bench.batch import Forward
from pagewarp._tools.bench.indexer.inputs import Layer
from pagewarp._tools.bench.indexer.workload import DIM, Indexer
from pagewarp._tools.bench.sparse.rows import Rows, offsets
from pagewarp._tools.bench.sparse.workload import PAGE

Variant = Callable[[Layer], Forward]

PAGED_QUERIES = 1, 2, 4  # For any other count the keys are gathered first.
MOST_COOPERATIVE_ROWS = 64
WORKSPACE_BYTES = 1 << 20


def variants(deepgemm: ModuleType, load: Indexer, rows: Rows) -> dict[str, Variant]:
    calls = _Calls(deepgemm, load, rows)
    ways = ["per-row", "persistent"]
    ways += ["cooperative"] if load.total_queries <= MOST_COOPERATIVE_ROWS else []
    return {f"vllm-indexer/{way}": partial(calls.select, way) for way in ways}


class _Calls:
    def __init__(self, deepgemm: ModuleType, load: Indexer, rows: Rows) -> None:
        self._deepgemm = deepgemm
        self._load = load
        self._rows = rows
        alike = load.total_queries == load.batch * load.max_queries
        self._paged = alike and load.max_queries in PAGED_QUERIES

    def select(self, way: str, layer: Layer) -> Forward:
        importlib.import_module("vllm._C_stable_libtorch")  # It registers the operators.
        load, ends, kernels = self._load, self._rows.visible, torch.ops._C
        score = self._paged_scores(layer) if self._paged else self._gathered_scores(layer)
        out, starts = ends.new_full((len(ends), load.top), -1), torch.zeros_like(ends)
        workspace = layer.cache.new_zeros(WORKSPACE_BYTES)

        def call() -> Tensor:
            scores = score()
            sizes = len(ends), *scores.stride(), load.top
            if way != "per-row":
                top_k = getattr(kernels, f"{way}_topk")
                top_k(scores, ends, out, workspace, load.top, load.max_keys)
            elif self._paged:
                kernels.top_k_per_row_decode(scores, 1, ends.unsqueeze(1), out, *sizes)
            else:
                kernels.top_k_per_row_prefill(scores, starts, ends, out, *sizes)
            return out

        return call

    def _paged_scores(self, layer: Layer) -> Forward:
        deepgemm, shape = self._deepgemm, (self._load.batch, self._load.max_queries)
        lengths = self._rows.visible.view(shape)
        return partial(
            deepgemm.fp8_fp4_paged_mqa_logits,
            (torch.unflatten(layer.q, 0, shape), None),
            layer.cache.unsqueeze(2),
            layer.weights,
            lengths,
            layer.table,
            deepgemm.get_paged_mqa_logits_metadata(lengths, PAGE, deepgemm.get_num_sms()),
            layer.table.shape[1] * PAGE,
        )

    def _gathered_scores(self, layer: Layer) -> Forward:
        load, rows, bounds = self._load, self._rows, offsets(self._rows.keys)
        codes = layer.q.new_empty(load.total_keys, DIM)
        scales = layer.weights.new_empty(load.total_keys)
        scale_bytes, firsts = scales.view(torch.uint8).view(-1, 4), bounds[rows.owners]
        inputs = (layer.q, None), (codes, scales), layer.weights, firsts, firsts + rows.visible
        gather = torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache

        def call() -> Tensor:
            gather(layer.cache, codes, scale_bytes, layer.table, bounds)
            scores: Tensor = self._deepgemm.fp8_fp4_mqa_logits(*inputs, load.max_keys)
            return scores

        return call
