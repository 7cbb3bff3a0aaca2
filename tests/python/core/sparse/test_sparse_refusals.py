"""A wrong call is refused by the argument's name, and writes nothing."""

import math
import re

import pytest
import torch

from support.cases import Call, Case
from support.memory import FP8, int32
from support.model_cases import DECODE, case_of
from support.selections import Selection
from support.sparse_cases import Keys, SparseCall


def assert_refused(call, start, **changes):
    """A change that is a function is applied to the argument."""
    out = torch.ones_like(call.run())
    given = call.arguments | {"out": out}
    given |= {name: x(given.get(name)) if callable(x) else x for name, x in changes.items()}
    given |= {name: x.to(out.device) for name, x in changes.items() if torch.is_tensor(x)}
    with pytest.raises(ValueError, match=f"^{re.escape(start)}.*expected"):
        call.run(**given)
    assert (out == 1).all()


def shifted(tensor):
    """The same layout, one element on."""
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + 1)


def with_strides(*strides):
    return lambda tensor: tensor.new_empty_strided(tensor.shape, strides)


def of_width(width):
    return lambda tensor: tensor.new_zeros(*tensor.shape[:-1], width)


def each(*cases):
    return pytest.mark.parametrize(("start", "changes"), cases, ids=[start for start, _ in cases])


@each(
    ("q has rank 4", {"q": lambda q: q[None]}),
    ("q has dtype float16", {"q": torch.Tensor.half}),
    ("q has head dimension 256", {"q": of_width(256)}),
    ("q has head dimension 64", {"q": of_width(64)}),
    ("q has head dimension 576", {"qv": torch.zeros(2, 16, 512).bfloat16()}),
    ("q has 0 heads", {"q": lambda q: q[:, :0]}),
    ("q starts at address", {"q": shifted}),
    ("qv has shape [2, 8, 512]", {"q": of_width(64), "qv": torch.zeros(2, 8, 512).bfloat16()}),
    ("qv has dtype float32", {"q": of_width(64), "qv": torch.zeros(2, 16, 512)}),
    ("cache has rank 4", {"cache": lambda cache: cache[:, :, None]}),
    ("cache has dtype float32", {"cache": torch.Tensor.float}),
    ("cache has dtype float8_e4m3 and no cache_format", {"cache": lambda cache: cache.to(FP8)}),
    ("cache has dtype bfloat16", {"cache_format": "ds-v3.2"}),
    ("cache has keys of width 512", {"cache": of_width(512)}),
    ("cache has stride 580 on axis 1", {"cache": with_strides(64 * 580, 580, 1)}),
    ("cache is on meta", {"cache": lambda cache: cache.to("meta")}),
    ("cache_format is 'fp8'", {"cache_format": "fp8"}),
    ("cache_format is ds-v4, but the queries are 576 wide", {"cache_format": "ds-v4"}),
    ("slots has dtype int64", {"slots": torch.Tensor.long}),
    ("slots has rank 3", {"slots": lambda slots: slots[:, None]}),
    ("slots has shape [1, 200]", {"slots": lambda slots: slots[:1]}),
    ("slots has stride 2", {"slots": lambda slots: slots[:, ::2]}),
    ("slots has 32769 entries in a row", {"slots": of_width(32769)}),
    ("counts has shape [1]", {"counts": int32([1], "cpu")}),
    ("counts has dtype int64", {"counts": torch.tensor([1, 1])}),
    ("extra_cache is absent", {"extra_slots": int32([[0], [0]], "cpu")}),
    ("extra_cache is absent", {"extra_counts": int32([0, 0], "cpu")}),
    ("extra_slots is absent", {"extra_cache": torch.zeros(1, 1, 576).bfloat16()}),
    ("sinks has shape [8]", {"sinks": torch.zeros(8)}),
    ("sinks has dtype float16", {"sinks": torch.zeros(16).half()}),
    ("scale is nan", {"scale": math.nan}),
    ("sm_margin is -1", {"sm_margin": -1}),
    ("out has shape [2, 16, 576]", {"out": of_width(576)}),
    ("out has dtype float32", {"out": torch.Tensor.float}),
    ("out has shape [2, 16, 512] and strides", {"out": lambda out: out[:1].expand_as(out)}),
)
def test_sparse_attention(device, start, changes):
    assert_refused(SparseCall(device, Keys((5, 9))), start, **changes)


@pytest.mark.parametrize("name", ["cache", "extra_cache"])
@pytest.mark.parametrize(("form", "size"), [("ds-v3.2", 656), ("ds-v4", 584)])
def test_records(device, name, form, size):
    call = SparseCall(device, Keys((5, 9)), Keys((1, 2)), form=form, width=512)
    for wrong in {132, 528, 576, 584, 656} - {size}:
        assert_refused(call, f"{name} has records of {wrong} bytes", **{name: of_width(wrong)})
    for start, change in [
        ("starts at address", shifted),
        (f"has stride {64 * size + 8} on axis 0", with_strides(64 * size + 8, size, 1)),
        (f"has stride {size + 8} on axis 1", with_strides(2**16, size + 8, 1)),
    ]:
        assert_refused(call, f"{name} {start}", **{name: change})


