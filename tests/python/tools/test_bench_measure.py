"""How `pagewarp bench` checks and times a workload, and what it makes of a peer."""

import json
import math
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import pagewarp
from pagewarp import _shim, flash_attn
from pagewarp._tools.bench import limits, lines
from pagewarp._tools.bench.measure import measure
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.timing import Timer, median_microseconds

DENSE = {"seqs": [[2, 128, 128]]}
RAGGED = {"seqs": [[1, 70, 70], [2, 1, 1], [1, 33, 33]]}
DECODE = {"seqs": [[3, 1, 100], [1, 1, 48]], "page": 16}
PRODUCT = {"groups": 5, "rows": 64, "n": 64, "k": 128}

# With the variants of pagewarp, and the peers that a GPU has.
PLANNED = ["ours", "ours/plan"]
WORKLOADS = {
    "dense": (DENSE, ["ours", "cudnn", "fa2"]),
    "full-float16": (DENSE | {"causal": False, "dtype": "float16"}, ["ours", "cudnn", "fa2"]),
    "ragged": (RAGGED, ["ours"]),
    "chunk": ({"seqs": [[2, 20, 90]], "dim": [64, 32]}, ["ours"]),
    "decode": (DECODE, PLANNED),
    "mixed-window": ({"seqs": [[2, 1, 50], [1, 40, 61]], "page": 3, "window": 9}, PLANNED),
    "prefix": (DECODE | {"shared": 32}, PLANNED),
    "fp8-dense": (DENSE | {"dtype": "e4m3"}, ["ours"]),
    "fp8-paged": (DECODE | {"dtype": "e4m3"}, [*PLANNED, "ours/bf16-q"]),
    "fp8-wide-queries-apart": (
        DECODE | {"dtype": "e4m3", "q_dtype": "bfloat16", "apart": True},
        ["ours/bf16-q", "ours/bf16-q-no-plan"],
    ),
    "latent": ({"seqs": [[2, 2, 70]], "heads": [4, 1], "dim": [576, 512], "page": 64}, PLANNED),
    "backward": (DENSE | {"suite": "backward"}, ["ours", "cudnn", "fa2"]),
    "backward-window": (RAGGED | {"suite": "backward", "window": 8}, ["ours"]),
    "product": (PRODUCT, ["ours", "torch"]),
    "product-empty-groups": (PRODUCT | {"rows": 3}, ["ours", "torch"]),
    "product-ragged-k": (PRODUCT | {"ragged": "k"}, ["ours", "torch"]),
}


def run(fields, device="cpu", **found):
    small = {"heads": [4, 2], "dim": 64} if "seqs" in fields else {}
    return measure(lines.parse(json.dumps(small | fields), "test"), device, Peers(found))


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_variant_is_right_and_timed(device, name):
    fields, variants = WORKLOADS[name]
    if device == "cpu":
        variants = [*(variant for variant in variants if variant.startswith("ours")), "torch"]
    case = run(fields, device)
    assert case.problems == []
    assert list(case.us) == list(case.notes) == variants
    assert all(us > 0.5 for us in case.us.values())
    assert all(error > 0 for error in case.notes.values())
    assert case.sound


def off_by_a_twentieth(*inputs, **options):
    return flash_attn.flash_attn_func(*inputs, **options) * 1.05


def with_a_nan(*inputs, **options):
    out = flash_attn.flash_attn_func(*inputs, **options)
    out[0, 5, 0, 0] = math.nan
    return out


def without_a_mask(*inputs, **_):
    return flash_attn.flash_attn_func(*inputs)


def with_a_wrong_gradient(q, k, v, **options):
    return flash_attn.flash_attn_func(q, 2 * k - k.detach(), v, **options)


def raising(*_, **__):
    raise AssertionError("no kernel\nfor this")


@pytest.mark.parametrize(
    ("peer", "suite", "note"),
    [
        (off_by_a_twentieth, "prefill", "wrong: its relative error is 0.05"),
        (with_a_nan, "prefill", "wrong: its relative error is inf"),
        (without_a_mask, "prefill", "wrong: "),
        (with_a_wrong_gradient, "backward", "wrong: "),
        (raising, "prefill", "failed: AssertionError: no kernel for this"),
    ],
)
def test_a_bad_peer_gets_no_time_and_no_record(device, peer, suite, note):
    case = run(DENSE | {"suite": suite}, device, fa3=SimpleNamespace(flash_attn_func=peer))
    assert case.notes["fa3"].startswith(note)
    assert "fa3" not in case.us
    assert case.sound
    case.stand_in({"fa3": 1.0, "flashinfer": 2.0})
    assert case.recorded == {"flashinfer": 2.0}


def test_one_wrong_group_is_found(device, monkeypatch):
    def wrong_in_the_last_row(a, b, offs, right=pagewarp.grouped_mm):
        out = right(a, b, offs=offs)
        out[-1] = 0
        return out

    monkeypatch.setattr(pagewarp, "grouped_mm", wrong_in_the_last_row)
    case = run(PRODUCT, device)
    assert list(case.us) == ["torch"]
    assert not case.sound


def test_flash_attention_3_gets_none_of_pagewarps_keywords():
    def with_kvcache(*inputs, **options):
        assert "shared_prefix_len" not in options
        return flash_attn.flash_attn_with_kvcache(*inputs, **options)

    plan = flash_attn.get_scheduler_metadata
    fa3 = SimpleNamespace(flash_attn_with_kvcache=with_kvcache, get_scheduler_metadata=plan)
    assert {"fa3", "fa3/plan", "fa3/nosplit"} < set(run(DECODE | {"shared": 32}, fa3=fa3).us)


