"""Tiles of 192 rows and 64 keys. A margin leaves so few SMs that small batches get them."""

from dataclasses import replace

import pytest
import torch

from support.cases import Call, Case
from support.flex_cases import BLOCKS, COMPANY, FEATURES, MASKS, SHARING

pytestmark = pytest.mark.gpu

RAGGED = ((700, 700), (1, 900), (0, 9), (49, 63), (385, 1000), (97, 40))
PROMPTS = Case(RAGGED, (8, 2), (128, 128), causal=True, spare=2, sm_margin=125)
LONG = replace(PROMPTS, lengths=((1601, 2400),), spare=0)
# 160 rows for each KV head, which would be two ordinary tiles.
DRAFTS = replace(
    PROMPTS,
    lengths=((40, 3000), (33, 70), (1, 2000)),
    keys=16,
    heads=(16, 4),
    max_seqlen_q=40,
    sm_margin=128,
)
CASES = {
    "packed": PROMPTS,
    "pages": replace(PROMPTS, keys=16),
    "gather": replace(PROMPTS, keys=1),
    "narrow": replace(PROMPTS, widths=(104, 72), strides="gaps"),
    "odd-group": replace(PROMPTS, heads=(7, 1)),
    "no-group": replace(PROMPTS, heads=(12, 12), causal=False),
    "window": replace(PROMPTS, window=(70, 5), causal=False),
    "chunks": replace(PROMPTS, keys=16, chunk=96),
    "softcap-and-sinks": replace(PROMPTS, softcap=20.0, sinks="float32"),
    "multicast": replace(LONG, keys=64),
    "gather-in-halves": replace(LONG, keys=1),
    "segments": replace(PROMPTS, lengths=((700, 70_000),), spare=0, sm_margin=129),
    "stream-k": DRAFTS,
    "tree": replace(DRAFTS, tree=True),
    "too-low-a-hint": replace(DRAFTS, lengths=RAGGED),
    "splits": replace(PROMPTS, lengths=((90, 30_000), *[(60, 60)] * 120), keys=16, sm_margin=100),
    "prefix": replace(
        DRAFTS,
        lengths=((1, 1200),) * 40,
        spare=0,
        sm_margin=130,
        max_seqlen_q=1,
        shared_prefix_len=1024,
    ).worth_sharing(),
}


@pytest.mark.parametrize("element", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_tall_tiles(name, element):
    call = Call(CASES[name], "cuda", element)
    assert "tiles of 192 x 64" in call.describe()
    assert ("multicast" in call.describe()) or name != "multicast"
    assert ("in halves" in call.describe()) or name != "gather-in-halves"
    call.check()


MASKED = Case(RAGGED, (8, 2), spare=1, sm_margin=125, **FEATURES["intervals"])
MASKED_CASES = {
    **{name: replace(MASKED, lengths=BLOCKS, mask=mask) for name, mask in MASKS.items()},
    **{name: replace(MASKED, mask=mask) for name, mask in SHARING.items()},
    **{name: replace(MASKED, **options) for name, options in COMPANY.items()},
    **{f"page-{page}": replace(MASKED, keys=page) for page in (1, 16)},
    "odd-group": replace(MASKED, heads=(6, 2)),
    "stream-k": replace(DRAFTS, mask=SHARING["by-token"]),
    "splits": replace(CASES["splits"], mask=SHARING["by-token"]),
}


@pytest.mark.parametrize("name", MASKED_CASES)
@pytest.mark.parametrize(
    ("width", "element"), [(64, torch.float16), (128, torch.bfloat16)], ids=str
)
def test_custom_masks(name, width, element):
    call = Call(replace(MASKED_CASES[name], widths=(width, width)), "cuda", element)
    assert "tiles of 192 x 64" in call.describe()
    call.check()


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", ["packed", 16, 1])
def test_unguarded(keys):
    Call(replace(PROMPTS, keys=keys, guard=0), "cuda").check()
