"""`batch_invariant`: a request's bits follow from the request alone."""

from dataclasses import replace

import pytest
import torch

from support.cases import KERNEL_WIDTHS, Call, Case
from support.memory import same_bits

# The finest type of each back end. A coarser one would round most differences away.
FINEST = {"cpu": torch.float32, "cuda": torch.float16}


class Request:
    """One sequence that is run in other company and other layouts."""

    def __init__(self, case, device):
        self.case, self.device = replace(case, batch_invariant=True), device
        alone = Call(self.case, device, FINEST[device])
        self.values, self.results = alone.values, alone.live_rows(*alone.check())

    def keeps_its_bits(self, before=(), after=(), **changes):
        case = replace(self.case, lengths=(*before, *self.case.lengths, *after), **changes)
        queries, keys = (sum(lengths[side] for lengths in before) for side in (0, 1))
        values = case.draw(self.device, FINEST[self.device])
        for batch, own, start in zip(values, self.values, (queries, keys, keys), strict=True):
            batch[start : start + len(own)] = own
        call = Call(case, self.device, FINEST[self.device], values)
        results = call.live_rows(*call.run(return_lse=True))
        return all(
            same_bits(rows[queries : queries + len(own)], own)
            for rows, own in zip(results, self.results, strict=True)
        )


MATES = tuple((1, n * 389 % 700) for n in range(63))
PROMPT = ((260, 300),)


@pytest.mark.parametrize("widths", KERNEL_WIDTHS, ids=str)
def test_alone_and_among_63(device, widths):
    request = Request(Case(((1, 8192),), (4, 2), widths, keys=16, causal=True), device)
    for position in 0, 20, 63:
        assert request.keeps_its_bits(MATES[:position], MATES[position:]), position


REQUESTS = {
    "decoding": Case(((1, 5000),), (4, 2), keys=16),
    "speculative": Case(((8, 3001),), (16, 1), (128, 128), keys=16, causal=True, sinks="float32"),
    "window": Case(((3, 4000),), (4, 2), (256, 256), keys=16, window=(2500, 0), softcap=30.0),
    "chunk": Case(((100, 4500),), (4, 1), (128, 128), keys=16, causal=True),
    "windowed-chunk": Case(((150, 900),), (3, 1), keys=16, window=(300, 20)),
}
SURROUNDINGS = [
    *({"keys": keys} for keys in ("dense", "packed", 1, 3, 256)),
    {"left_pad": 37},
    {"queries": "dense"},
    {"queries": "dense", "spare": 150},
    {"strides": "head_major"},
    {"spare": 5, "max_seqlen_q": 1},
    {"sm_margin": 1},
    {"sm_margin": 61},
    {"sm_margin": 111},
    {"before": PROMPT, "after": MATES[:5]},
    {"before": MATES[:5], "after": PROMPT, "queries": "dense"},
    {"before": PROMPT, "max_seqlen_q": 1},
]


@pytest.mark.parametrize("name", REQUESTS)
def test_any_layout_hint_or_margin(device, name):
    request = Request(REQUESTS[name], device)
    assert [changes for changes in SURROUNDINGS if not request.keeps_its_bits(**changes)] == []


def test_without_the_mode_the_same_company_changes_bits(device):
    """Or these tests could not tell."""
    request = Request(REQUESTS["speculative"], device)
    assert not request.keeps_its_bits(after=MATES, batch_invariant=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", REQUESTS)
def test_beside_a_prompt_that_brings_in_pairs_of_ctas(name):
    assert Request(REQUESTS[name], "cuda").keeps_its_bits(before=((3200, 3200),))
