"""Which parts of a model pagewarp takes from vLLM or SGLang, and the table in their logs."""

import os
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import NamedTuple


class Part(Enum):
    """What the log calls it, and the environment variable that turns it off when it is 0."""

    ATTENTION = "attention", "PAGEWARP_ATTENTION"
    LATENT_ATTENTION = "latent attention", "PAGEWARP_ATTENTION"
    SPARSE_ATTENTION = "sparse attention", "PAGEWARP_SPARSE"
    INDEXER = "indexer", "PAGEWARP_INDEXER"
    EXPERTS = "experts", "PAGEWARP_EXPERTS"

    def __init__(self, noun: str, variable: str) -> None:
        self.noun, self.variable = noun, variable

    @property
    def is_off(self) -> bool:
        return os.environ.get(self.variable) == "0"


class Row(NamedTuple):
    part: str
    runner: str
    why: str = ""


class Roster:
    """Who runs what, and why. It fills as a model is built, and like layers share a row."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._rows: dict[Row, bool] = {}  # Whether each is against what the user asked for.

    def takes(self, part: Part, obstacles: Iterable[str] = (), kind: str = "") -> bool:
        """Whether pagewarp runs a layer's `part`. `obstacles` is read only if the part is on."""
        name = f"{kind} {part.noun}".lstrip()
        if part.is_off:
            self.leave(name, f"{part.variable} is 0", is_asked_for=True)
        elif reasons := ", ".join(obstacles):
            self.leave(name, f"pagewarp does not take {reasons}")
        else:
            self._rows[Row(name, "pagewarp")] = False
            return True
        return False

    def leave(self, name: str, why: str, *, is_asked_for: bool = False) -> None:
        self._rows[Row(name, self._engine, why)] = not is_asked_for

    @property
    def rows(self) -> list[Row]:
        return list(self._rows)

    def report(self, inform: Callable[[str], None], warn: Callable[[str], None]) -> None:
        """Logs the table, as a warning if pagewarp had to leave something, and begins a new one."""
        rows, self._rows = self._rows, {}
        if not rows:
            return
        runs = any(row.runner == "pagewarp" for row in rows)
        table = [Row("part", "runs on", "why"), *rows]
        width = max(len(row.part) for row in table)
        lines = (f"  {part:{width}}  {runner:8}  {why}".rstrip() for part, runner, why in table)
        title = "pagewarp is running:" if runs else "pagewarp is not running:"
        (inform if runs and not any(rows.values()) else warn)("\n".join([title, *lines]))


def present(*tables: Mapping[str, object]) -> list[str]:
    """The obstacles that are there, from tables of their names and whether they are."""
    return [name for table in tables for name, is_there in table.items() if is_there]
