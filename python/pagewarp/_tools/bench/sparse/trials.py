"""Every way to run a sparse workload, each with a check of some of its rows."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pagewarp
from pagewarp._tools.bench.batch import Forward
from pagewarp._tools.bench.checks import Trial, Trials, all_finite, relative_error, spread
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.sparse import inputs, peer_calls
from pagewarp._tools.bench.sparse.inputs import Layer
from pagewarp._tools.bench.sparse.workload import PLAIN, VALUE_DIM, Sparse

CHECKED_ROWS = 16


def trials(load: Sparse, device: str, peers: Peers) -> Trials:
    layers = inputs.layers(load, device)
    exact = {row: _exact(load, layers[0], row) for row in spread(load.total_queries, CHECKED_ROWS)}

    def trial(variant: peer_calls.Variant) -> Trial:
        calls = [variant(layer) for layer in layers]
        calls[0]()  # FlashMLA plans in its first call, so the timed ones are like the second.
        out = calls[0]()
        error = max(relative_error(out[row], values) for row, values in exact.items())
        return Trial(calls, error if all_finite(out) else math.inf)

    variants: dict[str, peer_calls.Variant] = {"ours": partial(_ours, load)}
    variants |= peer_calls.variants(load, peers)
    return {name: partial(trial, variant) for name, variant in variants.items()}


def _ours(load: Sparse, layer: Layer) -> Forward:
    first, *others = layer.parts
    options: dict[str, Any] = {"sinks": layer.sinks}
    options["cache_format"] = None if load.format == PLAIN else load.format
    for extra in others:
        options |= {"extra_cache": extra.cache, "extra_slots": extra.slots}
    return partial(pagewarp.sparse_attention, layer.q, first.cache, first.slots, **options)


def _exact(load: Sparse, layer: Layer, row: int) -> Tensor:
    keys = torch.cat([inputs.exact_keys(load.format, part, row) for part in layer.parts])
    scores = layer.q[row].double() @ keys.T / math.sqrt(load.dim)
    total = scores.logsumexp(1)
    if layer.sinks is not None:
        total = total.logaddexp(layer.sinks.double())
    return (scores - total[:, None]).exp() @ keys[:, :VALUE_DIM]
