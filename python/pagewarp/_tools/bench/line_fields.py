"""The values that a line of a workload file may hold, of whatever kind it is."""

from collections.abc import Collection
from typing import Any

from pagewarp._tools.bench.json_fields import BadField, expect, show
from pagewarp._tools.bench.workloads import Ragged, Sequences

LABEL_KEYS = "name", "suite"

# The library's own limits.
MOST_SEQUENCES = 2**22
MOST_TOKENS = 2**28
MOST_ROWS = 2**30


def integer(key: str, value: Any, least: int = 1, most: int = MOST_TOKENS) -> int:
    """16.0 will do: a data frame turns a column with gaps into floats."""
    whole = type(value) is int or (type(value) is float and value.is_integer())
    expect(whole and least <= value <= most, key, value, f"an integer from {least} to {most}")
    return int(value)


def multiple(key: str, value: Any, step: int, most: int) -> int:
    count = integer(key, value, step, most)
    expect(count % step == 0, key, value, f"a multiple of {step}")
    return count


def pair(key: str, value: Any) -> tuple[int, int]:
    both = value if isinstance(value, list) else [value, value]
    expect(len(both) == 2, key, value, "an integer, or a list of two")
    return integer(key, both[0]), integer(key, both[1])


def flag(key: str, value: Any) -> bool:
    expect(isinstance(value, bool), key, value, "true or false")
    return bool(value)


def choice(key: str, value: Any, choices: Collection[str]) -> str:
    expect(value in list(choices), key, value, " or ".join(map(show, choices)))
    return str(value)


def sequences(runs: Any, causal: bool = True) -> tuple[Sequences, ...]:
    expect(isinstance(runs, list) and runs, "seqs", runs, "a list of [count, queries, keys]")
    return tuple(_run(f"seqs[{index}]", run, causal) for index, run in enumerate(runs))


def check_batch(load: Ragged, heads: int) -> None:
    for what, count, most in (
        ("sequences", load.batch, MOST_SEQUENCES),
        ("queries", load.total_queries, MOST_TOKENS),
        ("keys", load.total_keys, MOST_TOKENS),
        ("queries times heads", load.total_queries * heads, MOST_ROWS),
    ):
        if count > most:
            raise BadField(f"the batch has {count} {what}; expected at most {most}")


def _run(key: str, value: Any, causal: bool) -> Sequences:
    shaped = isinstance(value, list) and len(value) == 3
    expect(shaped, key, value, "a list [count, queries, keys]")
    run = Sequences(*(integer(f"{key}[{index}]", item) for index, item in enumerate(value)))
    expect(run.queries <= run.keys or not causal, key, value, "no more queries than keys")
    return run
