"""A run as sections of a page, in Markdown: the peers, the losses, and a table for each suite."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pagewarp._tools.bench.results import (
    LIBRARIES,
    OURS,
    RECORDED_MARK,
    TIE,
    Case,
    Run,
    library_of,
    mean_speedup,
    standing,
)
from pagewarp._tools.bench.table import escape, number, remarks


def markdown(run: Run) -> str:
    parts = [escape(f"One run of {run.setting}. {standing(run.cases)}."), _overview(run)]
    parts += map(escape, [*_peers(run), *remarks(run)])
    parts.append("### Where pagewarp is behind")
    if behind := sorted((x for x in run.cases if x.behind), key=lambda x: x.speedup or 0):
        parts += [f"Every speed-up under 1, even within {TIE}%:", _cases(behind)]
    else:
        parts.append("Nowhere in this run.")
    for suite, cases in run.suites.items():
        parts += [f"### Suite {escape(suite).replace('#', '&#35;')}", _cases(cases)]
    return "\n\n".join(parts) + "\n"


def _peers(run: Run) -> Iterator[str]:
    def among(variants: Iterable[str]) -> list[str]:
        libraries = set(map(library_of, variants)) - {OURS}
        return [library for library in LIBRARIES if library in libraries]

    packages = ({"cudnn": str(run.cudnn)} if run.cudnn else {}) | run.packages
    if timed := among(name for case in run.cases for name in case.us):
        names = (LIBRARIES[x] + (f" ({packages[x]})" if x in packages else "") for x in timed)
        yield f"Timed alongside: {', '.join(names)}."
    if recorded := among(name for case in run.cases for name in case.recorded):
        names = (LIBRARIES[library] + RECORDED_MARK for library in recorded)
        yield f"Recorded earlier, and not timed alongside: {', '.join(names)}."


def _overview(run: Run) -> str:
    def row(suite: str, cases: list[Case]) -> list[str]:
        speedups = [case.speedup for case in cases if case.speedup]
        figures = mean_speedup(cases), min(speedups, default=None), max(speedups, default=None)
        return [escape(suite), str(len(cases)), *(number(figure, 2) for figure in figures)]

    rows = [row(suite, cases) for suite, cases in run.suites.items()]
    return _table(["Suite"], ["Workloads", "Mean speed-up", "Least", "Most"], rows)


def _cases(cases: list[Case]) -> str:
    """Where the best time is a recorded one, two more columns compare with this run's best."""
    leaning = any(case.best_peer and case.best_peer.recorded for case in cases)
    figures = ["pagewarp, µs", "Best peer, µs", "Speed-up"]
    figures += ["Best alongside, µs", "Speed-up"] if leaning else []
    rows = []
    for case in cases:
        row = [escape(case.name), escape(case.shape), number(case.ours), *_comparison(case)]
        rows.append(row + _comparison(replace(case, recorded={})) if leaning else row)
    return _table(["Workload", "Shape"], figures, rows)


def _comparison(case: Case) -> list[str]:
    peer, speedup = case.best_peer, number(case.speedup, 2)
    time = escape(f"{peer.name}{peer.mark} {number(peer.us)}") if peer else "none"
    return [time, f"**{speedup}**" if case.behind else speedup]


def _table(labels: list[str], figures: list[str], rows: Sequence[list[str]]) -> str:
    rule = ["---"] * len(labels) + ["--:"] * len(figures)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [labels + figures, rule, *rows])
