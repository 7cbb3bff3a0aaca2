"""A paged cache whose width is no multiple of 8 is read and written where it lies."""

from dataclasses import replace

import pytest
import torch

import pagewarp
from support.appends import assert_rounded, rotary_tables, rotated
from support.cases import Call, Case
from support.flex_cases import COMPANY, FEATURES, RAGGED, each_kernel, each_width
from support.memory import FP8, Guarded, int32, randn, same_bits

PAGED = Case(RAGGED, widths=(59, 35), keys=16, spare=1)
LONG = ((600, 1100),) * 3


def padded(tensor):
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % 8))


class OddCall(Call):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.arguments["q"] = padded(self.arguments["q"])

    def blank_out(self):
        return self.blank(*self.arguments["q"].shape[:-1], -(-self.case.widths[1] // 8) * 8)

    def check_results(self, out, lse):
        assert not out[..., self.case.widths[1] :].any()
        super().check_results(out[..., : self.case.widths[1]], lse)


@each_width([(1, 1), (59, 59), (100, 100), (111, 64), (64, 3), (130, 255), (511, 257)])
def test_widths(device, dtype, widths):
    OddCall(replace(PAGED, widths=widths, causal=True), device, dtype).check()


CASES = {
    **{name: options for name, options in COMPANY.items() if name != "dense"},
    **FEATURES,
    **{f"page-{size}": {"keys": size} for size in (1, 7, 256)},
    "gaps": {"strides": "gaps", "batch_idx": True},
    "halves": {"strides": "halves"},
    "decode": {"lengths": ((1, 5000), (1, 0), (1, 129)), "queries": "dense", "spare": 0},
    # Several blocks at a tile's left edge are partly hidden.
    "long-window": {"lengths": LONG, "window": (350, 200)},
    "long-sliding": {"lengths": LONG, "window": (400, -1), "causal": True},
    "long-chunk": {"lengths": LONG, "chunk": 650},
    "splits": {"lengths": ((90, 9000), (60, 60))},
    "would-be-tall": {"lengths": ((700, 700),), "sm_margin": 129, **FEATURES["intervals"]},
    "batch-invariant": {"batch_invariant": True, "lengths": ((1, 3000), (200, 700))},
}


@pytest.mark.parametrize("name", CASES)
def test_options(device, name):
    OddCall(replace(PAGED, **CASES[name]), device).check()


@pytest.mark.memcheck
@each_kernel([(59, 35), (111, 111)])
def test_unguarded(backend, widths):
    OddCall(replace(PAGED, widths=widths, guard=0), backend).check()


@pytest.mark.gpu
def test_pages_outside_the_pool_are_not_followed():
    call = OddCall(PAGED, "cuda")
    table = call.arguments["page_table"]
    for page in -1, len(call.arguments["k"]), 2**31 - 1:
        assert not call.run(page_table=torch.full_like(table, page)).any()


def test_the_compiler_knows_the_width_of_the_result(device):
    call = OddCall(PAGED, device)
    compiled = torch.compile(lambda: call.run().flatten(-2), fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(), call.run().flatten(-2))


@pytest.mark.parametrize("interleaved", [False, True])
def test_an_append_writes_only_the_true_columns(device, dtype, interleaved):
    tokens = [randn(2, 3, 2, width, device=device, dtype=dtype, seed=width) for width in (59, 35)]
    pools = [Guarded((4, 4, 2, x.shape[-1]), device, dtype) for x in tokens]
    cos, sin = rotary_tables(8, 29, device, dtype)
    pagewarp.append_kv(
        *map(padded, tokens), *(pool.tensor for pool in pools),
        cache_seqlens=int32([2, 0], device), page_table=int32([[3, 1], [0, -1]], device),
        rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved,
    )  # fmt: skip

    k, v = (x.flatten(0, 1) for x in tokens)
    exact = rotated(k, [2, 3, 4, 0, 1, 2], cos, sin, interleaved), v.double()
    for pool, rows in zip(pools, exact, strict=True):
        expected = rows.new_full((16, *rows.shape[1:]), torch.nan)
        expected[[14, 15, 4, 0, 1, 2]] = rows
        assert_rounded(pool.tensor.flatten(0, 1), expected)
        pool.assert_intact()


def test_refusals():
    call = OddCall(replace(PAGED, lengths=((2, 9),), spare=0, queries="dense"), "cpu")
    q, k, v = (call.arguments[name] for name in "qkv")
    for name, changes in [
        ("q", {"q": q[..., :59]}),
        ("k", {"k": k[..., :56]}),
        ("k", {"k": k.to(FP8), "v": v.to(FP8)}),
        ("k", {"k": k[:1], "v": v[:1], "page_table": None}),
        ("k", {"qv": q[..., :40]}),
        ("k", {"tree_mask": torch.ones(1, 2, dtype=torch.int64)}),
        ("k", {"block_indices": int32([[[[0]], [[0]]]], "cpu"), "block_size": 16}),
        ("out", {"out": q[..., :35].clone()}),
    ]:
        with pytest.raises(ValueError, match=rf"^{name} has"):
            call.run(**changes)

    new = randn(1, 1, 2, 64, device="cpu"), randn(1, 1, 2, 40, device="cpu"), k, v
    place = {"cache_seqlens": int32([0], "cpu"), "page_table": call.arguments["page_table"]}
    cos, sin = rotary_tables(8, 30, "cpu", torch.bfloat16)
    with pytest.raises(ValueError, match=r"^rotary_cos has 30 pairs; expected 1 to 29"):
        pagewarp.append_kv(*new, **place, rotary_cos=cos, rotary_sin=sin)
    with pytest.raises(ValueError, match=r"^k_cache has"):
        pagewarp.append_kv(*new, slot_mapping=int32([[0]], "cpu"))
