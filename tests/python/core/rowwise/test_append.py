"""`pagewarp.append_kv` puts each token in its slot, and touches nothing else."""

import math
import re
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.appends import Append, AppendCall
from support.memory import GUARD, Guarded, int32, random_qkv, same_bits, small_integers

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)
EVEN = ((5, 3), (0, 3), (-1, 3), (30, 3))
CASES = {
    "pages": Append(spare=2),
    "pages-of-one": Append(cache=1, batch_idx=True, strides="gaps"),
    "odd-pages": Append(EVEN, 3, (8, 136), tokens="dense", cache=7, strides="head_major"),
    "dense": Append(EVEN, tokens="dense", cache="dense", strides="halves"),
    "dense-rows": Append(cache="dense", batch_idx=True, heads=1, strides="odd_units"),
    "decode": Append(((9, 1), (-1, 1), (15, 1), (16, 1)), 8, (128, 128)),
    "latent-width": Append(heads=1, widths=(576, 512)),
    "slots": Append(by="int64", spare=1, strides="halves"),
    "dense-slots": Append(EVEN, tokens="dense", by="int32", cache=3, strides="gaps"),
    "rotary": Append(pairs=32, spare=1),
    "rotary-interleaved": Append(EVEN, tokens="dense", pairs=32, interleaved=True),
    "rotary-partial": Append(pairs=24, float_tables=True, cache="dense", own_positions=True),
    "rotary-slots": Append(
        pairs=8, interleaved=True, float_tables=True, by="int64", strides="gaps"
    ),
    "rotary-dense-slots": Append(EVEN, tokens="dense", pairs=16, by="int32"),
    "rotary-24-of-96": Append(widths=(96, 96), pairs=12),
    "rotary-odd-pairs": Append(pairs=21, float_tables=True, by="int64", heads=1),
}


@pytest.mark.parametrize("name", CASES)
def test_layouts(device, dtype, name):
    call = AppendCall(CASES[name], device, dtype)
    call.check()
    call.run(validate=True)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("float_tables", [False, True])
def test_every_even_rotary_width(device, interleaved, float_tables):
    case = Append(widths=(48, 8), interleaved=interleaved, float_tables=float_tables)
    for pairs in range(1, 25):
        AppendCall(replace(case, pairs=pairs), device).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["rotary_cos", "rotary_sin"])
@pytest.mark.parametrize("margins", [(1, 7), (0, 3)], ids=["address", "stride"])
def test_rotary_tables_need_no_alignment(device, name, margins):
    call = AppendCall(Append(pairs=16, guard=0), device)
    wider = torch.nn.functional.pad(call.arguments[name], margins, value=math.nan)
    call.arguments[name] = wider.narrow(1, margins[0], 16)
    call.check()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "name",
    ["pages-of-one", "slots", "rotary", "rotary-slots", "rotary-24-of-96", "rotary-odd-pairs"],
)
def test_unguarded(device, name):
    AppendCall(replace(CASES[name], guard=0), device).check()


def test_rows_that_pad_a_graph(device):
    call = AppendCall(Append(((5, 1), (0, 1), (-1, 1), (INT_MIN, 1)), tokens="dense"), device)
    assert (call.arguments["page_table"][2:] == -1).all()
    call.run(validate=True)
    call.assert_appended()


def test_nothing_to_append(device):
    call = AppendCall(Append(((5, 0), (16, 0)), pairs=8), device)
    call.run(validate=True)
    no_rows = {"cache_seqlens": int32([], device), "cu_seqlens": int32([0], device)}
    padding = {name: call.arguments[f"{name}_cache"][0].nan_to_num() for name in "kv"}
    call.run(**no_rows, **padding, validate=True)
    call.assert_unwritten()


