"""`pagewarp bench` from end to end: its progress, table, files and exit status."""

import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

import pagewarp
from pagewarp import flash_attn
from pagewarp.__main__ import _main
from pagewarp._core import ops
from pagewarp._tools.bench import catalog, chart, command, products
from pagewarp._tools.bench.batch import Batch
from pagewarp._tools.bench.runners import Runner
from pagewarp._tools.bench.saved import from_json, to_json
from pagewarp._tools.bench.workloads import Attention, Sequences

ROOT = Path(__file__).parents[3]
RELEASED = Path(__file__).with_name("bench_0_1_0")
DENSE = {"name": "dense", "seqs": [[1, 32, 32]], "heads": 2, "dim": 64}
PRODUCT = {"name": "product", "groups": 3, "rows": 32, "n": 16, "k": 16}
FILES = ["chart.png", "chart.svg", "results.json", "results.md"]


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder. Workloads, if given, go in a file."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, workloads=(), device="cpu"):
        if workloads:
            Path("w.jsonl").write_text("\n".join(map(json.dumps, workloads)))
            arguments = *arguments, "--workloads", "w.jsonl", "--device", device
        monkeypatch.setattr(sys, "argv", ["pagewarp", "bench", *arguments])
        status = 0
        try:
            _main()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def saved(name, folder="pagewarp-bench"):
    return Path(folder, name).read_text(encoding="utf-8")


def cases():
    return {case["name"]: case for case in json.loads(saved("results.json"))["cases"]}


def chart_texts():
    return [node.text for node in ElementTree.fromstring(saved("chart.svg")).iterfind(".//{*}text")]


def test_a_run_writes_a_table_json_and_a_chart(bench, device):
    result = bench(workloads=[DENSE, PRODUCT], device=device)
    assert result.status == 0
    assert sorted(os.listdir("pagewarp-bench")) == FILES
    assert re.search(r"^\[1/2\] dense .* µs .*\n\[2/2\] product .* µs", result.err, re.MULTILINE)
    assert not set(result.out + result.err) & set("\r\x1b")
    assert Path("pagewarp-bench/chart.png").read_bytes().startswith(b"\x89PNG")
    assert list(cases()) == ["dense", "product"]
    for name, case in cases().items():
        ours = case["us"].pop("ours")
        speedup = f"{min(case['us'].values()) / ours:.2f}"
        assert re.search(rf"{name} +{speedup} +{ours:.1f} ", result.out)
        assert f"| {name} | {speedup} | {ours:.1f} |" in saved("results.md")
        assert {name, speedup} < set(chart_texts())


def test_redrawing_gives_the_same_files(bench):
    table = bench(workloads=[DENSE, PRODUCT]).out
    assert bench("--redraw", "pagewarp-bench/results.json", "--out", "a/b").out == table
    for name in "chart.svg", "results.md":
        assert saved(name, "a/b") == saved(name)
    assert bench("gemm", "--redraw", "pagewarp-bench/results.json").status == 0
    assert "dense" not in chart_texts()
    assert "dense" in cases()


@pytest.mark.parametrize("text", ["", "[]", '{"cases": []}', json.dumps(DENSE)])
def test_redrawing_refuses_another_file(bench, text):
    Path("other.json").write_text(text)
    assert "other.json is not a results.json" in bench("--redraw", "other.json").status


def write_run(copies=1, case=(), **changes):
    """With every key that version 0.1.0 writes."""
    case = {
        "name": "a", "suite": "b", "shape": "c", "flops": 1, "bytes": 1,
        "us": {"ours/plan": 2.0}, "notes": {"ours/plan": 0.002, "fa2": "failed: d"},
        "recorded": {"fa3": 3.0}, "target": 2.5, "failure": None,
    } | dict(case)  # fmt: skip
    run = {"device": "CPU", "pagewarp": "0", "torch": "0", "cudnn": None, "cases": [case] * copies}
    Path("edited.json").write_text(json.dumps(run | changes, indent=1) + "\n")
    return "--redraw", "edited.json", "--out", "pagewarp-bench"


