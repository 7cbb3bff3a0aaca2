"""The keywords of FlashAttention-2, vLLM and SGLang are honoured, or refused by name."""

import inspect

import pytest
import torch
from test_flash_attn import ATTENTIONS, least_call

import pagewarp
from pagewarp.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from support.memory import int32, randn, random_qkv, same_bits

# A value that is off, and one that is on.
LACKING = {
    "cp_world_size": (1, 2),
    "cp_rank": (0, 1),
    "cp_tot_seqused_k": (None, torch.ones(1)),
    "only_qv": (False, True),
    "output_scale": (None, torch.ones(1)),
    "score_mod": (None, abs),
    "mask_mod": (None, abs),
    "aux_tensors": (None, [torch.ones(2)]),
    "dynamic_causal": (None, torch.ones(1)),
    "sfk": (None, torch.ones(1)),
    "rel_bias": (None, torch.ones(1)),
    "gather_kv_indices": (None, torch.ones(1)),
    "fa_version": (2, 5),
    "ver": (4, 1),
}


class Paged:
    """A prompt and a decoding row over latent pages, with sinks."""

    def __init__(self, device):
        self.q, self.k, self.v = random_qkv((4, 4, 64), (3, 16, 1, 64), device)
        self.qv, self.sinks = self.q.flip(0), randn(4, device=device)
        self.offsets, self.used = int32([0, 3, 4], device), int32([20, 9], device)
        self.table = int32([[2, 0], [1, -1]], device)
        self.expected = pagewarp.attention(
            self.q, self.k, self.v, qv=self.qv, sinks=self.sinks, cu_seqlens_q=self.offsets,
            seqused_k=self.used, page_table=self.table, causal=True, return_lse=True,
        )  # fmt: skip


@pytest.mark.parametrize("window", [None, [-1, -1]])
def test_vllms_call(device, window):
    p = Paged(device)
    out = torch.empty_like(p.q)
    results = flash_attn_varlen_func(
        q=p.q, k=p.k, v=p.v, q_v=p.qv, out=out, cu_seqlens_q=p.offsets, max_seqlen_q=3,
        seqused_k=p.used, max_seqlen_k=20, causal=True, alibi_slopes=None, window_size=window,
        block_table=p.table, softcap=0, fa_version=3, num_splits=0, s_aux=p.sinks, cp_world_size=1,
        cp_rank=0, cp_tot_seqused_k=None, mask_mod=None, return_softmax_lse=True,
    )  # fmt: skip
    assert results[0] is out
    assert all(same_bits(*pair) for pair in zip(results, p.expected, strict=True))


def test_sglangs_calls(device):
    p = Paged(device)
    plan = get_scheduler_metadata(
        batch_size=2, max_seqlen_q=3, max_seqlen_k=20, num_heads=4, num_heads_k=1, headdim=64,
        cache_seqlens=p.used, cu_seqlens_q=p.offsets, cu_seqlens_k=None, seqused_q=None,
        leftpad_k=None,
    )  # fmt: skip
    assert torch.equal(plan, pagewarp.plan(p.used, cu_seqlens_q=p.offsets, group_size=4))
    shared = {
        "qv": p.qv, "sinks": p.sinks, "page_table": p.table, "cu_seqlens_q": p.offsets, "ver": 3,
        "causal": True, "attention_chunk": None, "softcap": None, "only_qv": False,
        "max_seqlen_k": 20, "return_softmax_lse": True, "scheduler_metadata": plan,
    }  # fmt: skip
    for out, lse, *_ in [
        flash_attn_with_kvcache(p.q, p.k, p.v, cache_seqlens=p.used, **shared),
        flash_attn_varlen_func(p.q, p.k, p.v, seqused_k=p.used, **shared),
    ]:
        assert all(map(same_bits, (out, lse), p.expected))


@pytest.mark.parametrize("function", ATTENTIONS)
def test_every_spelling_of_a_window(function):
    call = least_call(function)
    expected = function(*call, window_size=(1, -1))
    assert not same_bits(expected, function(*call))
    for window in [1, -1], (1, None), torch.tensor([1, -1]), tuple(torch.tensor([1, -1])):
        assert same_bits(function(*call, window_size=window), expected)
    for window in 3, (1, 2, 3):
        with pytest.raises(ValueError, match=r"^window_size is"):
            function(*call, window_size=window)


@pytest.mark.parametrize("function", ATTENTIONS)
def test_what_pagewarp_lacks_is_taken_only_when_off(function):
    call = least_call(function)
    for name, (off, on) in LACKING.items():
        assert same_bits(function(*call, **{name: off}), function(*call))
        with pytest.raises(ValueError, match=rf"^{name} is"):
            function(*call, **{name: on})
    with pytest.raises(TypeError, match="'casual'"):
        function(*call, casual=None)


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_varlen_func])
def test_transformers_can_see_what_it_would_otherwise_drop(function):
    assert {"dropout_p", "s_aux", "softcap"} <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(
    ("function", "own", "other"),
    [
        (flash_attn_varlen_func, "s_aux", "sinks"),
        (flash_attn_varlen_func, "qv", "q_v"),
        (flash_attn_varlen_func, "block_table", "page_table"),
        (flash_attn_with_kvcache, "s_aux", "sinks"),
        (flash_attn_with_kvcache, "page_table", "block_table"),
    ],
)
def test_an_argument_with_two_names(function, own, other):
    call, wrong = least_call(function), torch.ones(3, dtype=torch.int16)
    if "table" in own:
        call = call[0], *least_call(flash_attn_func)[1:], *call[3:]
    with pytest.raises(ValueError, match=rf"^{other} is given with {own}"):
        function(*call, **{own: wrong, other: wrong})
    with pytest.raises(ValueError, match=rf"^{other} has"):
        function(*call, **{other: wrong})


def test_flash_attention_4s_latent_lse_is_refused():
    call = least_call(flash_attn_varlen_func)
    with pytest.raises(ValueError, match=r"^fa_version is 4"):
        flash_attn_varlen_func(*call, q_v=call[0], return_softmax_lse=True, fa_version=4)
