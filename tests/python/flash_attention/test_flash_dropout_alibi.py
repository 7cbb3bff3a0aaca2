"""Dropout and ALiBi, as FlashAttention-2 defines them."""

import math
from dataclasses import replace
from typing import Any

import pytest
import torch
from torch import Tensor

from pagewarp import flash_attn
from pagewarp._shim.flash_attn import flash_attn_interface as two
from support import philox
from support.cases import Call, Case
from support.gradients import Backward, Gradients
from support.memory import int32, random_qkv, same_bits
from support.reference import attend_plainly, visible

PACKED = Case(((20, 50), (0, 9), (33, 30)), causal=True, alibi="entries")
DENSE = replace(PACKED, lengths=((20, 50),) * 2, queries="dense", keys="dense")


def causal_lse(call: Call) -> Tensor:
    """[rows, heads], of logits that gain the slope times the key's index."""
    q, k, _ = (x.double() for x in call.values)
    rows = []
    for q_n, k_n, flex in zip(
        q.split(call.query_counts), k.split(call.key_counts), call.flexes, strict=True
    ):
        seen = visible(len(q_n), len(k_n), q.device, causal=True)
        logits = attend_plainly(q_n, k_n, k_n, seen, 64**-0.5, 0, None)[1][..., :-1]
        bias = flex.slopes[:, None, None] * torch.arange(len(k_n), device=q.device)
        rows.append((logits + bias).logsumexp(-1).T)
    return torch.cat(rows).float()


def through_flash(call: Call, **changes: Any) -> tuple[Tensor, ...]:
    given = call.arguments
    inputs = given["q"], given["k"], given["v"]
    options = {name: given[name] for name in ("causal", "alibi_slopes")} | changes
    if call.case.keys == "packed":
        names = "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"
        options |= {name: given.get(name) for name in names}
        return flash_attn.flash_attn_varlen_func(*inputs, **options, return_attn_probs=True)
    if "seqused_k" not in given:
        return flash_attn.flash_attn_func(*inputs, **options, return_attn_probs=True)
    options |= {name: given.get(name) for name in ("cu_seqlens_q", "cache_leftpad", "page_table")}
    options["cache_seqlens"] = given["seqused_k"]
    return flash_attn.flash_attn_with_kvcache(*inputs, **options, return_softmax_lse=True)[:2]


