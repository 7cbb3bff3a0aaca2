"""A run's form in results.json. People edit and pass on that file, so all of it is checked."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from pagewarp._tools.bench.json_fields import (
    BadField,
    Fields,
    check_keys,
    expect,
    show,
    without_repeats,
)
from pagewarp._tools.bench.results import LIBRARIES, Case, Run, library_of
from pagewarp._tools.messages import one_line

LONGEST_TEXT = 1000
LEAST_TIME, MOST_TIME = 1e-9, 1e15  # Microseconds. Any ratio of two can be drawn.

# Takes a key, for the complaint, and its value. Returns what the run is to hold.
Reader = Callable[[str, Any], Any]


def to_json(run: Run) -> str:
    fields = dataclasses.asdict(run).items()
    return json.dumps({key: value for key, value in fields if value != {}}, indent=1) + "\n"


def from_json(text: str) -> Run:
    """Raises BadField unless the text has the form that `to_json` writes.

    Every string comes back as one line of visible characters, which no renderer would obey.
    """
    try:
        fields = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise BadField(f"not JSON ({error})") from None
    except (RecursionError, ValueError):
        raise BadField("too deeply nested, or a number is too long") from None
    readers: dict[str, Reader] = {
        "device": _text,
        "pagewarp": _text,
        "torch": _text,
        "cudnn": _optional(_count),
    }
    readers["cases"] = _cases
    optional = dict.fromkeys(["packages", "absent"], _by_variant(_text))
    return Run(**_read("a run", fields, readers | optional, required=[*readers]))


def _cases(key: str, value: Any) -> list[Case]:
    expect(isinstance(value, list) and value, key, value, "a list of one or more")
    needed = {"name": _text, "suite": _text, "shape": _text, "flops": _count, "bytes": _count}
    readers = needed | {
        "us": _by_variant(_time),
        "notes": _by_variant(_note),
        "recorded": _by_variant(_time),
        "target": _optional(_time),
        "failure": _optional(_text),
    }
    cases = []
    for number, fields in enumerate(value, start=1):
        try:
            cases.append(Case(**_read("a case", fields, readers, required=[*needed])))
        except BadField as cause:
            raise BadField(f"in case {number}, {cause}") from None
    return cases


def _read(kind: str, fields: Any, readers: dict[str, Reader], required: list[str]) -> Fields:
    expect(isinstance(fields, dict), "it", fields, "an object")
    check_keys(fields, kind, readers, required)
    return {key: readers[key](key, value) for key, value in fields.items()}


def _optional(reader: Reader) -> Reader:
    return lambda key, value: None if value is None else reader(key, value)


def _by_variant(reader: Reader) -> Reader:
    def read(key: str, table: Any) -> Fields:
        expect(isinstance(table, dict), key, table, "an object")
        variant, expected = f"a variant in {key}", f"one of {', '.join(LIBRARIES)}"
        for name in table:
            expect(library_of(name) in LIBRARIES, variant, name, expected)
        return {
            _text(variant, name): reader(f"{key}[{show(name)}]", value)
            for name, value in table.items()
        }

    return read


def _text(key: str, value: Any) -> str:
    fits = isinstance(value, str) and len(value) <= LONGEST_TEXT
    expect(fits, key, value, f"a string of up to {LONGEST_TEXT} characters")
    return one_line(value)


def _note(key: str, value: Any) -> Any:
    return value if _is_number(value) else _text(key, value)


def _count(key: str, value: Any) -> Any:
    expect(_is_number(value) and 0 < value < 2**128, key, value, "a positive number")
    return value


def _time(key: str, value: Any) -> float:
    fits = _is_number(value) and LEAST_TIME <= value <= MOST_TIME
    expect(fits, key, value, f"microseconds from {LEAST_TIME:g} to {MOST_TIME:g}")
    return float(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
