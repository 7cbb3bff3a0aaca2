"""`batch_invariant`: a token has the same bits in a prompt, a chunk, decoding and verification."""

from dataclasses import replace

import pytest
import torch

from support.cases import KERNEL_WIDTHS, Call, Case
from support.memory import same_bits
from support.model_cases import FEATURES

# The finest type of each back end. A coarser one would round most differences away.
FINEST = {"cpu": torch.float32, "cuda": torch.float16}


class Context:
    """A sequence whose last `queries` tokens have run as one prompt."""

    def __init__(self, device, queries, length, dtype=None, **options):
        options = {"heads": (2, 1), "causal": True, "keys": 16} | options
        self.case = Case(((queries, length),), batch_invariant=True, **options)
        self.first, self.device, self.dtype = length - queries, device, dtype or FINEST[device]
        if self.case.fp8 and self.dtype == torch.float32:
            self.dtype = torch.float16
        self.prompt = Call(self.case, device, self.dtype)
        self.results = self.prompt.live_rows(*self.prompt.run(return_lse=True))

    def matches(self, *chunks, **changes):
        """Whether a batch of (first token, end) gives the prompt's bits."""
        rows = [token - self.first for chunk in chunks for token in range(*chunk)]
        q, k, v = self.prompt.values
        values = [q[rows], *(torch.cat([x[:end] for _, end in chunks]) for x in (k, v))]
        case = replace(self.case, lengths=tuple((b - a, b) for a, b in chunks), **changes)
        call = Call(case, self.device, self.dtype, values)
        for name in {"q_descale", "k_descale", "v_descale"} & call.arguments.keys():
            call.arguments[name] = self.prompt.arguments[name].expand(len(chunks), -1)
        if self.case.alibi:
            call.arguments["alibi_slopes"] = self.prompt.arguments["alibi_slopes"]
        results = call.live_rows(*call.run(return_lse=True))
        return all(map(same_bits, results, (own[rows] for own in self.results)))

    def assert_every_phase_matches(self, tokens):
        decodes, last = [(token, token + 1) for token in tokens], tokens[-1] + 1
        steps = {
            "decoding": decodes,
            "decoding alone": decodes[-1:],
            "verifying": [(max(token - 3, self.first), token + 1) for token in tokens],
            "a last chunk": [(last - 64, last)],
            "mixed": [decodes[-2], (last - 299, last - 2), (last - 29, last), decodes[-1]],
        }
        assert [name for name, chunks in steps.items() if not self.matches(*chunks)] == []


def test_the_last_token_of_1024(device):
    context = Context(device, 1024, 1024, heads=(8, 2), widths=(128, 128))
    context.prompt.check()
    context.assert_every_phase_matches([0, 95, 96, 127, 128, 383, 384, 511, 512, 768, 1023])


def test_without_the_mode_the_phases_differ(device):
    """Or these tests could not tell."""
    assert not Context(device, 64, 5000).matches((4999, 5000), batch_invariant=False)


OPTIONS = {
    **{str(widths): {"widths": widths} for widths in KERNEL_WIDTHS},
    **{name: FEATURES[name] for name in ("fp8", "wide")},
    "fp8-q": FEATURES["fp8-q"] | {"dtype": torch.bfloat16},
    "fp8-256": FEATURES["fp8"] | {"widths": (256, 256)},
    "latent": FEATURES["latent"] | {"heads": (3, 1)},
    "fp8-latent": FEATURES["latent"] | {"heads": (3, 1), "fp8": "cache", "descales": "heads"},
    "bfloat16": {"dtype": torch.bfloat16, "heads": (7, 1)},
    "window": {"window": (1029, 0), "sinks": "float32"},
    "narrow-window": {"window": (37, 0), "keys": 1},
    "chunks": {"chunk": 1000, "softcap": 3.0},
    "alibi": {"alibi": "heads"},
    "large-logits": {"scale": 2.0},
    "far-logits": {"scale": 500.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_across_a_segments_edge(device, name):
    """Segments of every tile size end at 3072 or 3200 keys."""
    context = Context(device, 300, 3300, **OPTIONS[name])
    context.assert_every_phase_matches([3000, 3071, 3072, 3199, 3200, 3299])


@pytest.mark.parametrize("name", OPTIONS)
def test_a_prompt_of_many_segments_is_right(device, name):
    options = OPTIONS[name] | ({"scale": 0.5} if "logits" in name else {})
    Context(device, 140, 2100, **options).prompt.check()


@pytest.mark.parametrize("heads", [(1, 1), (4, 2), (32, 1)], ids=str)
@pytest.mark.parametrize("margin", [0, 101])
def test_a_long_context_however_it_is_spread(device, heads, margin):
    """With many rows, the workspace holds the states of only the last segments."""
    context = Context(device, 8, 70_001, heads=heads)
    assert context.matches((70_000, 70_001), sm_margin=margin)
    assert context.matches((69_997, 70_001), (69_993, 69_994), sm_margin=margin)


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (256, 256)], ids=str)
def test_a_whole_long_prompt(widths):
    context = Context("cuda", 9000, 9000, heads=(8, 2), widths=widths)
    context.assert_every_phase_matches([*range(0, 9000, 431), 8999])
