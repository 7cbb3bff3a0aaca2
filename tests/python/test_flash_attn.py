"""`pagewarp.flash_attn` has the arguments of FlashAttention-3 and the bits of the native call."""

import inspect

import pytest
import torch

import pagewarp
from cases import Call, Case
from memory import int32, random_qkv, same_bits
from pagewarp.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

LENGTHS = ((20, 90), (1, 130), (7, 7))
OPTIONS = {"causal": True, "window": (40, 0), "chunk": 64, "scale": 0.2, "softcap": 9.0}
FLASH_OPTIONS = {
    "causal": True,
    "window_size": (40, 0),
    "attention_chunk": 64,
    "softmax_scale": 0.2,
    "softcap": 9.0,
    "num_splits": 3,
    "pack_gqa": False,
}

SHARED = (
    "softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None "
    "window_size=(-1,-1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    flash_attn_func: f"q k v {SHARED}",
    flash_attn_varlen_func: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    f"seqused_q=None seqused_k=None {SHARED}",
    flash_attn_with_kvcache: "q k_cache v_cache k=None v=None qv=None rotary_cos=None "
    "rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
    "cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None q_descale=None "
    "k_descale=None v_descale=None softmax_scale=None causal=False window_size=(-1,-1) "
    "attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 "
    "pack_gqa=None sm_margin=0 return_softmax_lse=False",
}


def take(call, *names):
    return [call.arguments[name] for name in names]


def assert_as_native(call, results, out):
    assert results[0] is out
    assert all(map(same_bits, results, call.check()))


@pytest.mark.parametrize("function", SIGNATURES)
def test_positional_parameters_are_flash_attention_3s(function):
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    texts = [str(p.replace(annotation=p.empty)).replace(" ", "") for p in positional]
    assert texts == SIGNATURES[function].split()


def test_dense(device):
    case = Case(((30, 90), (30, 90)), queries="dense", keys="dense", sinks="as_q", **OPTIONS)
    call = Call(case, device)
    *qkv, sinks = take(call, "q", "k", "v", "sinks")
    out = call.blank_out().tensor
    results = flash_attn_func(*qkv, **FLASH_OPTIONS, return_attn_probs=True, s_aux=sinks, out=out)
    assert_as_native(call, results, out)
    assert same_bits(flash_attn_func(*qkv, **FLASH_OPTIONS, s_aux=sinks), out)


@pytest.mark.parametrize("keys", ["packed", 16])
def test_varlen(device, keys):
    call = Call(Case(LENGTHS, keys=keys, spare=2, sinks="float32", **OPTIONS), device)
    out = call.blank_out().tensor
    results = flash_attn_varlen_func(
        *take(call, "q", "k", "v", "cu_seqlens_q"),
        call.arguments.get("cu_seqlens_k"),
        20,
        130,
        *take(call, "seqused_q", "seqused_k"),
        **FLASH_OPTIONS,
        return_attn_probs=True,
        block_table=call.arguments.get("page_table"),
        s_aux=call.arguments["sinks"],
        out=out,
    )
    assert_as_native(call, results, out)


@pytest.mark.parametrize("keys", ["dense", 16, 1])
def test_kvcache(device, keys):
    case = Case(LENGTHS, keys=keys, left_pad=5, batch_idx=True, sinks="float32", **OPTIONS)
    call = Call(case, device)
    out = call.blank_out().tensor
    same_names = "cache_batch_idx", "cache_leftpad", "page_table", "cu_seqlens_q"
    *results, partial_out, partial_lse = flash_attn_with_kvcache(
        *take(call, "q", "k", "v"),
        **{name: call.arguments.get(name) for name in same_names},
        cache_seqlens=call.arguments["seqused_k"],
        cu_seqlens_k_new=call.arguments["cu_seqlens_q"],
        max_seqlen_q=20,
        **FLASH_OPTIONS,
        return_softmax_lse=True,
        s_aux=call.arguments["sinks"],
        out=out,
    )
    assert_as_native(call, results, out)
    assert partial_out.numel() == partial_lse.numel() == 0


def test_one_length_for_the_whole_cache(device):
    q, k, v = random_qkv((2, 3, 4, 64), (2, 50, 2, 64), device)
    expected = pagewarp.attention(q, k[:, :33], v[:, :33])
    assert same_bits(flash_attn_with_kvcache(q, k, v, cache_seqlens=33), expected)
    packed = flash_attn_with_kvcache(
        q.flatten(0, 1), k, v, cache_seqlens=33, cu_seqlens_q=int32([0, 3, 6], device)
    )
    assert same_bits(packed, expected.flatten(0, 1))


def test_only_a_cache_must_have_a_contiguous_last_axis(device):
    q, k, v = (x[..., ::2] for x in random_qkv((1, 3, 4, 128), (1, 50, 2, 128), device))
    cache = k.contiguous(), v.contiguous()
    expected = pagewarp.attention(q.contiguous(), *cache)
    batch = int32([0, 3], device), int32([0, 50], device), 3, 50
    assert same_bits(flash_attn_func(q, k, v), expected)
    assert same_bits(flash_attn_varlen_func(q[0], k[0], v[0], *batch), expected[0])
    assert same_bits(flash_attn_with_kvcache(q, *cache), expected)
    with pytest.raises(ValueError, match=r"^k_cache has stride 2"):
        flash_attn_with_kvcache(q, k, v)
    with pytest.raises(ValueError, match=r"^k has stride 2"):
        flash_attn_varlen_func(q[0], k, v, *batch, block_table=int32([[0]], device))


def least_call(function):
    """The arguments that `function` cannot do without."""
    q, k, v = random_qkv((1, 3, 4, 64), (1, 5, 2, 64), "cpu")
    if function is flash_attn_varlen_func:
        return q[0], k[0], v[0], int32([0, 3], "cpu"), int32([0, 5], "cpu"), 3, 5
    return q, k, v


@pytest.mark.parametrize("function", SIGNATURES)
def test_what_is_not_implemented_is_refused(function):
    names = ["qv", "q_descale", "k_descale", "v_descale"]
    if function is flash_attn_with_kvcache:
        names += ["k", "v", "rotary_cos", "rotary_sin", "rotary_seqlens", "scheduler_metadata"]
    for name in names:
        with pytest.raises(NotImplementedError, match=rf"^{name} "):
            function(*least_call(function), **{name: torch.ones(1)})


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (flash_attn_func, "window_size", (-2, 0)),
        (flash_attn_func, "attention_chunk", -1),
        (flash_attn_func, "softmax_scale", torch.inf),
        (flash_attn_func, "s_aux", torch.ones(3)),
        (flash_attn_func, "sm_margin", -1),
        (flash_attn_varlen_func, "sm_margin", -1),
        (flash_attn_varlen_func, "block_table", torch.zeros(1, 1, dtype=torch.int64)),
        (flash_attn_with_kvcache, "sm_margin", -1),
        (flash_attn_with_kvcache, "cache_seqlens", torch.ones(1, dtype=torch.int64)),
        (flash_attn_with_kvcache, "cache_seqlens", 6),
    ],
)
def test_refusals_use_the_callers_names(function, name, value):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        function(*least_call(function), **{name: value})
