"""A run as a table, for a terminal and in Markdown."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pagewarp._tools.bench.results import (
    LIBRARIES,
    RECORDED_NOTE,
    Case,
    Run,
    library_of,
    mean_speedup,
)

UNLIMITED_WIDTH = 1000
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$]|:(?=//)|(?<=www)\.")  # The last two start links.


class Column(NamedTuple):
    title: str
    numeric: bool = True


def show(run: Run) -> None:
    """Nothing is cut off: a terminal folds what is too wide for it, and a pipe has no width."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    columns = _columns(run)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for title, numeric in columns:
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for suite, cases in run.suites.items():
        table.add_row(*map(Text, _suite_row(suite, cases)), style="bold")
        for case in cases:
            name, *cells = _case_row(case)[: len(columns)]
            style = "red" if not case.sound else "yellow" if case.behind else None
            table.add_row(*map(Text, [f"  {name}", *cells]), style=style)
    console.print(_heading(run), end="\n\n", soft_wrap=True)
    console.print(table)
    console.print("", *remarks(run), sep="\n", soft_wrap=True)


def markdown(run: Run) -> str:
    columns = _columns(run)

    def line(cells: Sequence[str]) -> str:
        padded = [*cells, *[""] * len(columns)][: len(columns)]
        return f"| {' | '.join(padded)} | "

    rule = ["--:" if column.numeric else "---" for column in columns]
    lines = [line([column.title for column in columns]) + "Shape |", line(rule) + "--- |"]
    for suite, cases in run.suites.items():
        bold = [cell and f"**{escape(cell)}**" for cell in _suite_row(suite, cases)]
        lines.append(line(bold) + "|")
        for case in cases:
            lines.append(line([*map(escape, _case_row(case))]) + f"{escape(case.shape)} |")
    paragraphs = [escape(_heading(run)), "\n".join(lines), *map(escape, remarks(run))]
    return "\n\n".join(paragraphs) + "\n"


def escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def _heading(run: Run) -> str:
    return f"Microseconds a call: {run.setting}"


def _columns(run: Run) -> list[Column]:
    columns = [
        Column("Workload", numeric=False),
        Column("Speed-up"),
        Column("pagewarp"),
        Column("Best peer", numeric=False),
        Column("Its time"),
    ]
    return [*columns, Column("Target")] if any(case.target for case in run.cases) else columns


def number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _suite_row(suite: str, cases: list[Case]) -> list[str]:
    return [suite, number(mean_speedup(cases), 2)]


def _case_row(case: Case) -> list[str]:
    peer = case.best_peer
    return [
        case.name,
        number(case.speedup, 2),
        number(case.ours),
        peer.name + peer.mark if peer else "none",
        number(peer.us if peer else None),
        number(case.target),
    ]


def remarks(run: Run) -> list[str]:
    said = []
    if mean := mean_speedup(run.cases):
        compared = sum(case.speedup is not None for case in run.cases)
        said.append(
            f"Speed-up over the best peer: {mean:.2f} in the geometric mean, "
            f"over {compared} of {len(run.cases)} workloads."
        )
    if run.leans_on_records:
        said.append(RECORDED_NOTE)
    for library, reason in run.absent.items():
        said.append(f"{LIBRARIES[library_of(library)]} is not timed: {reason}")
    return said + [f"In {case.name}: {text}" for case in run.cases for text in case.problems]
