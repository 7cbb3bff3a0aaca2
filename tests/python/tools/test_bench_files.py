"""The workloads of `pagewarp bench`: the built-in ones, and users' files, good and bad."""

import collections
import json

import pytest
import torch

from pagewarp._tools.bench import catalog
from pagewarp._tools.bench.checks import visible
from pagewarp._tools.bench.workloads import Attention, Product, Sequences
from pagewarp._tools.messages import Refusal

GOOD = '{"name": "décodage", "seqs": [[2, 1, 40]], "page": 16}'
PRODUCT = {"groups": 4, "rows": 64, "n": 16, "k": 32}
MASK = {"kind": "masks", "mask": "video", "tokens": 64, "size": 4}
SPARSE = {"kind": "sparse", "seqs": [[1, 1, 64]], "top": 16, "heads": 2}
INDEXER = SPARSE | {"kind": "indexer"}
EXPERTS = {"kind": "experts", "tokens": 4, "experts": 4, "topk": 2, "hidden": 32, "inner": 16}


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "w.jsonl").write_bytes(text.encode(encoding))
        return catalog.read(tmp_path / "w.jsonl")

    return from_text


def test_the_built_in_suites_and_their_records():
    workloads = catalog.read(catalog.BUILT_IN)
    assert collections.Counter(load.suite for load in workloads) == {
        "prefill": 17, "decode": 18, "mixed": 4, "prefix": 1, "fp8": 5, "mla": 5, "backward": 4,
        "gemm": 9, "masks": 8, "sparse": 8, "indexer": 5, "experts": 17, "experts-train": 2,
    }  # fmt: skip
    assert {load.name for load in workloads} > set(catalog.records("NVIDIA H100 80GB HBM3"))
    assert max(load.footprint for load in workloads) < 12 << 30


@pytest.mark.parametrize(
    "device_name", ["NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 3g.40gb"]
)
def test_other_cards_have_no_records(device_name):
    assert catalog.records(device_name) == {}


@pytest.mark.parametrize("window", [0, 1, 5, 20, 100])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 30), (12, 30), (30, 30)])
def test_work_is_counted_over_what_the_mask_leaves(queries, keys, window):
    load = Attention((Sequences(3, queries, keys),), heads=4, kv_heads=2, window=window)
    seen = visible(load, torch.arange(queries), queries, keys)
    assert load.flops == 3 * int(seen.sum()) * 4 * 512
    assert load.bytes == 3 * (int(seen.any(0).sum()) * 2 + queries * 4) * 512