def test_records_need_their_format(device):
    call = SparseCall(device, Keys((5, 9)), form="ds-v3.2")
    assert_refused(call, "cache has dtype uint8 and no cache_format", cache_format=None)


@each(
    ("q has dtype bfloat16", {"q": torch.Tensor.bfloat16}),
    ("q has rank 3", {"cu_seqlens_q": None}),
    ("q has head dimension 64", {"q": of_width(64)}),
    ("q has 257 heads", {"q": lambda q: q.new_zeros(3, 257, 128)}),
    ("weights has shape [3, 8]", {"weights": of_width(8)}),
    ("weights has dtype bfloat16", {"weights": torch.Tensor.bfloat16}),
    ("weights has stride 3", {"weights": with_strides(1, 3)}),
    ("cache has records of 128 bytes", {"cache": of_width(128)}),
    ("cache has rank 4", {"cache": lambda cache: cache[:, :, None]}),
    ("cache has 6 keys in a page", {"cache": lambda cache: cache[:, :6]}),
    ("cache has stride 144 on axis 1", {"cache": with_strides(64 * 144, 144, 1)}),
    ("cache has 2147483648 slots", {"cache": lambda cache: cache[:1].expand(2**25, -1, -1)}),
    ("top is 0", {"top": 0}),
    ("top is 8193", {"top": 8193}),
    ("top is 2147483647", {"top": 2**32 + 8}),
    ("page_table has 1 rows", {"page_table": lambda table: table[:1]}),
    ("page_table has dtype int64", {"page_table": torch.Tensor.long}),
    ("seqused_k and row_lengths are both absent", {"seqused_k": None}),
    ("seqused_k and row_lengths are both given", {"row_lengths": int32([1, 1, 1], "cpu")}),
    ("seqused_k has shape [3]", {"seqused_k": of_width(3)}),
    ("row_lengths has shape [2]", {"seqused_k": None, "row_lengths": int32([1, 1], "cpu")}),
    ("sm_margin is -1", {"sm_margin": -1}),
    ("out has shape [3, 9]", {"out": of_width(9)}),
    ("out has dtype int64", {"out": torch.Tensor.long}),
    ("out has shape [3, 8] and strides", {"out": lambda out: out[:1].expand_as(out)}),
    # What only validation can see.
    ("cu_seqlens_q[2] is 1", {"cu_seqlens_q": int32([0, 2, 1], "cpu")}),
    ("cu_seqlens_q[2] is 4", {"cu_seqlens_q": int32([0, 2, 4], "cpu")}),
    ("seqused_k[1] is 193", {"seqused_k": int32([70, 193], "cpu")}),
    ("page_table[1, 1] is -1", {"seqused_k": int32([70, 65], "cpu")}),
    ("page_table[0, 0] is 5", {"page_table": lambda table: torch.full_like(table, 5)}),
    ("row_lengths[2] is 193", {"seqused_k": None, "row_lengths": int32([1, 1, 193], "cpu")}),
    ("page_table[0, 2] is -1", {"seqused_k": None, "row_lengths": int32([129, 1, 1], "cpu")}),
)
def test_select_keys(device, start, changes):
    assert_refused(Selection(device, ((2, 70), (1, 5)), 8), start, **changes, validate=True)


@each(
    ("block_size is 0", {"block_size": 0}),
    ("block_size is -8", {"block_size": -8}),
    ("block_size is 4294967304", {"block_size": 2**32 + 8}),
    ("block_size is 8 with no block_indices", {"block_indices": None}),
    ("block_indices has dtype int64", {"block_indices": torch.Tensor.long}),
    ("block_indices has rank 2", {"block_indices": lambda lists: lists[:, 0]}),
    ("block_indices has shape [4, 2, 3]", {"block_indices": lambda lists: lists[1:]}),
    ("block_indices has shape [5, 4, 3]", {"block_indices": lambda lists: lists.repeat(1, 2, 1)}),
    ("block_indices has stride 2", {"block_indices": lambda lists: lists[..., ::2]}),
    (
        "block_indices has 16777216 entries",
        {
            "block_indices": lambda lists: of_width(2**24)(lists[:1, :1]).expand(5, 2, -1),
            "block_size": 32,
        },
    ),
    ("block_indices is given with tree_mask", {"tree_mask": torch.full((5,), -1)}),
    ("block_indices is given with shared_prefix_len", {"shared_prefix_len": 16}),
)
def test_block_indices(device, start, changes):
    assert_refused(Call(Case(((5, 40),), keys=16, blocks=(8, 2, 3)), device), start, **changes)


@pytest.mark.gpu
def test_what_only_the_cpu_takes():
    assert_refused(SparseCall("cuda", Keys((5, 9))), "q has dtype float32", q=torch.Tensor.float)
    for start, case in [
        ("latent attention", case_of("latent", DECODE, blocks=(8, 1, 20))),
        ("head dimension 264", Case(DECODE, widths=(64, 264), blocks=(8, 1, 20))),
    ]:
        with pytest.raises(ValueError, match=f"^block_indices is given with {start} on a GPU"):
            Call(case, "cuda").run()
