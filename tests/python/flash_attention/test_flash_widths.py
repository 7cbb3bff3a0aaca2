"""What `pagewarp.flash_attn` adapts for the kernels: odd head dimensions, and rotary in FP8."""

import pytest
import torch

import pagewarp
from pagewarp.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support.appends import rotary_tables, rotated
from support.memory import FP8, int32, randn, same_bits
from support.reference import as_rows, attend_plainly, expect_dense, visible


def draw(device, width, value_width, queries=19, keys=70):
    shapes = (queries, 4, width), (keys, 2, width), (keys, 2, value_width)
    return [randn(2, *shape, device=device, seed=n) for n, shape in enumerate(shapes)]


def packed(q, k, v, **options):
    offsets = [int32([0, x.shape[1], 2 * x.shape[1]], q.device) for x in (q, k)]
    out = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, **options)
    return out.view(*q.shape[:-1], -1)


def plainly(q, k, v, causal):
    options = visible(q.shape[1], k.shape[1], q.device, causal=causal), q.shape[-1] ** -0.5, 0, None
    return torch.stack([attend_plainly(*x, *options)[0] for x in zip(q, k, v, strict=True)])


@pytest.mark.parametrize("widths", [(59, 59), (111, 64), (64, 3), (1, 1), (64, 256)], ids=str)
@pytest.mark.parametrize("function", [flash_attn_func, packed])
def test_results_and_gradients(device, function, widths):
    qkv = draw(device, *widths)
    out = function(*qkv, causal=True)
    assert out.is_contiguous()
    expect_dense(*qkv, causal=True).check(out.flatten(0, 1))

    def gradients(attend, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in qkv]
        grad_out = randn(*out.shape, device=device, seed=5).to(dtype)
        return torch.autograd.grad(attend(*leaves, causal=True), leaves, grad_out)

    runs = (function, out.dtype), (plainly, out.dtype), (plainly, torch.float64)
    for ours, plain, exact in zip(*(gradients(*run) for run in runs), strict=True):
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


def test_out_the_lse_and_the_compiler(device):
    qkv = draw(device, 59, 35)
    out = qkv[0].new_empty(2, 19, 4, 35)
    results = flash_attn_func(*qkv, softmax_scale=0.2, out=out, return_attn_probs=True)
    assert results[0] is out
    expect_dense(*qkv, scale=0.2).check(*as_rows(*results))
    for function in flash_attn_func, flash_attn_with_kvcache:
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert same_bits(compiled(*qkv), function(*qkv))


def test_the_default_scale_counts_qv(device):
    q, k, v = draw(device, 27, 100)
    qv = randn(2, 19, 4, 100, device=device, seed=4)
    expected = expect_dense(torch.cat([q, qv], -1), torch.cat([k, v], -1), v)
    expected.check(flash_attn_func(q, k, v, qv=qv).flatten(0, 1))


def test_fp8_is_padded_to_16(device):
    q, k, v = draw(device, 40, 24)
    k, v, half = k.to(FP8), v.to(FP8), torch.full((2, 2), 0.5, device=device)
    out = flash_attn_func(q, k, v, v_descale=half)
    expect_dense(q, k.bfloat16(), v.bfloat16() / 2).check(out.flatten(0, 1))


@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_is_appended_to_in_place(device, paged):
    q, *caches = draw(device, 59, 35, queries=3, keys=20)
    _, k, v = draw(device, 59, 35, keys=3)
    cos, sin = rotary_tables(20, 16, device, torch.bfloat16)

    def turned(x):
        return rotated(x.flatten(0, 1), [9, 10, 11] * 2, cos, sin, True).to(x.dtype).view(x.shape)

    after = [cache.clone() for cache in caches]
    after[0][:, 9:12], after[1][:, 9:12] = turned(k), v
    pools = [x.view(4, 10, *x.shape[2:]) for x in caches] if paged else caches
    table = int32([[0, 1], [2, 3]], device) if paged else None
    out = flash_attn_with_kvcache(q, *pools, k, v, None, cos, sin, 9, page_table=table, causal=True)
    assert all(map(same_bits, caches, after))
    expect_dense(turned(q), *(x[:, :12] for x in after), causal=True).check(out.flatten(0, 1))


