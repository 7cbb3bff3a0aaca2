"""Which parts of a model pagewarp takes from vLLM or SGLang, beside plain attention."""

import os
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import NamedTuple


class Part(Enum):
    """What the log calls it, and the environment variable that turns it off when it is 0."""

    EXPERTS = "experts", "PAGEWARP_EXPERTS"
    SPARSE_ATTENTION = "sparse attention", "PAGEWARP_SPARSE"
    INDEXER = "indexer", "PAGEWARP_INDEXER"

    def __init__(self, noun: str, variable: str) -> None:
        self.noun, self.variable = noun, variable


class Engine(NamedTuple):
    """An engine's name, and its two ways to log a line once."""

    name: str
    inform: Callable[[str], None]
    warn: Callable[[str], None]

    def keeps(self, part: Part, obstacles: Iterable[str]) -> bool:
        """Whether `part` stays with the engine, whose log then says why.

        `obstacles` is read only if the part is on.
        """
        stays = f"The {part.noun} {'stay' if part is Part.EXPERTS else 'stays'} with {self.name}"
        if os.environ.get(part.variable) == "0":
            self.inform(f"{stays}, since {part.variable} is 0.")
        elif reasons := ", ".join(obstacles):
            self.warn(f"{stays}: pagewarp does not take {reasons}.")
        else:
            return False
        return True

    def hands_over(self, part: Part, obstacles: Iterable[str]) -> bool:
        """The opposite of `keeps`, with a line in the log either way."""
        if self.keeps(part, obstacles):
            return False
        self.inform(f"pagewarp runs the {part.noun}.")
        return True


def present(*tables: Mapping[str, object]) -> list[str]:
    """The obstacles that are there, from tables of their names and whether they are."""
    return [name for table in tables for name, is_there in table.items() if is_there]
