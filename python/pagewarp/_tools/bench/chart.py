"""A run as a chart: a bar from 1 for each workload's speed-up, in columns of suites.

Lengths are in points, from the top left. The ground is opaque, to suit light and dark pages alike.
"""

import math
import textwrap
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from pagewarp._tools.bench.results import RECORDED_NOTE, Case, Run, mean_speedup, standing

MOST_COLUMNS = 3
ROWS_OF_ONE_COLUMN = 14
LEAST_WIDTH = 480
MARGIN, GUTTER, HEADER, FOOTER = 14, 18, 50, 12
ROW, BAR = 12, 8
LEAST_BARS_WIDTH, VALUE_WIDTH = 96, 36
FONT_SIZE, SMALL_SIZE = 8.5, 7.5
SMALL_LETTER = 4.2  # Its width, on average.
PNG_DPI = 192
MOST_PIXELS, MOST_AREA = 30_000, 1e8  # Of the PNG: its height, and its height times its width.
MOST_CASES = 2000
LONGEST_NAME = 80

INK, FAINT, BAND = "#1f2328", "#59636e", "#eef1f4"
AHEAD, BEHIND = "#1f6fc5", "#c8480b"  # Told apart under the common kinds of color blindness.

STYLE: dict[Any, Any] = {
    "font.size": FONT_SIZE,
    "text.parse_math": False,  # A dollar in a name is a dollar.
    "svg.fonttype": "none",
    "svg.hashsalt": "pagewarp",  # With no date either, the same run gives the same file.
}

Suites = dict[str, list[Case]]


def why_none(run: Run) -> str | None:
    if len(run.cases) > MOST_CASES:
        return f"A chart holds up to {MOST_CASES} workloads; name some with --redraw"
    return None if mean_speedup(run.cases) else "No workload has a speed-up to chart"


def draw(run: Run, paths: Iterable[Path]) -> None:
    """In the format of each path's suffix. `why_none` must have no objection."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # It warns of each such character several times. The SVG leaves them to its viewer's fonts.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        figure = _Chart(run).figure
        width, height = figure.get_size_inches()
        dpi = min(PNG_DPI, MOST_PIXELS / height, math.sqrt(MOST_AREA / (width * height)))
        for path in paths:
            figure.savefig(path, dpi=dpi, metadata={"Date": None})


def _rows(suites: Suites) -> int:
    return sum(1 + len(cases) for cases in suites.values())


def _columns(suites: Suites) -> list[Suites]:
    """The longest suites go first, each to the shortest column. A column keeps the run's order."""
    count = min(MOST_COLUMNS, len(suites), math.ceil(_rows(suites) / ROWS_OF_ONE_COLUMN))
    columns: list[Suites] = [{} for _ in range(count)]
    for name in sorted(suites, key=lambda name: -len(suites[name])):
        min(columns, key=_rows)[name] = suites[name]
    return [{name: suites[name] for name in suites if name in column} for column in columns]