LAYOUTS = {
    "dense": DENSE,
    "packed": replace(PACKED, spare=2),
    "cache": replace(DENSE, lengths=((3, 50), (3, 7)), left_pad=5, alibi="heads"),
    "pages": replace(PACKED, keys=16),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_causal_lse_counts_the_bias_from_the_first_key(device: str, layout: str) -> None:
    call = Call(LAYOUTS[layout], device)
    out, lse = through_flash(call)
    assert same_bits(out, call.run())
    torch.testing.assert_close(call.live_rows(out, lse)[1], causal_lse(call), rtol=1e-5, atol=1e-4)


def test_appended_keys_count(device: str) -> None:
    call = Call(DENSE, device)
    k, v = call.arguments["k"], call.arguments["v"]
    new = {"k": k[:, 30:].clone(), "v": v[:, 30:].clone(), "cache_seqlens": 30}
    options = {"causal": True, "alibi_slopes": call.arguments["alibi_slopes"]}
    results = flash_attn.flash_attn_with_kvcache(
        call.arguments["q"], k, v, **new, **options, return_softmax_lse=True
    )
    torch.testing.assert_close(results[:2], through_flash(call))


@pytest.mark.parametrize(
    ("window", "is_causal"), [((-1, -1), False), ((49, 0), False), ((50, 0), True), ((-1, 0), True)]
)
def test_what_counts_as_causal(device: str, window: tuple[int, int], is_causal: bool) -> None:
    call = Call(replace(DENSE, causal=False, window=window), device)
    expected = through_flash(Call(DENSE, device)) if is_causal else call.run(return_lse=True)
    torch.testing.assert_close(through_flash(call, window_size=window), expected)


def test_an_odd_width(device: str) -> None:
    qkv = random_qkv((2, 9, 2, 59), (2, 20, 2, 59), device)
    options = {"dropout_p": 0.3, "dropout_seed": torch.tensor([5], device=device)}
    options |= {"alibi_slopes": torch.tensor([0.5, 0.1], device=device)}
    padded = (torch.nn.functional.pad(x, (0, 5)) for x in qkv)
    expected = flash_attn.flash_attn_func(*padded, 59**-0.5, **options)[..., :59]
    assert same_bits(flash_attn.flash_attn_func(*qkv, **options), expected)


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])
def test_the_passes_one_by_one(device: str, case: Case, monkeypatch: pytest.MonkeyPatch) -> None:
    backward = Backward(replace(case, dropout=0.3), device)
    given = backward.arguments
    monkeypatch.setattr(
        "pagewarp._shim.flash_attn._passes.draw_seed", lambda _: given["dropout_seed"]
    )
    stem, options = "_flash_attn", (0.3, 0.125, True, -1, -1, 0.0, given["alibi_slopes"])
    if case is PACKED:
        stem = "_flash_attn_varlen"
        options = given["cu_seqlens_q"], given["cu_seqlens_k"], 33, 50, *options
    qkv = given["q"], given["k"], given["v"]
    out, lse, _, state = getattr(two, f"{stem}_forward")(*qkv, *options, False)
    gradients = Gradients(*map(torch.empty_like, qkv))
    arguments = backward.saved["grad_out"], *qkv, out, lse, *gradients[:3], *options, True
    getattr(two, f"{stem}_backward")(*arguments, state)
    backward.expected().check(backward.in_use(gradients))
    with pytest.raises(ValueError, match=r"^rng_state is None"):
        getattr(two, f"{stem}_backward")(*arguments)


@pytest.mark.parametrize("width", [32, 59, 128])
def test_the_returned_mask(device: str, width: int) -> None:
    """Its signs are the pattern, and its sizes the weights up to a factor for each block."""
    q, k, v = random_qkv((43, 4, width), (190, 2, width), device, torch.float16)
    batch = int32([0, 3, 43], device), int32([0, 40, 190], device), 40, 150
    options = 0.3, None, True, 100, 0, 0.0, None, True
    *_, mask, state = two._flash_attn_varlen_forward(q, k, v, *batch, *options)
    assert (mask.shape, mask.dtype) == ((2, 4, 128, 256), torch.float16)

    seen = visible(40, 150, device, window=(100, 0))
    own = mask[1, :, :40, :150]
    assert torch.equal(own > 0, philox.kept(state[:1], 0.3, 1, (4, 40, 150)) & seen)
    assert mask[1].count_nonzero() == own.count_nonzero() == 4 * seen.sum()
    inputs = q[3:].float(), k[40:].float(), v[40:].float()
    logits = attend_plainly(*inputs, seen, width**-0.5, 0, None)[1][..., :-1]
    block = two._get_block_size_n(device, width, True, True)
    for first in range(0, 150, block):
        peak = logits[..., first:].amax(-1, keepdim=True).nan_to_num(neginf=0)
        expected = (logits - peak)[..., first : first + block].exp()
        torch.testing.assert_close(own[..., first : first + block].abs(), expected.half())


def test_refusals_use_the_callers_names(device: str) -> None:
    qkv = random_qkv((1, 2, 2, 64), (1, 2, 2, 64), device)
    with pytest.raises(ValueError, match=r"^dropout_p is nan"):
        flash_attn.flash_attn_func(*qkv, dropout_p=math.nan)
    flash_attn.flash_attn_with_kvcache(*qkv, dropout_p=0.0)
    with pytest.raises(ValueError, match=r"^dropout_p is 0\.1; expected 0"):
        flash_attn.flash_attn_with_kvcache(*qkv, dropout_p=0.1)
