"""Turns one line of a workload file into a workload, or says what is wrong with it."""

import json
import unicodedata
from typing import Any

from pagewarp._tools.bench.experts import workload as experts
from pagewarp._tools.bench.indexer import workload as indexer
from pagewarp._tools.bench.json_fields import (
    BadField,
    Fields,
    check_keys,
    expect,
    without_repeats,
)
from pagewarp._tools.bench.line_fields import (
    LABEL_KEYS,
    check_batch,
    choice,
    flag,
    integer,
    pair,
    sequences,
)
from pagewarp._tools.bench.masks import workload as masks
from pagewarp._tools.bench.sparse import workload as sparse
from pagewarp._tools.bench.workloads import DTYPES, Attention, Product, Workload

ATTENTION_KEYS = (
    "seqs",
    "heads",
    "dim",
    "page",
    "causal",
    "window",
    "shared",
    "dtype",
    "q_dtype",
    "apart",
)
PRODUCT_KEYS = "groups", "rows", "n", "k", "ragged"
# A suite is any label, so it cannot say which of these a line is. The key "kind" does.
KINDS = {"masks": masks, "sparse": sparse, "indexer": indexer, "experts": experts}

LONGEST_LABEL = 64
MOST_GROUPS = 2**16


def parse(line: str, default_name: str) -> Workload:
    fields = _fields(line)
    name = _label("name", fields.pop("name", default_name))
    if "kind" in fields:
        return _of_kind(name, choice("kind", fields.pop("kind"), KINDS), fields)
    _check_needs_no_kind(fields)
    grouped = "seqs" not in fields and any(key in fields for key in PRODUCT_KEYS)
    suite = plain(_label("suite", fields.pop("suite", "gemm" if grouped else Attention.suite)))
    if grouped or suite == "gemm":
        return _product(name, suite, fields)
    workload = _attention(name, suite, fields)
    _check_sizes(workload)
    _check_options(workload)
    return workload


def plain(label: str) -> str:
    """Full-width letters as ordinary ones, and an accent as one character with its letter."""
    return unicodedata.normalize("NFKC", label)


def _fields(line: str) -> Fields:
    """A null counts as left out, since data frames write one for every missing value."""
    try:
        fields = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadField(f"not JSON ({cause}); expected one whole object on each line") from None
    except (RecursionError, ValueError):
        raise BadField("too deeply nested, or a number is too long") from None
    expect(isinstance(fields, dict), "the line", fields, "one object on each line")
    return {key: value for key, value in fields.items() if value is not None}


def _of_kind(name: str, kind: str, fields: Fields) -> Workload:
    suite = plain(_label("suite", fields.pop("suite", kind)))
    misleading = "backward" in suite.casefold() and not fields.get("backward")
    expect(not misleading, "suite", suite, 'another for a line without "backward": true')
    workload: Workload = KINDS[kind].parse(name, suite, fields)
    return workload


def _check_needs_no_kind(fields: Fields) -> None:
    for key in "mask", "top", "experts":
        if key in fields:
            kinds = " or ".join(f'"{kind}"' for kind in KINDS if key in KINDS[kind].KEYS)
            raise BadField(f'kind is missing, and "{key}" needs it; expected {kinds}')


def _attention(name: str, suite: str, fields: Fields) -> Attention:
    check_keys(fields, "attention", LABEL_KEYS + ATTENTION_KEYS, required=["seqs"])
    heads, kv_heads = pair("heads", fields.get("heads", [Attention.heads, Attention.kv_heads]))
    dim, value_dim = pair("dim", fields.get("dim", Attention.dim))
    causal = flag("causal", fields.get("causal", Attention.causal))
    dtype = choice("dtype", fields.get("dtype", "bfloat16"), DTYPES)
    q_dtypes = [dtype, "bfloat16"] if dtype == "e4m3" else [dtype]
    backward = suite.casefold() == "backward"
    unambiguous = backward or "backward" not in suite.casefold()
    expect(unambiguous, "suite", suite, '"backward" alone, as any other suite runs forward')
    return Attention(
        sequences(fields["seqs"], causal),
        name=name,
        suite=suite,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=value_dim,
        page=integer("page", fields.get("page", 0), least=0),
        causal=causal,
        window=integer("window", fields.get("window", 0), least=0),
        shared=integer("shared", fields.get("shared", 0), least=0),
        dtype=DTYPES[dtype],
        backward=backward,
        wide_queries=choice("q_dtype", fields.get("q_dtype", dtype), q_dtypes) != dtype,
        apart=flag("apart", fields.get("apart", False)),
    )


def _check_sizes(load: Attention) -> None:
    check_batch(load, load.heads)
    heads, widths = [load.heads, load.kv_heads], [load.dim, load.value_dim]
    expect(load.heads % load.kv_heads == 0, "heads", heads, "the second to divide the first")
    if load.fp8:
        step, most, expected = 16, 256, "multiples of 16 up to 256 in e4m3"
    elif load.backward:
        step, most, expected = 8, 256, "multiples of 8 up to 256 in a backward pass"
    elif load.latent:
        return
    else:
        step, most, expected = 8, 512, "multiples of 8 up to 512, or [576, 512]"
    expect(all(width % step == 0 and width <= most for width in widths), "dim", widths, expected)


def _check_options(load: Attention) -> None:
    if load.backward:
        expect(not load.page, "page", load.page, "0 in a backward pass")
        expect(not load.fp8, "dtype", "e4m3", "a 16-bit type in a backward pass")
    if load.latent:
        expect(load.page, "page", 0, "a page size for latent attention")
    if load.wide_queries:
        expect(load.page, "page", 0, "a page size for bfloat16 queries over e4m3")
    if load.window:
        expect(load.causal, "window", load.window, "0 without a causal mask")
    if load.shared:
        expect(load.page, "page", 0, "a page size with a shared prefix")
        expect(not load.window, "window", load.window, "0 with a shared prefix")
        whole_pages = load.shared % load.page == 0
        expect(whole_pages, "shared", load.shared, f"a multiple of the page size, {load.page}")
        room = max(0, min(run.keys - run.queries for run in load.seqs))
        expected = f"at most {room}, the fewest keys before a sequence's queries"
        expect(load.shared <= room, "shared", load.shared, expected)


def _product(name: str, suite: str, fields: Fields) -> Product:
    required = "groups", "rows", "n", "k"
    check_keys(fields, "a grouped product", LABEL_KEYS + PRODUCT_KEYS, required)
    forward = "backward" not in suite.casefold()
    expect(forward, "suite", suite, 'another for a product; "ragged": "k" times its gradient')
    groups = integer("groups", fields["groups"], most=MOST_GROUPS)
    ragged = choice("ragged", fields.get("ragged", "m"), ["m", "k"])
    sizes = {key: integer(key, fields[key]) for key in ("rows", "n", "k")}
    for key in ("n", "k") if ragged == "m" else sizes:
        expect(sizes[key] % 8 == 0, key, sizes[key], "a multiple of 8")
    return Product(name, suite, groups, ragged=ragged, **sizes)


def _label(key: str, value: Any) -> str:
    text = value.strip() if isinstance(value, str) else ""
    fits = 0 < len(text) <= LONGEST_LABEL and text.isprintable()
    expect(fits, key, value, f"a string of 1 to {LONGEST_LABEL} printable characters")
    return text
