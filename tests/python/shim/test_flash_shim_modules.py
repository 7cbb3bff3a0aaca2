"""The modules that the shim offers under FlashAttention's names."""

import inspect
from importlib.metadata import distributions

import pytest
import torch

import pagewarp

# By these paths they shadow nothing, so the other tests of this process see no FlashAttention.
from pagewarp._shim import FOLDER
from pagewarp._shim import flash_attn as two
from pagewarp._shim import flash_attn_interface as three
from pagewarp._shim.flash_attn import bert_padding, flash_attn_interface
from pagewarp._shim.flash_attn.layers.rotary import apply_rotary_emb
from pagewarp._shim.flash_attn.ops.triton.rotary import apply_rotary
from support.appends import rotary_tables, rotated
from support.memory import int32, randn, random_qkv, same_bits

# FlashAttention-2's order: dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes.
OPTIONS = 0.0, 0.2, True, (5, 0), 9.0, None
NATIVE = {"scale": 0.2, "causal": True, "window": (5, 0), "softcap": 9.0, "return_lse": True}


def forms(qkv):
    """FlashAttention-2's six functions, each with its arguments before the options."""
    flat, offsets = qkv.flatten(0, 1), int32([0, 12, 24], qkv.device)
    batch = offsets, offsets, 12, 12
    return [
        (two.flash_attn_func, qkv.unbind(2)),
        (two.flash_attn_qkvpacked_func, [qkv]),
        (two.flash_attn_kvpacked_func, [qkv[:, :, 0], qkv[:, :, 1:]]),
        (two.flash_attn_varlen_func, [*flat.unbind(1), *batch]),
        (two.flash_attn_varlen_qkvpacked_func, [flat, offsets, 12]),
        (two.flash_attn_varlen_kvpacked_func, [flat[:, 0], flat[:, 1:], *batch]),
    ]


def test_flash_attention_2s_forms(device):
    qkv = randn(2, 12, 3, 2, 64, device=device).requires_grad_()
    expected, _ = pagewarp.attention(*qkv.unbind(2), **NATIVE, deterministic=True)
    (gradient,) = torch.autograd.grad(expected.square().sum(), qkv)
    for function, arguments in forms(qkv):
        out, lse, mask = function(*arguments, *OPTIONS, True, True)
        assert same_bits(function(*arguments, *OPTIONS), out)
        assert (lse.shape[-2:], mask.numel()) == ((2, out.shape[-3]), 0)
        torch.testing.assert_close(out.view(expected.shape), expected)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), qkv)[0], gradient)


def test_dropout_and_alibi_in_every_form(device):
    qkv, slopes = randn(2, 12, 3, 2, 64, device=device), torch.tensor([0.5, 0.1], device=device)
    torch.manual_seed(0)
    expected = pagewarp.attention(*qkv.unbind(2), dropout=0.4, alibi_slopes=slopes)
    for function, arguments in forms(qkv):
        for probs in False, True:
            torch.manual_seed(0)
            out = function(*arguments, 0.4, alibi_slopes=slopes, return_attn_probs=probs)
            torch.testing.assert_close((out[0] if probs else out).view(expected.shape), expected)
    out = two.flash_attn_with_kvcache(*qkv.unbind(2), alibi_slopes=slopes)
    assert same_bits(out, pagewarp.attention(*qkv.unbind(2), alibi_slopes=slopes))


def test_a_packed_tensor_of_the_wrong_shape_is_refused():
    qkv = randn(2, 12, 3, 2, 64, device="cpu")
    for module in two, three:
        with pytest.raises(ValueError, match=r"^qkv has shape"):
            module.flash_attn_qkvpacked_func(qkv[:, :, 1:])


def test_flash_attention_2s_paged_calls(device):
    q, k, v = random_qkv((2, 1, 4, 64), (3, 16, 2, 64), device)
    table, used, sinks = int32([[2, 0], [1, -1]], device), int32([20, 9], device), q[0, 0, :, 0]
    new, rotary = (k[:2, :1] + 1, v[:2, :1] + 1), (None, None)
    results = two.flash_attn_with_kvcache(
        q, k, v, *new, *rotary, used - 1, None, None, table, *OPTIONS[1:5], return_softmax_lse=True,
        s_aux=sinks,
    )  # fmt: skip
    assert same_bits(k[0, 3], new[0][0, 0])
    expected = pagewarp.attention(q, k, v, page_table=table, seqused_k=used, sinks=sinks, **NATIVE)
    assert all(same_bits(*pair) for pair in zip(results, expected, strict=True))
    batch = int32([0, 1, 2], device), int32([0, 20, 29], device), 1, 20
    out = two.flash_attn_varlen_func(
        q[:, 0], k, v, *batch, *OPTIONS, False, False, table, s_aux=sinks
    )
    torch.testing.assert_close(out, expected[0][:, 0])
    assert "block_table" in inspect.signature(two.flash_attn_with_kvcache).parameters


