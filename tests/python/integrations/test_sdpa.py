"""PyTorch's attention functions with pagewarp activated.

PyTorch calls its flash operators for CUDA tensors only, so on the CPU the tests register the same
functions for the CPU and call the operator. Equal bits show that pagewarp did the work.
"""

import inspect
from functools import partial

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import varlen
from torch.nn.attention.varlen import varlen_attn

import pagewarp
from pagewarp.integrations import torch as integration
from support.activation import may_activate
from support.memory import int32


@pytest.fixture
def active(device):
    with may_activate(device):
        torch_attention.activate_flash_attention_impl("pagewarp")
        yield


def sdpa(q, k, v, **options):
    if q.is_cuda:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]


def randoms(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]


def assert_same_bits(inputs, through_torch, direct):
    """The tests' keys fit one block, so the order in which dQ is summed cannot vary."""
    out, expected = through_torch(*inputs), direct(*inputs)
    assert torch.equal(out, expected)
    for grad in torch.randn_like(out), out.new_ones(()).expand_as(out):
        gradients = (
            torch.autograd.grad(y, inputs, grad, retain_graph=True) for y in (out, expected)
        )
        for name, ours, theirs in zip("qkv", *gradients, strict=True):
            assert torch.equal(ours, theirs), name


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize(
    ("queries", "kv_heads", "causal", "scale"), [(50, 4, True, None), (77, 2, False, 0.3)]
)
def test_sdpa_runs_on_pagewarp(device, token_major, queries, kv_heads, causal, scale):
    inputs = randoms(device, (2, 4, queries, 64), *[(2, kv_heads, 50, 64)] * 2)
    if token_major:
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]

    def direct(*tensors):
        swapped = (x.transpose(1, 2) for x in tensors)
        out = pagewarp.attention(*swapped, causal=causal, scale=scale, max_seqlen_q=queries)
        return out.transpose(1, 2)

    assert_same_bits(inputs, partial(sdpa, is_causal=causal, scale=scale), direct)
    assert sdpa(*inputs).stride() == inputs[0].stride()


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (7, 0)])
def test_varlen_attn_runs_on_pagewarp(device, window):
    if "window_size" in inspect.signature(varlen_attn).parameters:
        mask = {"window_size": window}
    elif window[0] == -1:
        mask = {"is_causal": window[1] == 0}
    else:
        pytest.skip("this PyTorch's varlen_attn has no window")
    offsets = torch.tensor([0, 40, 43, 100], dtype=torch.int32, device=device)
    assert_same_bits(
        randoms(device, *[(100, 4, 64)] * 3),
        lambda *qkv: varlen_attn(*qkv, offsets, offsets, 57, 57, **mask),
        partial(
            pagewarp.attention,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            max_seqlen_q=57,
            window=window,
            causal=window[1] == 0,
        ),
    )


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("width", "value_width"), [(96, 64), (192, 128), (64, 128)])
def test_values_of_another_width(device, compiled, width, value_width):
    inputs = randoms(device, (7, 4, width), (7, 4, width), (7, 4, value_width))
    offsets = int32([0, 2, 7], device)

    def through_torch(*qkv):  # A tracer with the wrong width would put that in the view.
        out = varlen_attn(*qkv, offsets, offsets, 5, 5)
        return out.view(7, 4 * out.shape[-1])

    def direct(*qkv):
        layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 5}
        return pagewarp.attention(*qkv, **layout).flatten(1)

    if compiled:
        options = {"backend": "aot_eager", "fullgraph": True, "dynamic": False}
        through_torch = torch.compile(through_torch, **options)
    assert_same_bits(inputs, through_torch, direct)


def test_varlen_attn_does_not_go_to_cudnn(device, monkeypatch):
    """PyTorch 2.14 prefers it on Hopper for over 128 queries, unmasked and ungrouped."""
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    offsets = int32([0, 130, 200], device), int32([0, 20, 50], device)
    layout = {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1], "max_seqlen_q": 130}
    with may_activate(device):
        torch_attention.activate_flash_attention_impl("pagewarp")
        assert not varlen._should_use_cudnn(0)
        assert_same_bits(
            randoms(device, (200, 4, 64), *[(50, 4, 64)] * 2),
            lambda *qkv: varlen_attn(*qkv, *offsets, 130, 30),
            partial(pagewarp.attention, **layout),
        )
    assert varlen._should_use_cudnn(0)


def test_graphs_compiled_without_pagewarp_are_not_taken_from_the_cache(device):
    before = torch.compiler.config.cache_key_tag
    with may_activate(device):
        torch_attention.activate_flash_attention_impl("pagewarp")
        assert torch.compiler.config.cache_key_tag != before
    assert torch.compiler.config.cache_key_tag == before