def test_defaults(read):
    short = '{"seqs": [[1, 2, 3]], "heads": 4, "dim": 64.0, "window": null}'
    runs = (Sequences(1, 2, 3),)
    assert read(f'{{"seqs": [[1, 2, 3]]}}\n\n{short}\n{json.dumps(PRODUCT)}') == [
        Attention(runs, "line-1", "custom", heads=32, kv_heads=8, dim=128, value_dim=128, page=0),
        Attention(runs, "line-3", "custom", heads=4, kv_heads=4, dim=64, value_dim=64),
        Product("line-4", "gemm", ragged="m", **PRODUCT),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(read, encoding, newline):
    text = newline.join(["", GOOD + " ", " \t", GOOD.replace("déc", "c"), "", ""])
    assert [load.name for load in read(text, encoding)] == ["décodage", "codage"]


def test_a_legacy_encoding_is_named(read):
    with pytest.raises(Refusal, match="line 2: not valid UTF-8; save the file as UTF-8"):
        read("\n" + GOOD, "cp1252")


def attention(**fields):
    return json.dumps({"seqs": [[2, 4, 64]], **fields})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"seqs": [[1, 1, 1]]', "not JSON"),
        (f"[{attention()}]", "expected one object on each line"),
        ('{"page": 1, "page": 2}', '"page" is given twice'),
        (GOOD, 'the name "décodage" is taken by line 1'),
        ("{}", "seqs is missing"),
        (attention(haeds=4), '"haeds" is not a key of attention; did you mean "heads"?'),
        (attention(name=7), "name is 7; expected a string"),
        (attention(name="a\nb"), "printable characters"),
        (attention(head_dim=64), "is not a key of attention; expected name, suite, seqs"),
        (attention(kv_heads=2), "is not a key of attention; expected name, suite, seqs"),
        ('{"suite": "backward", "groups": 1, "rows": 8, "n": 8, "k": 8}', "another for a product"),
        (attention(suite="backwards"), "any other suite runs forward"),
        (attention(suite="back\u200bward"), r'suite is "back\u200bward"; expected a string'),
        (attention(suite="\uff47emm"), '"seqs" is not a key of a grouped product'),
        (attention(page="\uff11\uff16"), 'page is "\uff11\uff16"; expected an integer'),
        (attention(seqs=[]), "seqs is []; expected a list"),
        (attention(seqs=[1, 2, 3]), "seqs[0] is 1; expected a list [count, queries, keys]"),
        (attention(seqs=[[1, 0, 3]]), "seqs[0][1] is 0; expected an integer from 1"),
        (attention(seqs=[[1, 4, 3]]), "expected no more queries than keys"),
        (attention(seqs=[[2**23, 1, 1]]), "8388608 sequences; expected at most 4194304"),
        (attention(seqs=[[4, 1, 2**27]]), "536870912 keys; expected at most"),
        (attention(heads=[6, 4]), "expected the second to divide the first"),
        (attention(heads=[8, 4, 2]), "expected an integer, or a list of two"),
        (attention(dim=100), "dim is [100, 100]; expected multiples of 8 up to 512"),
        (attention(dim=72, dtype="e4m3"), "multiples of 16 up to 256"),
        (attention(dim=512, suite="backward"), "up to 256 in a backward pass"),
        (attention(dim=[576, 512]), "a page size for latent attention"),
        (attention(page="16"), 'page is "16"; expected an integer'),
        (attention(page=True), "page is true; expected an integer"),
        (attention(page=1.5), "page is 1.5; expected an integer"),
        (attention(page=16, suite="backward"), "page is 16; expected 0 in a backward pass"),
        (attention(dtype="e4m3", suite="backward"), "expected a 16-bit type"),
        (attention(dtype=["fp8"]), 'expected "bfloat16" or "float16" or "e4m3"'),
        (attention(causal="false"), "expected true or false"),
        (attention(causal=False, window=8), "expected 0 without a causal mask"),
        (attention(shared=16), "a page size with a shared prefix"),
        (attention(shared=16, page=16, window=8), "expected 0 with a shared prefix"),
        (attention(shared=24, page=16), "a multiple of the page size, 16"),
        (attention(shared=64, page=16), "shared is 64; expected at most 60"),
        ('{"groups": 2, "rows": 8, "n": 8}', "k is missing"),
        (json.dumps(PRODUCT | {"page": 1}), '"page" is not a key of a grouped product'),
        (json.dumps(PRODUCT | {"n": 12}), "n is 12; expected a multiple of 8"),
        (json.dumps(PRODUCT | {"rows": 9, "ragged": "k"}), "rows is 9; expected a multiple of 8"),
        (json.dumps(PRODUCT | {"ragged": "n"}), 'ragged is "n"; expected "m" or "k"'),
        (attention(apart=1), "apart is 1; expected true or false"),
        (attention(q_dtype="e4m3"), 'q_dtype is "e4m3"; expected "bfloat16"'),
        (attention(dtype="e4m3", q_dtype="bfloat16"), "a page size for bfloat16 queries"),
        (attention(top=8), 'kind is missing, and "top" needs it; expected "sparse" or "indexer"'),
        (attention(kind=["moe"]), 'kind is ["moe"]; expected "masks" or "sparse"'),
        (json.dumps(MASK | {"mask": "doc"}), 'mask is "doc"; expected "documents" or'),
        (json.dumps(MASK | {"tokens": 2**20}), "expected an integer from 1 to 131072"),
        (json.dumps(MASK | {"size": 0.1}), "size is 0.1; expected an integer from 1 to 64"),
        (json.dumps(MASK | {"heads": [6, 4]}), "the second to divide the first"),
        (json.dumps(MASK | {"suite": "backward"}), 'another for a line without "backward": true'),
        (json.dumps(SPARSE | {"page": 16}), '"page" is not a key of sparse attention'),
        (json.dumps(SPARSE | {"format": "ds-v4", "dim": 576}), "dim is 576; expected 512 in ds-v4"),
        (json.dumps(SPARSE | {"ratio": 4}), "ratio is 4; expected 1 without a window"),
        (json.dumps(SPARSE | {"seqs": [[2**23, 1, 1]]}), "8388608 sequences; expected at most"),
        (json.dumps(INDEXER | {"top": 8193}), "top is 8193; expected an integer from 1 to 8192"),
        (json.dumps(INDEXER | {"heads": None}), "heads is missing, and an indexer needs it"),
        (json.dumps(EXPERTS | {"topk": 5}), "topk is 5; expected an integer from 1 to 4"),
        (json.dumps(EXPERTS | {"tokens": 2**24}), "expected an integer from 1 to 8388608"),
        (json.dumps(EXPERTS | {"format": "int4"}), "inner is 16; expected an integer from 32"),
        (json.dumps(EXPERTS | {"hidden": 48}), "hidden is 48; expected a multiple of 32"),
        (json.dumps(EXPERTS | {"format": "mxfp4", "backward": True}), '"bfloat16" in a backward'),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_cause(read, line, cause):
    with pytest.raises(Refusal, match=r"w\.jsonl, line 3: ") as refusal:
        read(f"{GOOD}\n\n{line}\n")
    assert cause in str(refusal.value)


def test_many_bad_lines_are_reported_at_once(read):
    with pytest.raises(Refusal, match=r"(?s)line 1: .*line 10: [^\n]*\nand 15 more bad lines"):
        read("{}\n" * 25)


def test_a_file_of_another_kind_is_not_read_to_its_end(read):
    with pytest.raises(Refusal, match=r"and 990 more bad lines up to line 1000$"):
        read("x\n" * 10**6)


def test_a_file_may_have_16_mebibytes(read):
    line = attention().ljust(16 << 20)
    assert len(read(line)) == 1
    with pytest.raises(Refusal, match=r"w\.jsonl is larger than the limit of 16 MiB"):
        read(line + " ")


def wide(text):
    return "".join(chr(ord(c) + 0xFEE0) for c in text)


@pytest.mark.parametrize("suite", ["backward", "Backward", "decode", "fp8"])
def test_a_suite_in_full_width_letters_is_the_same_suite(read, suite):
    assert read(attention(suite=wide(suite))) == read(attention(suite=suite))


def test_a_name_is_chosen_however_it_is_spelled(read):
    workloads = read("\n".join([GOOD, attention(name=wide("b1")), attention(suite="fp8")]))
    for word, load in zip(["de\u0301codage", "b1", wide("fp8")], workloads, strict=True):
        assert catalog.choose(workloads, [word]) == [load]


def test_an_empty_or_absent_file(read, tmp_path):
    with pytest.raises(Refusal, match="holds no workload"):
        read("\n")
    with pytest.raises(Refusal, match=r"cannot read .*No such file"):
        catalog.read(tmp_path / "absent.jsonl")