def _short(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "..."


def _width(name: str, weight: str = "normal") -> float:
    font = FontProperties(size=FONT_SIZE, weight=weight)
    return float(text_to_path.get_text_width_height_descent(_short(name), font, ismath=False)[0])


def _notes(run: Run, letters: int) -> list[str]:
    """The lines under the bars."""
    best = {peer.name + peer.mark for case in run.cases if (peer := case.best_peer)}
    text = f"{standing(run.cases)}. Best peers: {', '.join(sorted(best, key=str.lower))}."
    lines = textwrap.wrap(text, letters, break_on_hyphens=False)
    return [*lines, RECORDED_NOTE] if run.leans_on_records else lines


class _Chart:
    def __init__(self, run: Run) -> None:
        columns = _columns(run.suites)
        names = [_width(case.name) for case in run.cases]
        self._names_width = 8 + max(*names, *(_width(suite, "bold") for suite in run.suites))
        gaps = 2 * MARGIN + GUTTER * (len(columns) - 1)
        needed = self._names_width + LEAST_BARS_WIDTH + VALUE_WIDTH
        self._column_width = max(needed, (LEAST_WIDTH - gaps) / len(columns))
        width = gaps + len(columns) * self._column_width
        notes = _notes(run, int((width - 2 * MARGIN) / SMALL_LETTER))
        height = HEADER + ROW * (max(map(_rows, columns)) + len(notes)) + FOOTER

        # On a logarithmic scale, half as fast is as long a bar as twice as fast.
        logs = [math.log(case.speedup) for case in run.cases if case.speedup]
        low, high = min(-0.05, *logs), max(0.2, *logs)
        self._scale = (self._column_width - self._names_width - VALUE_WIDTH) / (high - low)
        self._parity = self._names_width - low * self._scale

        self.figure = Figure(figsize=(width / 72, height / 72), facecolor="white")
        self._axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        self._axes.set_axis_off()
        self._captions(run, notes, height)
        for index, column in enumerate(columns):
            left, top = MARGIN + index * (self._column_width + GUTTER), HEADER
            for name, cases in column.items():
                self._suite(name, cases, left, top)
                top += ROW * (1 + len(cases))

    def _captions(self, run: Run, notes: list[str], height: float) -> None:
        title = f"Speed-up over the best peer: {mean_speedup(run.cases):.2f} in the geometric mean"
        self._text(MARGIN, 19, title, size=12, weight="bold")
        self._text(MARGIN, 35, run.setting, color=FAINT)
        for index, note in enumerate(notes, start=1 - len(notes)):
            self._text(MARGIN, height - FOOTER + ROW * index, note, color=FAINT, size=SMALL_SIZE)

    def _suite(self, name: str, cases: list[Case], left: float, top: float) -> None:
        self._box(left - 3, top + 0.5, self._column_width + 6, ROW - 1, BAND)
        self._text(left, top + ROW / 2, _short(name), weight="bold")
        if mean := mean_speedup(cases):
            self._value(left, top + ROW / 2, mean, weight="bold")
        for index, case in enumerate(cases):
            self._case(case, left, top + ROW * (index + 1.5))
        self._box(left + self._parity - 0.3, top + ROW, 0.6, ROW * len(cases), FAINT)

    def _case(self, case: Case, left: float, middle: float) -> None:
        self._text(left, middle, _short(case.name))
        right, speedup, peer = left + self._column_width, case.speedup, case.best_peer
        if speedup is None or peer is None:
            reason = "no peer" if case.ours else "no time"
            self._text(right, middle, reason, color=FAINT, ha="right")
            return
        length = math.log(speedup) * self._scale
        color = BEHIND if speedup < 1 else AHEAD
        self._box(left + self._parity, middle - BAR / 2, length, BAR, color)
        self._value(left, middle, speedup)
        room = self._column_width - self._parity - VALUE_WIDTH
        if case.behind and SMALL_LETTER * len(peer.name) <= room + 4:
            self._text(left + self._parity + 3, middle, peer.name, color=BEHIND, size=SMALL_SIZE)
        if peer.recorded:
            self._text(right, middle, peer.mark, color=FAINT, ha="right")

    def _value(self, left: float, middle: float, speedup: float, weight: str = "normal") -> None:
        color = BEHIND if round(speedup, 2) < 1 else INK
        right = left + self._column_width - 6
        self._text(right, middle, f"{speedup:.2f}", color=color, weight=weight, ha="right")

    def _text(self, x: float, middle: float, text: str, color: str = INK, **options: Any) -> None:
        self._axes.text(x, middle + 0.35 * FONT_SIZE, text, color=color, **options)

    def _box(self, x: float, y: float, width: float, height: float, color: str) -> None:
        self._axes.add_patch(Rectangle((x, y), width, height, facecolor=color, linewidth=0))