class PagedWrapper:
    """FlashInfer's prefill and decode wrappers, as far as their page lists go."""

    def __init__(self, workspace, **_):
        pass

    def plan(self, *arguments, window_left, causal=True, **_):
        *query_offsets, offsets, pages, on_last, _heads, _kv_heads, _dim, page = arguments
        rows = pages.split(offsets.diff().tolist())
        self.attend = partial(
            pagewarp.attention,
            cu_seqlens_q=query_offsets[0] if query_offsets else torch.arange(len(offsets)).int(),
            seqused_k=(offsets.diff() - 1) * page + on_last,
            page_table=torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
            causal=causal,
            window=(window_left, -1),
        )

    def run(self, q, cache, **options):
        return self.attend(q, *cache, **options)


class HolisticWrapper:
    def plan(self, query_offsets, offsets, pages, lengths, *sizes, **_):
        table = torch.nn.utils.rnn.pad_sequence(pages.split(offsets.diff().tolist()), True)
        self.options = {"cu_seqlens_q": query_offsets, "seqused_k": lengths, "page_table": table}
        self.options["causal"] = sizes[-1]

    def run(self, q, cache, out):
        return pagewarp.attention(q, *cache, out=out, return_lse=True, **self.options)


def merge_in_place(out, lse, other, other_lse):
    out.copy_(torch.lerp(out.float(), other.float(), (other_lse - lse).sigmoid().T[..., None]))


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"window": 20}, ["decode-split1k"]),
        ({"shared": 24}, ["cascade-fa2", "batch"]),
        ({"dim": 128, "heads": [4, 1]}, ["decode-no-tc"]),
    ],
)
def test_flashinfer_gets_the_same_pages(options, more):
    flashinfer = SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=PagedWrapper,
        BatchDecodeWithPagedKVCacheWrapper=PagedWrapper,
        BatchAttention=HolisticWrapper,
        merge_state_in_place=merge_in_place,
    )
    case = run(DECODE | {"page": 8} | options, flashinfer=flashinfer)
    assert case.problems == []
    assert {f"flashinfer/{way}" for way in ["fa2", "fa3", "decode", *more]} < set(case.us)


@pytest.fixture
def importable(monkeypatch):
    """Puts a folder first on the path, and forgets the peers that were imported from it."""
    names = "flash_attn_interface", "flashinfer", "flash_attn", "flash_attn.cute"
    names += ("flash_attn.cute.interface",)
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield monkeypatch.syspath_prepend
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("library", ["fa3", "fa4"])
def test_the_shim_is_no_peer(importable, library):
    importable(_shim.FOLDER)
    found = Peers(search=True)
    assert found.get(library) is None
    assert "shim" in found.absent[library]


def test_a_broken_peer_is_told_from_an_absent_one(importable, tmp_path):
    (tmp_path / "flash_attn_interface.py").write_text("def flash_attn_func(): ...")
    (tmp_path / "flashinfer.py").write_text("import its_absent_dependency")
    importable(tmp_path)
    found = Peers(search=True)
    assert found.get("fa3").__name__ == "flash_attn_interface"
    assert found.get("flashinfer") is None
    assert (list(found.packages), list(found.absent)) == (["fa3"], ["flashinfer"])
    assert "its_absent_dependency" in found.absent["flashinfer"]
    assert Peers(search=True, skipped=["fa3"]).get("fa3") is None


def test_a_workload_too_large_is_not_allocated(device):
    case = run({"seqs": [[1024, 1, 2**18]], "heads": 64, "dim": 256}, device)
    assert case.failure.startswith("too large for the")
    assert "16384.1 GiB" in case.failure


@pytest.mark.parametrize(
    "fields",
    [
        {"seqs": [[1, 34000, 34000]], "heads": 1, "dim": 8, "window": 64},
        {"seqs": [[1, 30000, 34000]], "heads": 1, "dim": 8},
        {"seqs": [[1, 25000, 25000]], "heads": 1, "dim": [16, 8]},
        {"seqs": [[16, 1, 4096]], "heads": [128, 1], "dim": [576, 512], "page": 64},
        {"seqs": [[1, 1, 2**20]], "heads": [1024, 1], "dim": 8},
        {"groups": 1, "rows": 30000, "n": 30000, "k": 8},
    ],
    ids=["window", "chunk", "unequal-widths", "latent", "checked-scores", "checked-product"],
)
def test_small_inputs_with_large_intermediates_are_not_started(fields):
    load = lines.parse(json.dumps(fields), "test")
    assert load.footprint < limits.MOST_CPU_BYTES
    assert load.flops < limits.MOST_FLOPS["cpu"]
    assert limits.why_too_large(load, "cpu").endswith("GiB, and may use 3.0 GiB")


def test_a_workload_must_fit_the_memory_that_is_free(device, monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda _: 2**20)
    assert run(DENSE, device).failure.endswith("and may use 0.0 GiB")


def test_a_workload_too_slow_is_not_started(device):
    case = run({"seqs": [[1, 2**25, 2**25]], "heads": 1, "dim": 8, "dtype": "float16"}, device)
    assert case.failure.startswith("too large for the")
    assert not case.sound


def test_a_time_is_that_of_one_call(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    timers = [Timer([partial(spend, seconds)] * 3, "cpu") for seconds in (1e-4, 0.5)]
    assert median_microseconds(timers) == pytest.approx([100, 500_000])


@pytest.mark.gpu
def test_a_graph_leaves_out_the_host():
    counter = torch.zeros(1, device="cuda")

    def slow_on_the_host():
        time.sleep(0.002)
        return counter.add_(1)

    timers = [Timer([slow_on_the_host], "cuda", eager=eager) for eager in (False, True)]
    replayed, eager = median_microseconds(timers)
    assert replayed < 500 < 1500 < eager
