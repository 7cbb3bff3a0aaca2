"""`pagewarp bench` on masks, sparse attention, the indexer and the expert layer."""

import json
import os

import pytest
import torch

import pagewarp
from pagewarp._tools.bench import lines
from pagewarp._tools.bench.masks.patterns import PATTERNS, seen
from pagewarp._tools.bench.measure import measure
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.runners import Worker
from pagewarp._tools.bench.sparse import inputs
from pagewarp._tools.bench.workloads import Product

MASK = {"kind": "masks", "mask": "images", "tokens": 300, "size": 9, "heads": [2, 1], "dim": 64}
SPARSE = {"kind": "sparse", "seqs": [[2, 3, 200], [1, 2, 2]], "top": 32, "heads": 4}
V4 = SPARSE | {"dim": 512, "window": 16, "ratio": 4}
INDEXER = SPARSE | {"kind": "indexer"}
EXPERTS = {"kind": "experts", "tokens": 20, "experts": 6, "topk": 2, "hidden": 160, "inner": 96}
TRAINING = EXPERTS | {"backward": True}

WORKLOADS = {
    "mask": MASK,
    "mask-backward": MASK | {"backward": True},
    "sparse": SPARSE,
    "sparse-v3.2": SPARSE | {"format": "ds-v3.2"},
    "sparse-window": V4,
    "sparse-v4": V4 | {"format": "ds-v4"},
    "indexer": INDEXER,
    "experts": EXPERTS,
    "fp8": EXPERTS | {"format": "fp8-block"},
    "mxfp4": EXPERTS | {"format": "mxfp4", "activation": "swiglu_oai", "bias": True},
    "int4": EXPERTS | {"format": "int4", "tokens": 1},
    "training": TRAINING,
}


def parse(fields):
    return lines.parse(json.dumps(fields), "test")


def check(fields, device="cpu", timed=False):
    return measure(parse(fields), device, Peers(skipped=["flex"]), timed=timed)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_variant_is_right(device, name):
    case = check(WORKLOADS[name], device, timed=device == "cuda")
    assert case.problems == []
    assert "ours" in case.notes


def doubled_gradient(x):
    return 2 * x - x.detach()


def with_a_repeat(slots):
    return torch.cat([slots[:, :1], slots[:, :-1]], dim=1)


@pytest.mark.parametrize(
    ("name", "function", "fault"),
    [
        ("mask", "attention", lambda f, *x, mask: f(*x, causal=True)),
        ("mask-backward", "attention", lambda f, q, k, v, **o: f(q, doubled_gradient(k), v, **o)),
        ("sparse", "sparse_attention", lambda f, q, c, s, **o: f(q, c, with_a_repeat(s), **o)),
        ("sparse-v4", "sparse_attention", lambda f, *x, sinks, **o: f(*x, **o)),
        ("indexer", "select_keys", lambda f, *x, **o: with_a_repeat(f(*x, **o))),
        ("indexer", "select_keys", lambda f, q, c, w, top, **o: f(q, c, w.abs(), top, **o)),
        ("mxfp4", "moe", lambda f, *x, **o: f(*x, limit=100.0, **o)),
        ("int4", "moe", lambda f, *x, **o: f(*x[:4], x[4].flip(1), **o)),
        ("training", "moe", lambda f, x, a, b, *r, **o: f(x, a, doubled_gradient(b), *r, **o)),
        ("training", "moe", lambda f, *x, **o: f(*x[:4], doubled_gradient(x[4]), **o)),
    ],
)
def test_a_wrong_result_is_found(monkeypatch, name, function, fault):
    right = getattr(pagewarp, function)
    monkeypatch.setattr(pagewarp, function, lambda *x, **options: fault(right, *x, **options))
    assert check(WORKLOADS[name]).notes["ours"].startswith("wrong: ")


@pytest.mark.parametrize("size", [1, 7, 512])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_query_sees_a_key(pattern, size):
    assert seen(PATTERNS[pattern](512, size, "cpu"), torch.arange(512), 512).any(1).all()


def test_neighbouring_rows_share_about_half_of_their_keys():
    load = parse(SPARSE | {"seqs": [[1, 2, 32768]], "top": 2048})
    first, second = inputs._selected(load, inputs.Rows(load, "cpu"), inputs.Draws("cpu"))
    assert 0.4 < torch.isin(first, second).float().mean() < 0.6


@pytest.mark.parametrize(
    "fields",
    [
        MASK | {"tokens": 2**17, "heads": [1024, 1]},
        SPARSE | {"seqs": [[1, 2**20, 2**20]]},
        SPARSE | {"seqs": [[2**20, 1, 1], [1, 1, 2**24]]},
        INDEXER | {"seqs": [[2**20, 1, 1], [1, 1, 2**27]]},
        EXPERTS | {"hidden": 2**16, "inner": 2**16},
        EXPERTS | {"tokens": 2**24, "topk": 1, "experts": 1024},
    ],
)
def test_a_huge_workload_is_not_started(device, fields):
    assert check(fields, device).failure.startswith("too large for the")


def test_a_variant_that_ends_the_process_is_noted_and_the_rest_are_timed(tmp_path, monkeypatch):
    crash = "import os, torch; torch._grouped_mm = lambda *_, **__: os._exit(7)"
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    worker = Worker("cpu", skipped=[])
    try:
        case = worker.measure(Product("test", "gemm", 2, 16, 16, 16, "m"))
    finally:
        worker.close()
    assert case.problems == ["PyTorch failed: its process ended with status 7"]
    assert list(case.us) == ["ours"]
