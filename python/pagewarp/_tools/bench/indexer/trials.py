"""Every way to run an indexer's workload, each with a check of some of its rows."""

import math
from functools import partial

import torch
from torch import Tensor

import pagewarp
from pagewarp._tools.bench.batch import Forward
from pagewarp._tools.bench.checks import Trial, Trials, spread
from pagewarp._tools.bench.draws import Draws
from pagewarp._tools.bench.indexer import vllm_calls
from pagewarp._tools.bench.indexer.inputs import Layer, draw_layer, exact_scores
from pagewarp._tools.bench.indexer.workload import Indexer
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.sparse.rows import Rows

CHECKED_ROWS = 16


def trials(load: Indexer, device: str, peers: Peers) -> Trials:
    rows, draws = Rows(load, device), Draws(device)
    layers = [draw_layer(load, rows, draws) for _ in range(load.layers)]
    checked = spread(load.total_queries, CHECKED_ROWS)
    exact = {row: exact_scores(layers[0], rows, row) for row in checked}

    def ours(layer: Layer) -> Forward:
        select = partial(pagewarp.select_keys, *layer[:3], load.top, page_table=layer.table)
        return partial(select, seqused_k=rows.keys, cu_seqlens_q=rows.offsets)

    def trial(variant: vllm_calls.Variant, gives_slots: bool) -> Trial:
        calls = [variant(layer) for layer in layers]
        out, errors = calls[0](), []
        for row, (scores, slots) in exact.items():
            names = slots if gives_slots else torch.arange(len(slots), device=device)
            errors.append(_error(out[row], names, scores, load.top))
        return Trial(calls, max(errors))

    found: Trials = {"ours": partial(trial, ours, gives_slots=True)}
    if deepgemm := peers.get("vllm-indexer"):
        for name, variant in vllm_calls.variants(deepgemm, load, rows).items():
            found[name] = partial(trial, variant, gives_slots=False)
    return found


def _error(chosen: Tensor, names: Tensor, scores: Tensor, top: int) -> float:
    """By how many deviations the best key that was dropped beats the worst that was kept.

    It is infinite unless the row holds as many different keys as it can, and otherwise -1.
    """
    kept, count = torch.isin(names, chosen.long()), min(top, len(names))
    if int(kept.sum()) != count or int((chosen == -1).sum()) != top - count:
        return math.inf
    if count == len(names):
        return 0.0
    gap = float(scores[~kept].max() - scores[kept].min())
    return gap / float(scores.std()) if gap > 0 else 0.0
