"""A custom mask, ALiBi or dropout that a call cannot honour is refused by name."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import pagewarp
from support.cases import Call, Case
from support.flex_cases import EVERY, FEATURES
from support.gradients import Backward
from support.masks import MaskSpec, from_runs
from support.model_cases import case_of

DENSE = Case(((5, 140),) * 3, queries="dense", keys="dense", **EVERY)

# The argument or field of the mask, what spoils it, and how the refusal begins.
FAULTS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "other-batch": ("intervals", lambda x: x[:2], "mask was made for 2 sequences"),
    "other-heads": ("intervals", lambda x: x[:, :2], "mask was made for 2 heads"),
    "other-queries": ("intervals", lambda x: x[:, :, :4], "mask was made for 4 queries"),
    "other-keys": ("keys", lambda _: 139, "mask was made for 139 keys"),
    "negative-keys": ("keys", lambda _: -1, "mask was made for -1 keys"),
    "keys-past-32-bits": ("keys", lambda n: n + 2**32, "mask was made for 4294967436 keys"),
    "no-intervals": ("intervals", lambda _: None, "mask.intervals is None"),
    "by-token-of-dense": ("intervals", lambda x: x[0], "mask.intervals has rank 3"),
    "odd-ends": ("intervals", lambda x: x[..., :3], "mask.intervals has 3 ends"),
    "17-intervals": ("intervals", lambda x: x[..., :2].repeat(1, 1, 1, 17), "mask.intervals has"),
    "int64-intervals": ("intervals", lambda x: x.long(), "mask.intervals has dtype"),
    "strided-ends": ("intervals", lambda x: x[..., ::2], "mask.intervals"),
    "no-blocks": ("blocks", lambda _: None, "mask.blocks is absent"),
    "no-bitmaps": ("bitmaps", lambda _: None, "mask.bitmaps is absent"),
    "few-blocks": ("blocks", lambda x: x[..., :1], "mask.blocks has shape"),
    "small-bitmaps": ("bitmaps", lambda x: x[:, :64], "mask.bitmaps has shape"),
    "strided-bitmaps": ("bitmaps", lambda x: x[::2], "mask.bitmaps has gaps"),
    "short-seen": ("seen", lambda x: x[:, :4], "mask.seen has shape"),
    "boolean-seen": ("seen", lambda x: x.bool(), "mask.seen has dtype"),
    "few-slopes": ("alibi_slopes", lambda x: x[:2], "alibi_slopes has shape"),
    "slopes-of-other-batch": ("alibi_slopes", lambda x: x.expand(2, 4), "alibi_slopes has shape"),
    "narrow-slopes": ("alibi_slopes", lambda x: x.bfloat16(), "alibi_slopes has dtype"),
    "learnt-slopes": ("alibi_slopes", torch.nn.Parameter, "alibi_slopes requires a gradient"),
    "negative-rate": ("dropout", lambda _: -0.1, "dropout is -0.1"),
    "rate-over-1": ("dropout", lambda _: 1.5, "dropout is 1.5"),
    "nan-rate": ("dropout", lambda _: math.nan, "dropout is nan"),
    "integer-seed": ("dropout_seed", int, "dropout_seed is of type int"),
    "two-seeds": ("dropout_seed", lambda x: x.repeat(2), "dropout_seed has shape"),
    "int32-seed": ("dropout_seed", lambda x: x.int(), "dropout_seed has dtype"),
}


def spoiled(call: Call, name: str, spoil: Callable[[Any], Any]) -> dict[str, Any]:
    if name in call.arguments:
        return {name: spoil(call.arguments[name])}
    mask = call.arguments["mask"]
    return {"mask": replace(mask, **{name: spoil(getattr(mask, name))})}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_argument(device: str, fault: str) -> None:
    name, spoil, message = FAULTS[fault]
    call = Call(DENSE, device)
    out = call.blank_out().tensor
    with pytest.raises(ValueError, match=f"^{message}.*expected"):
        call.run(**spoiled(call, name, spoil), out=out)
    assert out.isnan().all()


@pytest.mark.parametrize(
    "name", ["intervals", "blocks", "bitmaps", "seen", "alibi_slopes", "dropout_seed"]
)
def test_another_device(device: str, name: str) -> None:
    call, other = Call(DENSE, device), "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^(mask.)?{name} is on .*expected"):
        call.run(**spoiled(call, name, lambda x: x.to(other)))


def test_what_is_no_mask_points_to_make_mask(device: str) -> None:
    blocks = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    for mask in torch.ones(5, 140).bool(), BlockMask.from_kv_blocks(*blocks), min, False:
        with pytest.raises(ValueError, match=r"^mask is .*expected .*pagewarp\.make_mask"):
            Call(DENSE, device).run(mask=mask)


@pytest.mark.parametrize("feature", ["intervals", "alibi", "dropout"])
@pytest.mark.parametrize("other", ["latent", "fp8-q", "tree", "blocks"])
def test_what_they_do_not_go_with(device: str, feature: str, other: str) -> None:
    lengths = ((3, 20),)
    case = Case(lengths, blocks=(8, 2, 2)) if other == "blocks" else case_of(other, lengths)
    with pytest.raises(ValueError, match=r"^(mask|alibi_slopes|dropout) is given with .*expected"):
        Call(replace(case, **FEATURES[feature]), device).run()


def test_dropout_with_an_fp8_cache(device: str) -> None:
    with pytest.raises(ValueError, match=r"^dropout is 0\.5 with an FP8 cache"):
        Call(Case(((3, 20),), fp8="cache", dropout=0.5), device).run()


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [(8, 40, "8 queries; expected at least 9"), (9, 39, "39 keys; expected at least 40")],
)
def test_validation_names_a_sequence_longer_than_its_mask(
    device: str, queries: int, keys: int, message: str
) -> None:
    """Neither a left pad nor the keys of a sequence without queries count."""
    backward = Backward(Case(((2, 20), (9, 40), (0, 99)), left_pad=30, mask=MaskSpec()), device)
    backward.call.run(mask=from_runs(((0, 9),), 9, 40, device), validate=True)
    short = from_runs(((0, 9),), queries, keys, device)
    for run in backward.call.run, backward.run:
        with pytest.raises(ValueError, match=f"^mask was made for {message}, as sequence 1 has"):
            run(mask=short, validate=device == "cuda")


def test_learnt_slopes_are_taken_where_no_gradient_is_wanted(device: str) -> None:
    x = torch.ones(1, 2, 1, 64, dtype=torch.bfloat16, device=device)
    slopes = torch.ones(1, device=device, requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(pagewarp.attention(x, x, x, alibi_slopes=slopes), x)
