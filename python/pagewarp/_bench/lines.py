"""Turns one line of a workload file into a workload, or says what is wrong with it."""

import difflib
import json
from collections.abc import Collection
from typing import Any

from pagewarp._bench.workloads import DTYPES, Attention, Product, Sequences, Workload

ATTENTION_KEYS = "seqs", "heads", "dim", "page", "causal", "window", "shared", "dtype"
PRODUCT_KEYS = "groups", "rows", "n", "k", "ragged"

LONGEST_LABEL = 64
MOST_GROUPS = 2**16
# These three are the library's own limits.
MOST_SEQUENCES = 2**22
MOST_TOKENS = 2**28
MOST_ROWS = 2**30

Fields = dict[str, Any]


class BadLine(Exception):
    pass


def parse(line: str, default_name: str) -> Workload:
    fields = _fields(line)
    name = _label("name", fields.pop("name", default_name))
    grouped = "seqs" not in fields and any(key in fields for key in PRODUCT_KEYS)
    suite = _label("suite", fields.pop("suite", "gemm" if grouped else Attention.suite))
    if grouped or suite == "gemm":
        return _product(name, suite, fields)
    workload = _attention(name, suite, fields)
    _check_sizes(workload)
    _check_options(workload)
    return workload


def _fields(line: str) -> Fields:
    """A null counts as left out, since data frames write one for every missing value."""
    try:
        fields = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadLine(f"not JSON ({cause}); expected one whole object on each line") from None
    except (RecursionError, ValueError):
        raise BadLine("too deeply nested, or a number is too long") from None
    _expect(isinstance(fields, dict), "the line", fields, "one object on each line")
    return {key: value for key, value in fields.items() if value is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        if key in fields:
            raise BadLine(f"{_show(key)} is given twice")
        fields[key] = value
    return fields


def _attention(name: str, suite: str, fields: Fields) -> Attention:
    _check_keys(fields, "attention", ATTENTION_KEYS, required=["seqs"])
    runs = fields["seqs"]
    _expect(isinstance(runs, list) and runs, "seqs", runs, "a list of [count, queries, keys]")
    heads, kv_heads = _pair("heads", fields.get("heads", [Attention.heads, Attention.kv_heads]))
    dim, value_dim = _pair("dim", fields.get("dim", Attention.dim))
    causal = fields.get("causal", Attention.causal)
    _expect(isinstance(causal, bool), "causal", causal, "true or false")
    backward = suite.casefold() == "backward"
    unambiguous = backward or "backward" not in suite.casefold()
    _expect(unambiguous, "suite", suite, '"backward" alone, as any other suite runs forward')
    return Attention(
        tuple(_sequences(f"seqs[{index}]", run, causal) for index, run in enumerate(runs)),
        name=name,
        suite=suite,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=value_dim,
        page=_integer("page", fields.get("page", 0), least=0),
        causal=causal,
        window=_integer("window", fields.get("window", 0), least=0),
        shared=_integer("shared", fields.get("shared", 0), least=0),
        dtype=DTYPES[_choice("dtype", fields.get("dtype", "bfloat16"), DTYPES)],
        backward=backward,
    )


def _sequences(key: str, value: Any, causal: bool) -> Sequences:
    shaped = isinstance(value, list) and len(value) == 3
    _expect(shaped, key, value, "a list [count, queries, keys]")
    run = Sequences(*(_integer(f"{key}[{index}]", item) for index, item in enumerate(value)))
    _expect(run.queries <= run.keys or not causal, key, value, "no more queries than keys")
    return run


def _check_sizes(load: Attention) -> None:
    for what, count, most in (
        ("sequences", load.batch, MOST_SEQUENCES),
        ("queries", load.total_queries, MOST_TOKENS),
        ("keys", load.total_keys, MOST_TOKENS),
        ("queries times heads", load.total_queries * load.heads, MOST_ROWS),
    ):
        if count > most:
            raise BadLine(f"the batch has {count} {what}; expected at most {most}")

    heads, widths = [load.heads, load.kv_heads], [load.dim, load.value_dim]
    _expect(load.heads % load.kv_heads == 0, "heads", heads, "the second to divide the first")
    if load.fp8:
        step, most, expected = 16, 256, "multiples of 16 up to 256 in e4m3"
    elif load.backward:
        step, most, expected = 8, 256, "multiples of 8 up to 256 in a backward pass"
    elif load.latent:
        return
    else:
        step, most, expected = 8, 512, "multiples of 8 up to 512, or [576, 512]"
    _expect(all(width % step == 0 and width <= most for width in widths), "dim", widths, expected)


def _check_options(load: Attention) -> None:
    if load.backward:
        _expect(not load.page, "page", load.page, "0 in a backward pass")
        _expect(not load.fp8, "dtype", "e4m3", "a 16-bit type in a backward pass")
    if load.latent:
        _expect(load.page, "page", 0, "a page size for latent attention")
    if load.window:
        _expect(load.causal, "window", load.window, "0 without a causal mask")
    if load.shared:
        _expect(load.page, "page", 0, "a page size with a shared prefix")
        _expect(not load.window, "window", load.window, "0 with a shared prefix")
        whole_pages = load.shared % load.page == 0
        _expect(whole_pages, "shared", load.shared, f"a multiple of the page size, {load.page}")
        room = max(0, min(run.keys - run.queries for run in load.seqs))
        expected = f"at most {room}, the fewest keys before a sequence's queries"
        _expect(load.shared <= room, "shared", load.shared, expected)


def _product(name: str, suite: str, fields: Fields) -> Product:
    _check_keys(fields, "a grouped product", PRODUCT_KEYS, required=["groups", "rows", "n", "k"])
    forward = "backward" not in suite.casefold()
    _expect(forward, "suite", suite, 'another for a product; "ragged": "k" times its gradient')
    groups = _integer("groups", fields["groups"], most=MOST_GROUPS)
    ragged = _choice("ragged", fields.get("ragged", "m"), ["m", "k"])
    sizes = {key: _integer(key, fields[key]) for key in ("rows", "n", "k")}
    for key in ("n", "k") if ragged == "m" else sizes:
        _expect(sizes[key] % 8 == 0, key, sizes[key], "a multiple of 8")
    return Product(name, suite, groups, ragged=ragged, **sizes)


def _check_keys(fields: Fields, kind: str, keys: Collection[str], required: list[str]) -> None:
    known = ["name", "suite", *keys]
    for key in fields:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8)
            hint = f'did you mean "{close[0]}"?' if close else f"expected {', '.join(known)}"
            raise BadLine(f"{_show(key)} is not a key of {kind}; {hint}")
    for key in required:
        if key not in fields:
            raise BadLine(f"{key} is missing, and {kind} needs it")


def _label(key: str, value: Any) -> str:
    text = value.strip() if isinstance(value, str) else ""
    fits = 0 < len(text) <= LONGEST_LABEL and text.isprintable()
    _expect(fits, key, value, f"a string of 1 to {LONGEST_LABEL} printable characters")
    return text


def _integer(key: str, value: Any, least: int = 1, most: int = MOST_TOKENS) -> int:
    """16.0 will do: a data frame turns a column with gaps into floats."""
    whole = type(value) is int or (type(value) is float and value.is_integer())
    _expect(whole and least <= value <= most, key, value, f"an integer from {least} to {most}")
    return int(value)


def _pair(key: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, list) else [value, value]
    _expect(len(pair) == 2, key, value, "an integer, or a list of two")
    return _integer(key, pair[0]), _integer(key, pair[1])


def _choice(key: str, value: Any, choices: Collection[str]) -> str:
    _expect(value in list(choices), key, value, " or ".join(map(_show, choices)))
    return str(value)


def _expect(condition: object, key: str, value: Any, expected: str) -> None:
    if not condition:
        raise BadLine(f"{key} is {_show(value)}; expected {expected}")


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