@pytest.mark.usefixtures("active")
@torch.no_grad()
def test_varlen_attn_out(device):
    """Where PyTorch lacks the function, this calls what stands in for its operator."""
    out, *qkv = randoms(device, *[(7, 4, 64)] * 4)
    offsets = int32([0, 2, 7], device)
    arguments = out, *qkv, offsets, offsets, 5, 5
    if hasattr(varlen, "varlen_attn_out"):
        _, lse = varlen.varlen_attn_out(*arguments, return_aux=varlen.AuxRequest(lse=True))
    else:
        lse = integration._forward_into(*arguments, 0.0, False, False)
    layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 5}
    assert all(map(torch.equal, (out, lse), pagewarp.attention(*qkv, **layout, return_lse=True)))


@pytest.mark.usefixtures("active")
def test_the_replaced_operators_pass_opcheck(device):
    aten, opcheck = torch.ops.aten, torch.library.opcheck
    inputs = randoms(device, *[(2, 4, 16, 64)] * 3)
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32, device=device)
    packed = *(x.detach().flatten(0, 1).requires_grad_() for x in inputs), offsets, offsets
    opcheck(aten._scaled_dot_product_flash_attention.default, inputs, {"is_causal": True})
    opcheck(aten._flash_attention_forward.default, (*inputs, None, None, 4, 4, 0.0, True, False))
    opcheck(aten._flash_attention_forward.default, (*packed, 5, 5, 0.0, True, False))

    with torch.no_grad():
        inputs = [x.detach() for x in inputs]
        out, lse, *extents, state, unused, _ = aten._scaled_dot_product_flash_attention(*inputs)
        given = out + 1, *inputs, out, lse, *extents, 0.0, False, state, unused
        opcheck(aten._scaled_dot_product_flash_attention_backward.default, given)
        forward = None, None, 4, 4, 0.0, False
        out, lse, state, unused, _ = aten._flash_attention_forward(*inputs, *forward, False)
        given = out + 1, *inputs, out, lse, *forward, state, unused
        opcheck(aten._flash_attention_backward.default, given)


@pytest.mark.parametrize("num_splits", [None, 1, 7])
def test_the_paged_form_of_varlen_attn(device, num_splits):
    """PyTorch 2.10 and 2.11 lack these arguments, so it calls what stands in for the operator."""
    q, k, v = randoms(device, (5, 4, 64), *[(4, 256, 2, 64)] * 2)
    offsets, used, table = (int32(x, device) for x in ([0, 1, 5], [400, 9], [[3, 0], [1, -1]]))
    arguments = q, k, v, offsets, None, 4, 400, 0.0, True, False
    cache = {"seqused_k": used, "block_table": table, "num_splits": num_splits}
    with pytest.raises(ValueError, match="seqused_k is given with inputs that need gradients"):
        integration._forward(*arguments, **cache)
    with torch.no_grad():
        out = integration._forward(*arguments, **cache)[0]
        layout = {"cu_seqlens_q": offsets, "seqused_k": used, "page_table": table}
        hints = {"max_seqlen_q": 4, "batch_invariant": num_splits == 1}
        assert torch.equal(out, pagewarp.attention(q, k, v, causal=True, **layout, **hints))


@pytest.mark.usefixtures("active")
def test_dropout(device):
    def through_torch(*tensors):
        torch.manual_seed(1)
        return sdpa(*tensors, dropout_p=0.5)

    def direct(*tensors):
        torch.manual_seed(1)
        swapped = (x.transpose(1, 2) for x in tensors)
        return pagewarp.attention(*swapped, dropout=0.5, max_seqlen_q=50).transpose(1, 2)

    inputs = randoms(device, *[(2, 4, 50, 64)] * 3)
    assert_same_bits(inputs, through_torch, direct)
    assert not torch.equal(through_torch(*inputs), sdpa(*inputs, dropout_p=0.5))


@pytest.mark.usefixtures("active")
def test_alibi_is_taken_without_gradients(device):
    (x,), slopes = randoms(device, (1, 4, 16, 64)), torch.rand(16, device=device)
    arguments = x, x, x, None, None, 4, 4, 0.0, True, False
    with pytest.raises(ValueError, match=r"^alibi_slopes is given with inputs that need gradients"):
        torch.ops.aten._flash_attention_forward(*arguments, alibi_slopes=slopes)
    with torch.no_grad():
        results = torch.ops.aten._flash_attention_forward(*arguments, alibi_slopes=slopes)
        options = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
        assert all(
            map(torch.equal, results, pagewarp.flash_attn.flash_attn_func(x, x, x, **options))
        )


def test_activation_says_why_it_cannot(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="PyTorch sees no GPU"):
        torch_attention.activate_flash_attention_impl("pagewarp")
    assert torch_attention.current_flash_attention_impl() is None