@pytest.mark.parametrize("by_slot", [False, True])
def test_offsets_beyond_32_bits(device, by_slot):
    """Page 65536 starts at element 2^31. Only two pages of the 4 GiB pool are ever touched."""
    stride, far = 32768, 65536
    pool = torch.empty((far + 1) * stride, dtype=torch.bfloat16, device=device)
    caches = pool.as_strided((2, far + 1, 16, 2, 64), (stride // 2, stride, 128, 64, 1))
    caches[:, 0] = 0
    _, k, v = random_qkv((1,), (1, 16, 2, 64), device)
    if by_slot:
        place = {"slot_mapping": torch.arange(16, device=device)[None] + far * 16}
    else:
        place = {"page_table": int32([[far]], device), "cache_seqlens": int32([0], device)}
    pagewarp.append_kv(k, v, *caches, **place)
    assert same_bits(caches[:, far], torch.cat([k, v]))
    assert not caches[:, 0].any()


@pytest.mark.parametrize("packed", [False, True])
def test_more_sequences_than_a_grid_axis_holds(device, packed):
    batch = 65536 + 1
    k, v = small_integers(2, 257, 1, 2, 64, device=device)[:, torch.arange(batch) % 257]
    caches = torch.zeros(2, batch, 2, 2, 64, dtype=k.dtype, device=device)
    entries = torch.arange(batch, device=device)
    place = {"cache_seqlens": (entries % 2).int()}
    if packed:  # After one token of padding, so that every token has to search for its sequence.
        place["cu_seqlens"] = int32(torch.arange(1, batch + 2), device)
    new = [torch.cat([x[:1, 0], x[:, 0]]) if packed else x for x in (k, v)]
    pagewarp.append_kv(*new, *caches, **place)
    assert torch.equal(caches[:, entries, entries % 2], torch.stack([k, v])[:, :, 0])
    assert not caches[:, entries, 1 - entries % 2].any()


@pytest.mark.parametrize("paged", [False, True])
def test_append_past_capacity(device, paged, monkeypatch):
    monkeypatch.delenv("PAGEWARP_VALIDATE", raising=False)
    caches = [Guarded((1, 16, 2, 64), device) for _ in "kv"]
    arguments = *random_qkv((1,), (1, 1, 2, 64), device)[1:], *(cache.tensor for cache in caches)
    table = int32([[0, 0]], device)[:, :1] if paged else None
    place = {"cache_seqlens": int32([16], device), "page_table": table}
    with pytest.raises(ValueError, match=r"^cache_seqlens\[0\] is 16 with 1 .*at most 16"):
        pagewarp.append_kv(*arguments, **place, validate=True)
    if device == "cuda":
        pagewarp.append_kv(*arguments, **place)
    for cache in caches:
        assert cache.tensor.isnan().all()
        cache.assert_intact()


# Tokens 0 and 1 are the first sequence's, 2 to 4 the second's, and 5 the third's.
FEW = Append(((5, 2), (15, 3), (0, 1)))
SECOND = (2, 3, 4)
# The case, the argument, the entry to spoil, values that are all wrong there, and the tokens lost.
FAULTS = [
    (FEW, "page_table", (1, 1), [1000, -1, INT_MAX, INT_MIN], (3, 4)),
    (FEW, "cache_seqlens", (1,), [32, INT_MAX], SECOND),
    (replace(FEW, cache="dense"), "cache_seqlens", (1,), [18, INT_MAX], SECOND),
    (replace(FEW, batch_idx=True), "cache_batch_idx", (1,), [4, -1, INT_MAX], SECOND),
    (replace(FEW, batch_idx=True, cache="dense"), "cache_batch_idx", (1,), [4, INT_MIN], SECOND),
    (replace(FEW, by="int32"), "slot_mapping", (3,), [96, -2, INT_MAX, INT_MIN], (3,)),
    (replace(FEW, by="int64", strides="gaps"), "slot_mapping", (5,), [2**32, -(2**63)], (5,)),
    (replace(FEW, by="int64", pairs=8), "rotary_positions", (5,), [32, -1, 2**32], (5,)),
    (FEW, "cu_seqlens", (0,), [-5, INT_MIN], ()),
    (FEW, "cu_seqlens", (3,), [7, INT_MAX], ()),
    (FEW, "cu_seqlens", (3,), [4, INT_MIN], (5,)),
]
each_fault = pytest.mark.parametrize(
    ("case", "name", "entry", "values", "lost"), FAULTS, ids=[fault[1] for fault in FAULTS]
)


@each_fault
def test_validation_names_the_entry(device, case, name, entry, values, lost):
    call = AppendCall(case, device)
    for value in values:
        call.arguments[name][entry] = value
        with pytest.raises(ValueError, match=re.escape(f"{name}{list(entry)} is {value}")):
            call.run(validate=device == "cuda")  # The CPU validates without being asked.
    call.assert_unwritten()


def test_the_environment_turns_validation_on(device, monkeypatch):
    monkeypatch.setenv("PAGEWARP_VALIDATE", "1")
    call = AppendCall(replace(FEW, pairs=8), device)
    short = {name: call.arguments[name][:17] for name in ("rotary_cos", "rotary_sin")}
    with pytest.raises(ValueError, match=r"^cache_seqlens\[1\] is 15, .* key at position 17"):
        call.run(**short)
    call.assert_unwritten()


@pytest.mark.gpu
@pytest.mark.parametrize("guard", [GUARD, pytest.param(0, marks=pytest.mark.memcheck)])
@each_fault
def test_without_validation_the_gpu_skips_the_token(
    guard, case, name, entry, values, lost, monkeypatch
):
    monkeypatch.delenv("PAGEWARP_VALIDATE", raising=False)
    call = AppendCall(replace(case, guard=guard), "cuda")
    for value in values:
        call.arguments[name][entry] = value
        call.run()
    call.assert_appended(without=lost)


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    call = AppendCall(CASES["rotary"], "cuda")
    lengths = call.arguments["cache_seqlens"]
    real = lengths.clone()
    lengths.fill_(-1)
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call.run()
    graph.replay()
    call.assert_unwritten()
    lengths.copy_(real)
    graph.replay()
    call.assert_appended()


FULL = Append(pairs=16, batch_idx=True, own_positions=True)
TENSORS = [
    "k", "v", "k_cache", "v_cache", "cache_seqlens", "cu_seqlens", "page_table", "cache_batch_idx",
    "rotary_cos", "rotary_sin", "rotary_positions",
]  # fmt: skip


def assert_refused(call, name, **changes):
    with pytest.raises(ValueError, match=rf"^{name}\b.*expected"):
        call.run(**changes)
    call.assert_unwritten()


@pytest.mark.parametrize("name", TENSORS)
def test_wrong_tensors(device, name):
    call = AppendCall(FULL, device)
    right = call.arguments[name]
    wrongs = [right.double(), right[None, None], right.new_zeros(())]
    if name != "k":
        wrongs += [right.half(), *(right.to(other) for other in {"meta", "cpu"} - {device})]
    if name in (
        "v",
        "v_cache",
        "cache_seqlens",
        "cache_batch_idx",
        "rotary_sin",
        "rotary_positions",
    ):
        wrongs.append(right[:-1])
    if right.is_floating_point():
        roomy = right.new_zeros(*right.shape[:-1], 2 * right.shape[-1])
        wrongs.append(roomy[..., ::2])
        if not name.startswith("rotary"):
            wrongs.append(roomy[..., 1 : right.shape[-1] + 1])
    for wrong in wrongs:
        assert_refused(call, name, **{name: wrong})


def test_arguments_that_do_not_go_together(device):
    call = AppendCall(FULL, device)
    for name in "cache_seqlens", "cu_seqlens", "rotary_cos", "rotary_sin":
        assert_refused(call, name, **{name: None})
    assert_refused(call, "cache_seqlens", slot_mapping=call.arguments["rotary_positions"])
    assert_refused(call, "k_cache", page_table=None, cache_batch_idx=None)
    assert_refused(call, "page_table", page_table=int32([[0]], device), cache_batch_idx=None)
    assert_refused(call, "k_cache", k_cache=call.caches[0][:1].expand_as(call.caches[0]))
    for pairs in 0, 33:
        table = torch.ones(64, pairs, device=device)
        assert_refused(call, "rotary_cos", rotary_cos=table, rotary_sin=table)
    assert_refused(
        AppendCall(CASES["rotary-slots"], device), "rotary_positions", rotary_positions=None
    )


def test_limits(device):
    call = AppendCall(CASES["dense"], device)
    for shape in (2**22 + 1, 1), (1, 2**28 + 1), (2**15, 2**15), (1, 2**32 + 1):
        new = {name: call.arguments[name][0, 0].expand(*shape, -1, -1) for name in "kv"}
        assert_refused(call, "k", **new)


def test_gradients_are_refused(device):
    call = AppendCall(FEW, device)
    tracked = call.arguments["v"].clone().requires_grad_()
    with pytest.raises(NotImplementedError, match=r"^pagewarp\.append_kv has no backward pass"):
        call.run(v=tracked)
    call.assert_unwritten()
    with torch.no_grad():
        call.run(v=tracked)
    call.assert_appended()


def test_a_nan_is_copied_bit_for_bit(device):
    call = AppendCall(FEW, device)
    call.arguments["v"].fill_(math.nan).view(torch.int16).add_(5)
    call.check()
