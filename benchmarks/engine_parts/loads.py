"""The requests that are timed, and those that the two sides must agree on.

The lengths in `TRACE` are from the conversation half of the Azure LLM inference trace 2023
(Azure/AzurePublicDataset, CC-BY 4.0): Patel et al., "Splitwise: Efficient generative LLM inference
using phase splitting", ISCA 2024.
"""

import random
from collections.abc import Iterable
from typing import NamedTuple

# The same for every model. Most vocabularies keep their special tokens outside it.
TOKENS = range(10, 16000)
CHECKED_REQUESTS, CHECKED_STEPS = 16, 8

# The prompt and the answer of the trace's first 96 requests. pagewarp._tools.trace has only
# one step of the service, and no answers.
TRACE = (
    (374, 44), (396, 109), (879, 55), (91, 16), (91, 16), (381, 84), (1313, 142), (388, 84),
    (242, 14), (209, 152), (394, 124), (394, 59), (1315, 174), (2221, 15), (389, 90), (415, 106),
    (120, 12), (369, 74), (206, 162), (1353, 142), (197, 152), (181, 154), (388, 54), (4085, 62),
    (2584, 170), (203, 147), (126, 194), (389, 87), (2548, 116), (91, 16), (4081, 74), (181, 123),
    (191, 217), (27, 183), (203, 217), (398, 81), (126, 172), (209, 181), (209, 181), (28, 175),
    (437, 88), (181, 104), (203, 138), (200, 177), (4073, 58), (91, 16), (1087, 401), (382, 64),
    (412, 102), (194, 217), (203, 217), (200, 217), (64, 174), (458, 123), (1352, 158), (874, 404),
    (378, 58), (91, 16), (4074, 50), (389, 89), (212, 183), (1085, 394), (407, 131), (396, 82),
    (1029, 399), (962, 399), (203, 217), (898, 94), (181, 253), (320, 18), (1119, 414), (124, 157),
    (1313, 179), (1096, 383), (400, 102), (1057, 424), (203, 162), (1314, 216), (2, 93),
    (1065, 409), (372, 60), (4094, 82), (1104, 394), (1075, 415), (4088, 37), (1225, 372),
    (1118, 426), (380, 102), (1133, 385), (42, 167), (2590, 50), (1140, 377), (126, 203), (431, 84),
    (1115, 421), (206, 179),
)  # fmt: skip


class Load(NamedTuple):
    """Requests that all arrive at once."""

    lengths: list[tuple[int, int]]  # Of each request's own prompt, and of its answer.
    system: int = 0  # Before its own prompt, a request has one of two system prompts this long.

    @property
    def tokens_in(self) -> int:
        return sum(self.system + prompt for prompt, _ in self.lengths)

    @property
    def tokens_out(self) -> int:
        return sum(answer for _, answer in self.lengths)

    @property
    def context(self) -> int:
        return self.system + max(prompt + answer for prompt, answer in self.lengths)

    def prompts(self, seed: str) -> list[list[int]]:
        generator = random.Random(seed)
        systems = [generator.choices(TOKENS, k=self.system) for _ in range(2)]
        return [
            systems[index % 2] + generator.choices(TOKENS, k=prompt)
            for index, (prompt, _) in enumerate(self.lengths)
        ]


LOADS = {
    "chat": Load([(prompt, min(answer, 256)) for prompt, answer in TRACE]),
    "long": Load([(32000, 16)] * 2),
    "single": Load([(2048, 256)]),
    "agents": Load([(200, 128)] * 96, system=8192),
    "short": Load([(200, 128)] * 96),  # What the agents cost without their system prompts.
}


def checks(loads: Iterable[Load]) -> tuple[Load, Load]:
    """A long prompt, and decoding over shared prefixes. They fit wherever `loads` do."""
    context = max(load.context for load in loads)
    own = min(200, context // 4)
    shared = min(8192, context - own - CHECKED_STEPS)
    prompt = Load([(min(3000, context - 1), 1)])
    return prompt, Load([(own, CHECKED_STEPS)] * CHECKED_REQUESTS, shared)


def misfits(loads: dict[str, Load], context: int, vocabulary: int) -> list[str]:
    """A load that was cut to fit would no longer be the one of the published figures."""
    reasons = [
        f"{name} needs a context of {load.context} tokens and the model has {context}, "
        "so leave it out of --loads"
        for name, load in loads.items()
        if load.context > context
    ]
    if vocabulary < TOKENS.stop:
        reasons.append(f"prompts need a vocabulary of {TOKENS.stop} and the model has {vocabulary}")
    return reasons