@pytest.mark.parametrize("widths", [(59, 59), (64, 3), (111, 64)], ids=str)
def test_a_pool_of_pages_is_never_copied(device, widths):
    q, *rows = draw(device, *widths)
    # A copy of these would take terabytes.
    pools = [x[:1].expand(2**30, *x.shape[1:]) for x in rows]
    table, offsets = int32([[7], [2**30 - 1]], device), int32([0, 19, 38], device)
    expected = expect_dense(q, *(x[:2] for x in pools), causal=True)
    out = flash_attn_with_kvcache(q, *pools, page_table=table, causal=True)
    expected.check(out.flatten(0, 1))
    options = {"block_table": table, "seqused_k": int32([70, 70], device), "causal": True}
    expected.check(flash_attn_varlen_func(q.flatten(0, 1), *pools, offsets, **options))


def test_an_odd_pool_is_refused_where_no_kernel_reads_it():
    q, k, v = draw("cpu", 59, 35, queries=3)
    right = {"q": q, "k_cache": k, "v_cache": v, "page_table": int32([[0], [1]], "cpu")}
    for changes in [
        {"k_cache": k.to(FP8), "v_cache": v.to(FP8)},
        {"qv": q[..., :35]},
        {"tree_mask": torch.ones(2, 3, dtype=torch.int64)},
    ]:
        with pytest.raises(ValueError, match=r"^k_cache has head dimension 59"):
            flash_attn_with_kvcache(**right | changes)


@pytest.mark.parametrize("table", [None, int32([[0], [1]], "cpu")], ids=["dense", "paged"])
def test_padding_hides_no_mistake(table):
    q, k_cache, v_cache = draw("cpu", 59, 35, queries=3, keys=20)
    _, k, v = draw("cpu", 59, 35, keys=3)
    right = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": 9}
    before = k_cache.clone(), v_cache.clone()
    cos, sin = rotary_tables(20, 32, "cpu", torch.bfloat16)
    for name, changes in [
        ("q", {"q": q[..., :58]}),
        ("k", {"k": k[..., :58]}),
        ("v", {"v": v[..., :34]}),
        ("qv", {"qv": q[..., :34]}),
        ("out", {"out": q[..., :40].clone()}),
        ("rotary_cos", {"rotary_cos": cos, "rotary_sin": sin}),
        ("q", {"q": torch.nn.functional.pad(q, (0, 5))}),
    ]:
        with pytest.raises(ValueError, match=rf"^{name} has"):
            flash_attn_with_kvcache(**right | changes, page_table=table)
    assert all(map(same_bits, (k_cache, v_cache), before))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("is_packed", "causal"), [(False, True), (True, True), (True, False)])
def test_fp8_tokens_are_rotated(device, is_packed, causal, interleaved):
    q, k, v = (x.to(FP8) for x in draw(device, 64, 64, queries=3, keys=3))
    caches = [x.to(FP8) for x in draw(device, 64, 64, keys=40)[1:]]
    twins = [cache.clone() for cache in caches]
    cos, sin = (x.to(FP8) for x in rotary_tables(40, 16, device, torch.bfloat16))
    used, added, offsets = int32([30, 7], device), int32([3, 3], device), None
    at = query_at = [30, 31, 32, 7, 8, 9]
    if is_packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        added, offsets, at = int32([2, 4], device), int32([0, 2, 6], device), [30, 31, 7, 8, 9, 10]
        query_at = at if causal else [30, 30, 7, 7, 7, 7]
    options = {"causal": causal, "cu_seqlens_q": offsets}
    options |= {f"{x}_descale": torch.full((2, 2), 0.7, device=device) for x in "qkv"}

    def turned(x, places):
        rows = x.bfloat16().flatten(0, -3)
        exact = rotated(rows, places, cos.bfloat16(), sin.bfloat16(), interleaved)
        return exact.bfloat16().view(x.shape)

    out = flash_attn_with_kvcache(
        q, *caches, k, v, None, cos, sin, used, cu_seqlens_k_new=offsets,
        rotary_interleaved=interleaved, **options,
    )  # fmt: skip
    pagewarp.append_kv(turned(k, at).to(FP8), v, *twins, cache_seqlens=used, cu_seqlens=offsets)
    assert all(map(same_bits, caches, twins))
    expected = pagewarp.attention(turned(q, query_at), *twins, seqused_k=used + added, **options)
    assert same_bits(out, expected)


def test_fp8_rotary_is_refused_by_name():
    q, k, v = (x.to(FP8) for x in draw("cpu", 64, 64, queries=3, keys=3))
    cos, sin = rotary_tables(40, 16, "cpu", torch.bfloat16)
    right = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": 0}
    for name, value in [
        ("rotary_sin", None),
        ("rotary_cos", cos.repeat(1, 3)),
        ("cache_seqlens", None),
        ("rotary_seqlens", int32([0], "cpu")),
        ("k", k[0]),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            flash_attn_with_kvcache(q, k.clone(), v.clone(), **right | {name: value})