def test_a_saved_run_opens_whole(bench):
    write_run(cudnn=91900, case={"failure": "é"})
    text = Path("edited.json").read_text()
    assert to_json(from_json(text)) == text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"comment": ""}, '"comment" is not a key of a run; expected device, pagewarp'),
        ({"case": {"note": 1}}, 'in case 1, "note" is not a key of a case; did you mean "notes"?'),
        ({"cases": [{"name": "a"}]}, "in case 1, suite is missing"),
        ({"cases": [3]}, "in case 1, it is 3; expected an object"),
        ({"cases": {}}, "cases is {}; expected a list"),
        ({"device": ["\x1b"]}, r'device is ["\u001b"]; expected a string'),
        ({"device": "x" * 1001}, "expected a string of up to 1000 characters"),
        ({"cudnn": "9"}, 'cudnn is "9"; expected a positive number'),
        ({"case": {"shape": 5}}, "shape is 5; expected a string"),
        ({"case": {"failure": {}}}, "failure is {}; expected a string"),
        ({"case": {"target": ""}}, 'target is ""; expected microseconds'),
        ({"case": {"us": []}}, "us is []; expected an object"),
        ({"case": {"us": {"xla": 1}}}, 'a variant in us is "xla"; expected one of ours, fa3'),
        ({"case": {"us": {"ours": 1e-320}}}, 'us["ours"] is 1e-320; expected microseconds'),
        ({"case": {"recorded": {"fa3": 10**400}}}, 'recorded["fa3"] is 1000'),
    ],
)
def test_redrawing_names_the_field_that_is_wrong(bench, changes, cause):
    assert cause in bench(*write_run(**changes)).status


def test_redrawing_refuses_a_repeated_key(bench):
    Path("twice.json").write_text('{"device": "a", "device": "b"}')
    assert '"device" is given twice' in bench("--redraw", "twice.json").status


@pytest.mark.parametrize("option", ["--workloads", "--redraw"])
def test_an_endless_file_is_refused(bench, option):
    assert "/dev/zero is larger than the limit of 16 MiB" in bench(option, "/dev/zero").status


def test_all_the_text_of_a_saved_run_stays_text(bench):
    text = "\x1b[2J\n# \r\t\x00\x9b\u2028\u202e\ud800\uffff[red]$\\a$<b>&"
    spelled = r"\x1b[2J\x0a# \x0d\x09\x00\x9b\u2028\u202e\ud800\uffff[red]$\a$<b>&"
    case = dict.fromkeys(["name", "suite", "shape", "failure"], text)
    case["notes"] = {f"fa2/{text}": text}
    result = bench(*write_run(case=case, device=text, pagewarp=text, torch=text))
    assert result.status == 0
    setting = f"pagewarp {spelled} on {spelled}, with PyTorch {spelled}"
    assert {spelled, setting} < set(chart_texts())

    page = MarkdownIt().enable("table").parse(saved("results.md"))
    pieces = [piece for block in page for piece in block.children or ()]
    assert {piece.type for piece in pieces} == {"text", "strong_open", "strong_close"}
    for shown in result.out, "\n".join(piece.content for piece in pieces):
        assert f"Microseconds a call: {setting}\n" in shown
        assert f"In {spelled}: not run: {spelled}\n" in shown
        assert f"In {spelled}: FlashAttention-2 ({spelled}) {spelled}" in shown
        assert shown.replace("\n", "").isprintable()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_script_that_the_font_lacks_brings_no_warnings(bench):
    assert "解码" in bench(*write_run(case={"name": "解码"})).out
    assert "解码" in chart_texts()


def test_an_address_does_not_become_a_link(bench):
    bench(*write_run(device="https://example.com www.example.com"))
    assert r"https\://example.com www\.example.com" in saved("results.md")


def test_a_chart_keeps_to_a_size_that_can_be_drawn(bench, monkeypatch):
    assert bench(*write_run(case={"name": "W" * 1000})).status == 0
    assert "W" * 77 + "..." in chart_texts()
    monkeypatch.setattr(chart, "MOST_CASES", 2)
    assert "A chart holds up to 2 workloads" in bench(*write_run(copies=3)).err
    assert os.listdir("pagewarp-bench") == ["results.md"]


def test_names_stay_text(bench):
    name = r"[/red] :x: $\a$ *b*|<i>"
    result = bench(workloads=[PRODUCT | {"name": name, "suite": "[bold]$x$"}])
    assert name in result.out
    assert "[bold]$x$" in result.out
    assert r"| \[/red\] :x: \$\\a\$ \*b\*\|\<i\> |" in saved("results.md")
    assert {name, "[bold]$x$"} < set(chart_texts())


def test_an_ascii_terminal_gets_the_table_too(bench, monkeypatch):
    with open("out.txt", "w", encoding="ascii") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        assert bench(workloads=[PRODUCT | {"name": "étape"}]).status == 0
    assert r"\xe9tape" in Path("out.txt").read_text()


def test_listing_and_choosing(bench):
    assert len(bench("--list").out.splitlines()) == 103
    rows = [line.split()[1] for line in bench("--list", "e8-up", "prefix").out.splitlines()]
    assert rows == ["prefix8k-b64", "e8-up"]
    assert "did you mean decode" in bench("decod").status
    assert "--workloads" in bench("mine.jsonl").status
    assert os.listdir() == []


