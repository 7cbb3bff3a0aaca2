"""pagewarp as a citizen of PyTorch: its operators, the compiler and autograd."""

import re
import subprocess
import sys

import pytest
import torch

import pagewarp
from pagewarp import flash_attn
from pagewarp._core import ops
from support.appends import Append, AppendCall
from support.cases import Call, Case
from support.memory import int32, randn, random_qkv, same_bits

DENSE = Case(((9, 40), (9, 40)), widths=(64, 32), queries="dense", keys="dense", causal=True)
PAGED = Case(((9, 40), (1, 25)), keys=16, spare=1, left_pad=2, batch_idx=True, sinks="float32")
NO_BACKWARD = "page_table .*no backward pass"


def without_nan(call):
    """PyTorch's checks compare inputs before and after a call, and NaN differs from itself."""
    for name in "qkv":
        call.arguments[name] = call.arguments[name].nan_to_num()
    return call


def test_the_public_names():
    """In a new interpreter, since a submodule that another test imports becomes a name too."""
    code = "import pagewarp; print(*(name for name in vars(pagewarp) if name[0] != '_'))"
    public = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    functions = {
        "append_kv",
        "attention",
        "find_prefixes",
        "grouped_mm",
        "interval_mask",
        "make_mask",
        "merge_states",
        "moe",
        "pack_experts",
        "plan",
        "select_keys",
        "sparse_attention",
    }
    assert public == functions | {"Mask", "PackedExperts", "flash_attn"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", pagewarp.__version__)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("case", [DENSE, PAGED], ids=["dense", "paged"])
def test_opcheck(device, case, return_lse):
    call = without_nan(Call(case, device))
    arguments = ops.arguments(**call.arguments, return_lse=return_lse)
    torch.library.opcheck(ops.attention, arguments)
    torch.library.opcheck(ops.attention_out, (*arguments, torch.zeros_like(call.run())))


def test_compile_a_serving_step(device):
    """K and V are halves of one tensor, which the compiler has to see written twice."""

    def step(append, q):
        pagewarp.append_kv(**append)
        caches, lengths = (append["k_cache"], append["v_cache"]), append["cache_seqlens"] + 3
        batch = {
            "seqused_k": lengths,
            "plan": pagewarp.plan(lengths, queries=3),
            "return_lse": True,
        }
        out, lse = pagewarp.attention(q, *caches, **batch)
        return pagewarp.merge_states([out, -out], [lse, lse - 1])

    case = Append(((0, 3), (0, 3)), tokens="dense", cache="dense", strides="halves", pairs=16)
    eager, compiled = AppendCall(case, device), AppendCall(case, device)
    q = randn(2, 3, 2, 64, device=device)
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(compiled.arguments, q)
    compiled.assert_appended()
    assert all(map(same_bits, results, step(eager.arguments, q)))


def test_compile(device):
    dense, paged = Call(DENSE, device), Call(PAGED, device)

    def step(dense, paged, out):
        flash = flash_attn.flash_attn_with_kvcache(dense["q"], dense["k"], dense["v"], causal=True)
        return flash, *pagewarp.attention(**paged, out=out, return_lse=True)

    guarded = paged.blank_out()
    results = torch.compile(step, fullgraph=True)(dense.arguments, paged.arguments, guarded.tensor)
    assert all(map(same_bits, results, (dense.run(), *paged.run(return_lse=True))))
    assert same_bits(guarded.tensor, results[1])
    guarded.assert_intact()


def test_one_compiled_graph_serves_other_lengths(device):
    compiled = torch.compile(
        lambda q, k, v: flash_attn.flash_attn_func(q, k, v, causal=True),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for stance, queries, keys in ("default", 9, 40), ("fail_on_recompile", 17, 133):
        qkv = random_qkv((3, queries, 4, 64), (3, keys, 2, 64), device)
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(*qkv), pagewarp.attention(*qkv, causal=True))


def test_one_compiled_graph_serves_other_maximum_lengths(device):
    compiled = torch.compile(
        flash_attn.flash_attn_varlen_func, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for stance, tokens in ("default", 9), ("fail_on_recompile", 17):
        qkv, offsets = random_qkv((tokens, 4, 64), (tokens, 2, 64), device), [0, 2, tokens]
        batch = {"cu_seqlens_q": int32(offsets, device), "cu_seqlens_k": int32(offsets, device)}
        with torch.compiler.set_stance(stance):
            out = compiled(*qkv, **batch, max_seqlen_q=tokens - 2, max_seqlen_k=tokens - 2)
        assert same_bits(out, pagewarp.attention(*qkv, **batch, max_seqlen_q=tokens - 2))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_forward_works_and_backward_raises(device, name, with_out):
    call = Call(PAGED, device)
    expected = call.run(return_lse=True)
    out = call.blank_out().tensor if with_out else None
    tracked = {name: call.arguments[name].clone().requires_grad_()}
    results = call.run(**tracked, out=out, return_lse=True)
    assert all(map(same_bits, results, expected))
    assert out is None or results[0] is out
    for result in results:
        with pytest.raises(NotImplementedError, match=NO_BACKWARD):
            result.sum().backward()
    with torch.no_grad():
        assert not call.run(**tracked).requires_grad


@pytest.mark.parametrize("with_out", [False, True])
def test_compiled_forward_works_and_backward_raises(device, with_out):
    def layer(q, k, v):
        out = torch.empty_like(q) if with_out else None
        return pagewarp.attention(q, k, v, page_table=table, out=out)

    q, k, v = random_qkv((1, 9, 4, 64), (1, 40, 2, 64), device)
    table = int32([[0]], device)
    expected = layer(q, k, v)
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(q.requires_grad_(), k, v)
    assert same_bits(out, expected)
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_result_that_the_loss_does_not_use_needs_no_backward(device, compiled):
    def layer(q, k, v):
        return q.square(), pagewarp.attention(q, k, v, page_table=table)

    q, k, v = random_qkv((1, 9, 4, 64), (1, 40, 2, 64), device)
    table = int32([[0]], device)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    run(q.requires_grad_(), k, v)[0].sum().backward()
    assert torch.equal(q.grad, 2 * q)


def test_autograd_notices_what_is_overwritten(device):
    q, k, v = random_qkv((1, 9, 2, 64), (1, 9, 2, 64), device)
    lse, empty = torch.zeros(1, 2, 9, device=device), int32([0], device)
    for write in [
        lambda x: pagewarp.attention(q, k, v, out=x),
        lambda x: pagewarp.attention(q, k, v, out=x, return_lse=True),
        lambda x: pagewarp.merge_states([q], [lse], out=x),
        lambda x: pagewarp.append_kv(q, q, k, x, cache_seqlens=empty),
        lambda x: flash_attn.flash_attn_with_kvcache(q, k, x, q, q, cache_seqlens=empty),
    ]:
        saved = torch.zeros_like(q)
        product = saved * torch.ones_like(saved, requires_grad=True)
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_inference_mode(device):
    with torch.inference_mode():
        Call(PAGED, device).check()


def test_meta_tensors():
    q, k, v = (x.to("meta") for x in random_qkv((2, 9, 4, 64), (2, 40, 2, 64), "cpu"))
    out, lse = pagewarp.attention(q, k, v[..., :32], return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 9, 4, 32), (2, 4, 9), torch.float32)
