"""The forward pass under a custom mask, ALiBi and dropout, against the reference."""

from dataclasses import replace

import pytest
import torch

from support.cases import Call, Case, check
from support.flex_cases import (
    BLOCKS,
    COMPANY,
    EVERY,
    FEATURES,
    LONG_FEATURES,
    MAIN_WIDTHS,
    MASKS,
    RAGGED,
    SHARING,
    SHORT,
    WIDTHS,
    Widths,
    each_feature,
    each_kernel,
    each_width,
)
from support.masks import MaskSpec
from support.memory import same_bits


@each_width([*WIDTHS, (40, 24)])
def test_widths_and_types(device: str, dtype: torch.dtype, widths: Widths) -> None:
    check(Case(SHORT, (2, 1), widths, spare=3, **EVERY), device, dtype)


@each_kernel()
@each_feature
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_each_feature_alone(backend: str, widths: Widths, feature: str, causal: bool) -> None:
    case = Case(RAGGED, widths=widths, causal=causal, spare=1, **FEATURES[feature])
    check(case, backend, torch.float16 if causal else torch.bfloat16)


@each_kernel()
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend: str, widths: Widths, mask: str) -> None:
    check(Case(BLOCKS, (1, 1), widths, "dense", "dense", mask=MASKS[mask]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("sharing", SHARING)
def test_what_a_mask_varies_by(backend: str, widths: Widths, sharing: str) -> None:
    check(Case(RAGGED, widths=widths, spare=2, mask=SHARING[sharing]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("group", [1, 3, 4, 8], ids="group-{}".format)
@pytest.mark.parametrize("feature", ["intervals", "all"])
def test_group_sizes(backend: str, widths: Widths, group: int, feature: str) -> None:
    check(Case(SHORT, (2 * group, 2), widths, **FEATURES[feature]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("feature", ["intervals", "alibi", "all"])
@pytest.mark.parametrize("other", COMPANY)
def test_with_other_options(backend: str, widths: Widths, feature: str, other: str) -> None:
    check(Case(RAGGED, (2, 1), widths, **FEATURES[feature], **COMPANY[other]), backend)


@each_kernel()
@pytest.mark.parametrize("page", [1, 16], ids="page-{}".format)
@pytest.mark.parametrize("left_pad", [0, 21], ids="pad-{}".format)
def test_pages(backend: str, widths: Widths, page: int, left_pad: int) -> None:
    layout = {"keys": page, "left_pad": left_pad, "batch_idx": left_pad > 0}
    check(Case(RAGGED, widths=widths, causal=True, **layout, **EVERY), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("page", [1, 16], ids="page-{}".format)
@pytest.mark.parametrize("mask", ["middle-keys-unseen", "scattered-unseen-keys"])
def test_unseen_keys_in_pages(backend: str, widths: Widths, page: int, mask: str) -> None:
    check(Case(((70, 530), (2, 500)), widths=widths, keys=page, mask=MASKS[mask]), backend)


@each_kernel(MAIN_WIDTHS)
@each_feature
def test_a_window_with_more_keys_than_queries(backend: str, widths: Widths, feature: str) -> None:
    """The first live key is no multiple of a block, a word or a patch."""
    case = Case(((90, 700), (3, 411)), (2, 1), widths, window=(133, 7), **FEATURES[feature])
    check(case, backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("queries", [2, 140], ids=["decode", "prefill"])
@pytest.mark.parametrize("page", [1, 16], ids="page-{}".format)
def test_fp8_caches(backend: str, widths: Widths, queries: int, page: int) -> None:
    case = Case(((queries, 600), (1, 70)), (8, 2), widths, keys=page, causal=True, alibi="heads")
    mask = MaskSpec("tiles", 3, varies="batch", bitmaps="")
    check(replace(case, fp8="cache", descales="entries", mask=mask), backend)


CONTEXTS = FEATURES | {
    "first-splits-empty": {"mask": MaskSpec("runs", runs=((2900, 3000), (1090, 1100)), fray=4)},
    "middle-splits-empty": {"mask": MaskSpec("runs", runs=((0, 4), (2800, 3000)))},
    "last-splits-empty": {"mask": MaskSpec("runs", runs=((3, 140),), fray=9)},
    "all-splits-empty": {"mask": MaskSpec("runs", runs=((0, 0),))},
    "all-splits-empty-with-sinks": {"mask": MaskSpec("runs", runs=((0, 0),)), "sinks": "float32"},
    "by-token": {"mask": MaskSpec("stripes", 16, varies="token")},
}


@each_kernel()
@pytest.mark.parametrize("name", CONTEXTS)
def test_decoding_rows(backend: str, widths: Widths, name: str) -> None:
    lengths = (1, 3000), (0, 9), (2, 0), (2, 1100), (1, 1)
    case = Case(lengths, (8, 2), widths, keys=16, causal=True, max_seqlen_q=2)
    check(replace(case, **CONTEXTS[name]), backend)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("name", CONTEXTS)
def test_a_split_prompt_among_decoding_rows(backend: str, widths: Widths, name: str) -> None:
    case = Case(((1, 900), (40, 3000), (2, 1500)), (3, 1), widths, keys=16, causal=True)
    check(replace(case, **CONTEXTS[name]), backend)


@pytest.mark.parametrize("feature", ["intervals", "alibi"])
@pytest.mark.parametrize("how", ["promised", "found"])
def test_a_shared_prefix(device: str, feature: str, how: str) -> None:
    prefix = {"shared_prefix_len": 640} if how == "promised" else {"families": (((0, 1, 2), 640),)}
    case = Case(((1, 700), (1, 900), (1, 1300)), keys=16, causal=True, max_seqlen_q=1, **prefix)
    check(replace(case, **FEATURES[feature]), device)


@each_kernel(MAIN_WIDTHS)
@pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
def test_batch_invariance(backend: str, widths: Widths, queries: int) -> None:
    """The first sequence, alone and dense, and then paged and among others."""
    case = Case(((queries, 2500), (1, 2000), (130, 140)), (4, 1), widths, keys=16, causal=True)
    among = Call(replace(case, batch_invariant=True, **EVERY), backend)
    mask = among.arguments["mask"]
    own = replace(mask, intervals=mask.intervals[:1], seen=mask.seen[:1])
    values = [x[:n] for x, n in zip(among.values, (queries, 2500, 2500), strict=True)]
    case = replace(among.case, lengths=case.lengths[:1], keys="dense", mask=None)
    slopes = among.arguments["alibi_slopes"]
    alone = Call(case, backend, values=values).run(mask=own, alibi_slopes=slopes)
    assert same_bits(among.check()[0][:queries], alone)


LONG = LONG_FEATURES | {
    "unseen-keys": {"mask": MaskSpec("runs", runs=((5, 300), (1200, 1700)), fray=40)},
}


@pytest.mark.gpu
@each_width()
@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize(("keys", "heads"), [("dense", (2, 2)), (1, (4, 1))], ids=["tma", "gather"])
def test_long_sequences(widths: Widths, name: str, keys: str | int, heads: Widths) -> None:
    case = Case(((2100, 2300),), heads, widths, "dense", keys, causal=keys == 1)
    check(replace(case, **LONG[name]), "cuda")


@pytest.mark.gpu
@each_width(MAIN_WIDTHS)
@pytest.mark.parametrize("name", ["documents", "tiles", "empty-rows", "all"])
def test_many_tiles_for_each_sm(widths: Widths, name: str) -> None:
    """Whatever a CTA keeps of one item's mask must not reach its next."""
    lengths = tuple((n, n) for n in (700, 129, 1024, 1, 513, 300))
    call = Call(Case(lengths, (16, 8), widths, sm_margin=120, **LONG[name]), "cuda")
    out, _ = call.check()
    assert all(same_bits(call.run(), out) for _ in range(10))


@pytest.mark.gpu
@each_width(MAIN_WIDTHS)
@pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", ["intervals", "bitmaps", "alibi", "all", "middle-splits-empty"])
def test_a_context_of_over_a_thousand_blocks(widths: Widths, queries: int, name: str) -> None:
    case = Case(((queries, 140_000),), (2, 1), widths, keys=16, causal=True)
    check(replace(case, **CONTEXTS[name]), "cuda")