def test_a_bad_last_line_stops_everything(bench):
    result = bench(workloads=[DENSE, PRODUCT | {"n": 0}])
    assert result.status.startswith("pagewarp bench: w.jsonl, line 2: n is 0")
    assert os.listdir() == ["w.jsonl"]


def test_refusals_before_any_work(bench, monkeypatch):
    monkeypatch.setattr(ops, "why_no_gpu", lambda: "PyTorch sees no GPU")
    assert "PyTorch sees no GPU; --device cpu" in bench().status
    assert "cannot write in the folder" in bench("--out", "w.jsonl", workloads=[DENSE]).status
    assert "--redraw runs nothing" in bench("--redraw", "results.json", "--list").status
    monkeypatch.setitem(sys.modules, "rich", None)
    assert "it needs rich, from the extra pagewarp[bench]" in bench(workloads=[DENSE]).status
    assert os.listdir() == ["w.jsonl"]


def test_a_wrong_result_fails_the_run_and_leaves_no_stale_chart(bench, monkeypatch):
    bench(workloads=[DENSE])
    monkeypatch.setattr(flash_attn, "flash_attn_func", lambda q, k, v, **_: v)
    result = bench(workloads=[DENSE])
    assert "pagewarp was wrong" in result.status
    assert "In dense: pagewarp wrong: its relative error is" in result.out
    assert list(cases()["dense"]["us"]) == ["torch"]
    assert sorted(os.listdir("pagewarp-bench")) == ["results.json", "results.md"]