def test_flash_attention_3s_packed_form(device):
    q, k, v = random_qkv((2, 12, 4, 64), (2, 12, 2, 64), device)
    out = three.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), 0.2, True, num_heads_q=4)
    assert same_bits(out, pagewarp.attention(q, k, v, scale=0.2, causal=True))
    out = three.flash_attn_qkvpacked_func(torch.stack([k + 1, k, v], 2))
    assert same_bits(out, pagewarp.attention(k + 1, k, v))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_passes_one_by_one(device, version, is_packed):
    qkv, offsets = random_qkv((2, 12, 4, 64), (2, 12, 2, 64), device), None
    if is_packed:
        qkv, offsets = [x.flatten(0, 1) for x in qkv], int32([0, 9, 24], device)
    batch = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    leaves = [x.clone().requires_grad_() for x in qkv]
    out, lse = pagewarp.attention(*leaves, **batch, **NATIVE, deterministic=True)
    dout = randn(*out.shape, device=device, seed=7)
    expected = out, lse, *torch.autograd.grad(out, leaves, dout)

    gradients = [torch.empty_like(x) for x in qkv]
    if version == 2:
        stem = "_flash_attn_varlen" if is_packed else "_flash_attn"
        options = *((offsets, offsets, 0, 0) if is_packed else ()), 0.0, 0.2, True, 5, 0, 9.0, None
        out, lse, _, _ = getattr(flash_attn_interface, f"{stem}_forward")(*qkv, *options, False)
        backward = getattr(flash_attn_interface, f"{stem}_backward")
        backward(dout, *qkv, out, lse, *gradients, *options, True)
    else:
        shared = {"softmax_scale": 0.2, "window_size_left": 5, "softcap": 9.0, **batch}
        out, lse, _, _ = three._flash_attn_forward(*qkv, causal=True, **shared)
        shared |= dict(zip(("dq", "dk", "dv"), gradients, strict=True))
        three._flash_attn_backward(
            dout, *qkv, out, lse, is_causal=True, deterministic=True, **shared
        )
    assert all(map(same_bits, (out, lse, *gradients), expected))


def test_padding_and_unpadding():
    x = torch.arange(1.0, 9.0).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[[0, 1, 1, 0], [1, 0, 0, 0]], [[0, 0, 0, 1], [0, 0, 0, 0]]])
    rows, places, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert rows.flatten().tolist() == [2, 3, 4, 5]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [2, 1])
    assert offsets.dtype == used.dtype == torch.int32
    again = bert_padding.pad_input(rows, places, 2, 4)
    assert torch.equal(again, x * (mask + unused)[..., None])
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0][..., 0], (mask + unused).float())

    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    rows, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert rows.flatten().tolist() == [1, 2, 3, 5, 6, 7, 8]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 7], 4)


def test_the_other_names_of_bert_padding():
    x, places = torch.arange(6.0).view(2, 3, 1).requires_grad_(), torch.tensor([4, 1])
    flat = bert_padding.rearrange(x, "b s ... -> (b s) ...")
    assert bert_padding.repeat(places, "n -> n 2").tolist() == [[4, 4], [1, 1]]
    rows, residual = bert_padding.index_first_axis_residual(flat, places)
    assert torch.equal(rows, bert_padding.IndexFirstAxis.apply(flat, places))
    again = bert_padding.IndexPutFirstAxis.apply(rows, places, 6)
    assert (again + residual).flatten().tolist() == [0, 2, 2, 3, 8, 5]
    (gradient,) = torch.autograd.grad((again + residual).sum(), x)
    assert gradient.flatten().tolist() == [1, 2, 1, 1, 2, 1]


def test_the_autograd_classes_take_their_own_arguments():
    qkv = randn(2, 12, 3, 2, 64, device="cpu")
    names = [f"FlashAttn{x}{y}Func" for x in ("", "Varlen") for y in ("", "QKVPacked", "KVPacked")]
    for name, (function, arguments) in zip(names, forms(qkv), strict=True):
        table = [None] if name == "FlashAttnVarlenFunc" else []
        apply = getattr(flash_attn_interface, name).apply
        out = apply(*arguments, *OPTIONS, False, False, *table, True)
        assert same_bits(out, function(*arguments, *OPTIONS))
    flat, offsets, used = qkv[0].unbind(1), int32([0, 12], "cpu"), int32([7], "cpu")
    out = three.FlashAttnVarlenFunc.apply(*flat, offsets, offsets, None, used, 12, 12, 0.2, False)
    layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "seqused_k": used}
    assert same_bits(out, pagewarp.attention(*flat, **layout, scale=0.2))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(device, interleaved):
    x, tables = randn(2, 3, 2, 40, device=device), rotary_tables(20, 16, device, torch.bfloat16)
    flat, first = x.flatten(0, 1), int32([9, 2], device)

    def expected(places):
        return rotated(flat[: len(places)], places, *tables, interleaved).bfloat16()

    dense = apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=first)
    assert same_bits(dense.flatten(0, 1), expected([9, 10, 11, 2, 3, 4]))
    packed = apply_rotary_emb(flat, *tables, interleaved, False, first, int32([0, 1, 5], device), 4)
    assert same_bits(packed, torch.cat([expected([9, 2, 3, 4, 5]), flat[5:]]))

    leaf = x.clone().requires_grad_()
    written = leaf.clone()
    assert apply_rotary_emb(written, *tables, interleaved, True, 4) is written
    assert same_bits(written.flatten(0, 1), expected([4, 5, 6] * 2))
    backwards = apply_rotary(x, *tables, 4, interleaved=interleaved, conjugate=True)
    assert same_bits(torch.autograd.grad(written, leaf, x)[0], backwards)
    with pytest.raises(ValueError, match=r"^cos has 20 positions"):
        apply_rotary_emb(x, *tables, seqlen_offsets=18)


def test_its_distributions_are_of_a_kind_that_a_wheel_keeps():
    assert {found.name for found in distributions(path=[str(FOLDER)])} == {
        "flash_attn",
        "flash_attn_3",
        "flash_attn_4",
    }
    assert not [*FOLDER.parent.rglob("*.dist-info")]
