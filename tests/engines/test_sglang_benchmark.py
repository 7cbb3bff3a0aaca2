"""benchmarks/engine.py with SGLang's own `Engine`. All processes are forks, and inherit patches."""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import plugins
from sglang.srt.layers.moe.token_dispatcher import standard

import sglang_on_cpu
import tiny_models
from pagewarp.integrations.sglang import layer

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import engine
from engine_parts import loads, sglang_runner, sglang_weights, side
from engine_parts.engines import SGLANG
from engine_parts.loads import Load

STOCK, OURS = SGLANG.sides
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "context_length": 256,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "mem_fraction_static": 0.9,
    "disable_overlap_schedule": True,
    "disable_cuda_graph": True,
    "grammar_backend": "none",
    "attention_backend": "torch_native",  # Of the stock side, whose default needs a GPU.
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_models.save("llama", folder, num_hidden_layers=1)
    return folder


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(loads, "TOKENS", range(3, tiny_models.VOCABULARY))
    monkeypatch.setitem(loads.LOADS, "tiny", Load([(6, 2)] * 3, system=32))
    monkeypatch.setattr(loads, "CHECKED_REQUESTS", 4)
    monkeypatch.setattr(loads, "CHECKED_STEPS", 3)
    monkeypatch.setattr(multiprocessing, "set_start_method", lambda *_, **__: None)
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    monkeypatch.setattr(side, "SECONDS_TO_STOP", 0.5)  # Some containers never collect an orphan.
    start = sglang_runner.Runner.start

    def start_on_cpu(*args):
        sglang_on_cpu.avoid_native_kernels()
        store = tmp_path / f"store{os.getpid()}"
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
        return start(*args)

    monkeypatch.setattr(sglang_runner.Runner, "start", start_on_cpu)

    def run(model, *flags, **options):
        saved = tmp_path / "results.json"
        common = "--engine", "sglang", "--loads", "tiny", "--rounds", 1, "--json", saved
        words = model, *common, "--engine-args", json.dumps(OPTIONS | options), *flags
        monkeypatch.setattr(sys, "argv", ["engine.py", *map(str, words)])
        engine.main()
        return json.loads(saved.read_text())

    yield run
    assert not multiprocessing.active_children()


def test_a_checkpoint_is_checked_and_timed(run, checkpoint, capfd):
    results = run(checkpoint, "--together")
    assert results["correlations"] == pytest.approx({"prompt": 1, "decoding": 1})
    assert results["loads"]["tiny"]["ratio"] > 0
    assert f"Tokens/s, {STOCK} | Tokens/s, {OURS}" in capfd.readouterr().out


def test_a_side_that_decodes_wrongly_fails_the_check(run, checkpoint, monkeypatch):
    attention = layer.append_and_attend

    def wrong(q, *args, **options):
        """Only the steps in which all four requests decode."""
        return attention(-q if len(q) == 4 else q, *args, **options)

    monkeypatch.setattr(layer, "append_and_attend", wrong)
    with pytest.raises(SystemExit, match=r"disagree.* 1\.0000 \(prompt\) and -?0\.\d+ \(decod"):
        run(checkpoint, "--together")


def test_a_shape_gets_the_same_random_weights_on_both_sides(run, monkeypatch):
    sizes = {"vocab_size": tiny_models.VOCABULARY, "hidden_size": 128, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": 8, "num_attention_heads": 8}
    monkeypatch.setitem(engine.SHAPES, "gpt-oss-20b", engine.SHAPES["gpt-oss-20b"] | sizes)
    # SGLang has no kernels for these experts on the CPU, so pagewarp's stand in for them.
    monkeypatch.setattr(engine, "plugins", lambda _: (["pagewarp"], ["pagewarp"]))
    results = run("gpt-oss-20b", dtype="bfloat16", attention_backend="pagewarp")
    assert results["correlations"] == pytest.approx({"prompt": 1, "decoding": 1})


def test_random_fp8_weights_are_as_large_as_the_others():
    model = torch.nn.Linear(128, 128, bias=False).requires_grad_(False).to(torch.float8_e4m3fn)
    model.weight_scale_inv = torch.nn.Parameter(torch.zeros(1, 1))
    sglang_weights.initialize(model)
    deviation = (model.weight.float() * model.weight_scale_inv).std().item()
    assert deviation == pytest.approx(sglang_weights.DEVIATION, rel=0.05)


def test_loads_that_do_not_fit_are_refused(run, checkpoint):
    reason = "long needs a context of 32016 tokens and the model has 256"
    with pytest.raises(SystemExit, match=f"{STOCK} did not start: {reason}"):
        run(checkpoint, "--loads", "tiny", "long")


def test_only_our_side_loads_the_plugin(monkeypatch):
    def loadable():
        return list(plugins.load_plugins_by_group(SGLANG.plugin_group))

    monkeypatch.setattr(sglang_runner, "Runner", lambda: SimpleNamespace(loadable=loadable))
    for allowed, expected in zip(engine.plugins(SGLANG), [[], ["pagewarp"]], strict=True):
        process = side.Side(SGLANG, "a side", allowed)
        try:
            process.ask("loadable")
            assert process.answer("failed") == expected
        finally:
            process.stop()