def test_the_run_goes_on_after_a_workload_that_does_not_fit(bench, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(products, "trials", exhausted)
    result = bench(workloads=[PRODUCT, {"name": "huge", "seqs": [[64, 1, 10**6]]}, DENSE])
    assert "did not run" in result.status
    assert "In product: not run: the GPU ran out of memory" in result.out
    assert "In huge: not run: too large for the CPU" in result.out
    assert [bool(case["us"]) for case in cases().values()] == [False, False, True]
    assert chart_texts().count("no time") == 2


def test_ctrl_c_keeps_what_is_done(bench, monkeypatch):
    monkeypatch.setattr(
        pagewarp, "grouped_mm", lambda *_, **__: signal.default_int_handler(2, None)
    )
    assert bench(workloads=[DENSE, PRODUCT]).status == 128 + signal.SIGINT
    assert sorted(os.listdir("pagewarp-bench")) == FILES
    assert list(cases()) == ["dense"]


def test_records_serve_only_built_in_workloads_and_are_marked(bench, monkeypatch):
    record = catalog.Record({"fa3": 0.5, "torch": 0.1}, target=0.4)
    monkeypatch.setattr(catalog, "records", lambda _: {"dense": record})
    result = bench(workloads=[DENSE])
    assert (cases()["dense"]["recorded"], cases()["dense"]["target"]) == ({}, None)
    assert "†" not in result.out + saved("results.md") + saved("chart.svg")

    monkeypatch.setattr(catalog, "BUILT_IN", Path("w.jsonl"))
    result = bench("--device", "cpu")
    assert (cases()["dense"]["recorded"], cases()["dense"]["target"]) == ({"fa3": 0.5}, 0.4)
    assert list(cases()["dense"]["us"]) == ["ours", "torch"]
    assert "FlashAttention-3 (recorded)" in result.err
    for text in result.out, saved("results.md"):
        assert "FlashAttention-3†" in text
        assert "† The peer's time was recorded" in text
    assert "†" in chart_texts()


def test_files_of_the_first_release_mean_what_they_did(bench):
    """That release wrote the two results, and so the shapes and the work, for these workloads."""
    assert bench("--redraw", str(RELEASED / "results.json"), "--out", "pagewarp-bench").status == 0
    assert saved("results.md") == saved("results.md", RELEASED)
    text = saved("results.json", RELEASED)
    assert to_json(from_json(text)) == text
    workloads = catalog.read(RELEASED / "workloads.jsonl")
    assert [(x.name, x.suite, x.describe(), x.flops, x.bytes) for x in workloads] == [
        (x.name, x.suite, x.shape, x.flops, x.bytes) for x in from_json(text).cases
    ]
    listing = bench("--w", str(RELEASED / "workloads.jsonl"), "--l", "--d", "cpu", "--o", "a").out
    assert len(listing.splitlines()) == len(workloads)
    assert bench("--r", str(RELEASED / "results.json"), "--o", "a").status == 0


def test_tables_name_the_recorded_peers_and_the_losses(bench):
    case = {"us": {"ours": 2.0, "vllm-fa3/plan": 2.5}, "recorded": {"fa3": 1.0}, "notes": {}}
    peers = {"packages": {"vllm-fa3": "vllm 1"}, "absent": {"fa4": "it is not installed"}}
    assert bench(*write_run(case=case, **peers), "--tables", "t.md").status == 0
    head, losses, suite = Path("t.md").read_text(encoding="utf-8").split("\n### ")
    assert "Timed alongside: vLLM's FA3 (vllm 1)." in head
    assert "Recorded earlier, and not timed alongside: FlashAttention-3†." in head
    assert "FlashAttention-4 is not timed: it is not installed" in head
    row = "| a | c | 2.0 | FlashAttention-3† 1.0 | **0.50** | vLLM's FA3 2.5 | 1.25 |"
    assert row in losses
    assert row in suite
    assert "FlashAttention-3" in chart_texts()

    bench(*write_run(case=case | {"recorded": {}}), "--tables", "t.md")
    head, losses, suite = Path("t.md").read_text(encoding="utf-8").split("\n### ")
    assert "†" not in head
    assert "Nowhere" in losses
    assert suite.endswith("| a | c | 2.0 | vLLM's FA3 2.5 | 1.25 |\n")


def test_text_stays_text_in_the_tables(bench):
    text = "<b>[a](b) | `c` *d* &amp; #"
    case = dict.fromkeys(["name", "suite", "shape"], text) | {"us": {"ours": 2, "fa4": 1}}
    peers = {"packages": {"fa4": text}, "absent": {f"quack/{text}": text}}
    bench(*write_run(case=case, device=text, **peers), "--tables", "t.md")
    page = MarkdownIt().enable("table").parse(Path("t.md").read_text(encoding="utf-8"))
    pieces = [piece for block in page for piece in block.children or ()]
    assert {piece.type for piece in pieces} == {"text", "strong_open", "strong_close"}
    assert sum(piece.content.count(text) for piece in pieces) == 10


def test_continuing_runs_only_what_is_missing_or_had_a_problem(bench, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(pagewarp, "grouped_mm", lambda a, b, offs: a)
        assert bench("--continue", "--skip", "torch", workloads=[PRODUCT, DENSE]).status != 0
    dense = cases()["dense"]
    assert list(dense["us"]) == ["ours"]
    assert bench("--continue", workloads=[PRODUCT, DENSE, PRODUCT | {"name": "new"}]).status == 0
    assert list(cases()) == ["product", "dense", "new"]
    assert cases()["dense"] == dense
    monkeypatch.setattr(pagewarp, "__version__", "9")
    assert "cannot continue" in bench("--continue", workloads=[DENSE]).status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--skip torch,ours", "--skip has 'ours'; expected some of fa3"),
        ("--compile 0", "--compile is 0; expected 1 to 64"),
        ("--compile 2 --continue", "--compile saves no results"),
        ("--tables t.md", "name its results.json with --redraw"),
        ("--redraw r.json --skip fa3", "--redraw runs nothing"),
    ],
)
def test_options_that_make_no_sense_are_refused(bench, arguments, cause):
    assert cause in bench(*arguments.split()).status


def test_compiling_tries_every_workload_and_saves_nothing(bench, monkeypatch):
    monkeypatch.setattr(command, "Worker", lambda *options, timed: Runner(*options))
    result = bench("--compile", "2", workloads=[DENSE, PRODUCT])
    assert (result.status, result.err.count("ready\n")) == (0, 2)
    assert os.listdir() == ["w.jsonl"]


@pytest.mark.gpu
def test_built_in_workloads_on_a_gpu(bench):
    assert bench("b1-2k", "e128-up-decode").status == 0
    assert list(cases()) == ["b1-2k", "e128-up-decode"]
    records = catalog.records(torch.cuda.get_device_name())
    assert ("flashinfer" in cases()["b1-2k"]["recorded"]) == (
        bool(records) and "flashinfer/fa2" not in cases()["b1-2k"]["notes"]
    )


def test_the_scripts_that_share_the_method(device):
    serving, training = (
        runpy.run_path(str(ROOT / "benchmarks" / name)) for name in ("serving.py", "training.py")
    )
    decode = Attention((Sequences(2, 1, 50),), heads=4, kv_heads=2, page=16, window=20)
    times = serving["microseconds"](Batch(decode, device))
    times += training["microseconds"](training["packed"]([40, 1, 9]), device)
    assert len(times) == 4
    assert min(times) > 0.5
