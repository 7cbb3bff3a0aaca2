"""benchmarks/engine.py, on tiny models and loads. Its sides are forks, so they inherit patches."""

import gc
import json
import math
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm import ModelRegistry
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

import tiny_models
import vllm_on_cpu
from pagewarp.integrations.vllm import layer

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import engine
from engine_parts import loads, side, vllm_runner, weights
from engine_parts.engines import VLLM
from engine_parts.loads import Load

STOCK, OURS = VLLM.sides
OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "block_size": 16,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 23,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
TINY = Load([(6, 2)] * 3, system=32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_models.save("llama", folder, num_hidden_layers=1)
    return folder


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(loads, "TOKENS", range(3, tiny_models.VOCABULARY))
    monkeypatch.setitem(loads.LOADS, "tiny", TINY)

    def run(model, *flags, **options):
        saved = tmp_path / "results.json"
        common = "--loads", "tiny", "--json", saved, "--engine-args", json.dumps(OPTIONS | options)
        monkeypatch.setattr(sys, "argv", ["engine.py", *map(str, (model, *common, *flags))])
        engine.main()
        return json.loads(saved.read_text())

    yield run
    assert not multiprocessing.active_children()


@pytest.fixture
def on_cpu(monkeypatch):
    """Stock vLLM has no kernels for this CPU, so pagewarp's stand in for them."""
    vllm_on_cpu.install(monkeypatch)
    vllm_on_cpu.skip_expert_kernels(monkeypatch)
    monkeypatch.setitem(VLLM.options, "attention_backend", VLLM.backend)
    monkeypatch.setattr(engine, "plugins", lambda _: (["pagewarp"], ["pagewarp"]))
    # Triton's interpreter samples slowly.
    monkeypatch.setattr(loads, "CHECKED_REQUESTS", 4)
    monkeypatch.setattr(loads, "CHECKED_STEPS", 3)
    # Each of these would cost every side a second or more.
    for module in "v1.worker.cpu_worker", "model_executor.models.transformers":
        import_module(f"vllm.{module}")
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture
def no_engine(monkeypatch, tmp_path):
    """The sides only write down what they are asked. Ours takes half the time."""
    log = tmp_path / "log"

    class Runner:
        def start(self, _, options, __):
            self.name = OURS if "attention_backend" in options else STOCK
            self.rounds = [5.0, 2.0, 3.0] if self.name == STOCK else [9.0, 4.0, 1.0]
            assert options["kv_cache_dtype"] == "fp8"
            return dict.fromkeys(["device", "engine", "torch"], "")

        def logprobs(self, *_):
            return {"prompt": [-1, -2, -4]}

        def seconds(self, load, seed):
            with log.open("a") as file:
                print(json.dumps([self.name, load.prompts(seed)]), file=file)
            return self.rounds.pop(0)

    monkeypatch.setattr(vllm_runner, "Runner", Runner)
    return lambda: zip(*map(json.loads, log.read_text().splitlines()), strict=True)


def test_a_checkpoint_is_checked_and_timed(run, on_cpu, checkpoint):
    results = run(checkpoint, "--rounds", 1)
    assert results["correlations"] == pytest.approx({"prompt": 1, "decoding": 1})
    assert results["loads"]["tiny"]["ratio"] > 0


def test_a_side_that_decodes_wrongly_fails_the_check(run, on_cpu, checkpoint, monkeypatch):
    attention = layer.append_and_attend

    def wrong(q, *args, **options):
        """Only the steps in which all four requests decode."""
        return attention(-q if len(q) == 4 else q, *args, **options)

    def side_with_fault(kind, name, plugins):
        monkeypatch.setattr(layer, "append_and_attend", wrong if name == OURS else attention)
        return side.Side(kind, name, plugins)

    monkeypatch.setattr(engine, "Side", side_with_fault)
    with pytest.raises(SystemExit, match=r"disagree.* 1\.0000 \(prompt\) and -?0\.\d+ \(decod"):
        run(checkpoint, "--rounds", 1)


def test_a_shape_gets_the_same_random_weights_on_both_sides(run, on_cpu, monkeypatch, capsys):
    sizes = {"vocab_size": tiny_models.VOCABULARY, "hidden_size": 128, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": 8, "num_attention_heads": 8}
    monkeypatch.setitem(engine.SHAPES, "gpt-oss-20b", engine.SHAPES["gpt-oss-20b"] | sizes)
    # Given only its name, each side would inspect the class in yet another process.
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("GptOssForCausalLM", GptOssForCausalLM)
    results = run("gpt-oss-20b", "--rounds", 1, max_model_len=64)
    assert results["correlations"] == pytest.approx({"prompt": 1, "decoding": 1})
    assert "| tiny | 114 | 6 |" in capsys.readouterr().out


def test_padding_does_not_change_random_experts():
    def drawn(hidden, inner):
        experts = SimpleNamespace(
            w13_weight=torch.ones(2, 2 * inner, hidden // 2, dtype=torch.uint8),
            w2_weight=torch.ones(2, hidden, inner // 2, dtype=torch.uint8),
        )
        weights.redraw_mxfp4("experts", experts, 96, 32)
        return experts.w13_weight, experts.w2_weight

    for plain, padded in zip(drawn(96, 32), drawn(256, 128), strict=True):
        assert torch.equal(padded[:, : plain.shape[1], : plain.shape[2]], plain)
        assert padded.count_nonzero() == plain.count_nonzero() > 0


def test_loads_that_do_not_fit_are_refused(run, on_cpu, checkpoint, monkeypatch):
    monkeypatch.setattr(loads, "TOKENS", range(200))
    reasons = "long needs a context of 32016 tokens and the model has 512.* 200 and .* has 128"
    with pytest.raises(SystemExit, match=f"{STOCK} did not start: {reasons}"):
        run(checkpoint, "--loads", "tiny", "long")


@pytest.mark.parametrize(
    ("flags", "order"),
    [([], [STOCK] * 3 + [OURS] * 3), (["--together"], [STOCK, OURS] * 3)],
)
def test_each_round_has_new_tokens_and_the_best_counts(run, no_engine, flags, order):
    results = run("some/model", *flags, kv_cache_dtype="fp8", hf_token="secret")
    assert results["loads"]["tiny"]["tokens_per_second"] == {STOCK: 60, OURS: 120}
    assert results["loads"]["tiny"]["ratio"] == 2
    assert "secret" not in str(results)
    names, prompts = no_engine()
    assert list(names) == order
    stock, ours = ([p for n, p in zip(names, prompts, strict=True) if n == s] for s in VLLM.sides)
    assert stock == ours
    # Two system prompts in each of three rounds.
    assert len({tuple(prompt[:32]) for prompts in stock for prompt in prompts}) == 6


def test_a_side_that_does_not_start_is_named(run, no_engine):
    with pytest.raises(SystemExit, match=f"{STOCK} did not start: KeyError: 'kv_cache_dtype'"):
        run("some/model", "--together")


def test_a_side_that_dies_is_noticed_and_its_worker_stopped(run, no_engine, monkeypatch):
    def die(*_):
        if os.fork() == 0:  # A worker, which keeps the side's pipe open.
            signal.pause()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(vllm_runner.Runner, "seconds", die)
    monkeypatch.setattr(side, "SECONDS_TO_STOP", 0.5)  # Some containers never collect an orphan.
    closed, held = multiprocessing.Pipe(duplex=False)
    with pytest.raises(SystemExit, match=f"{STOCK} failed in tiny: it died with exit code -9"):
        run("some/model", kv_cache_dtype="fp8")
    held.close()
    assert closed.poll(5)


@pytest.mark.parametrize("ours", [[-1, -1, -1], [-1, -2, math.nan], [-1, -2, -math.inf]])
def test_values_without_a_correlation_fail_the_check(ours):
    with pytest.raises(SystemExit, match="disagree"):
        engine.agreement({"prompt": [-1, -2, -4]}, {"prompt": ours})


def test_only_our_side_loads_the_plugin(monkeypatch):
    stock, ours = engine.plugins(VLLM)
    assert set(stock) ^ set(ours) == {"pagewarp"} < set(ours)
    monkeypatch.setattr(engine, "entry_points", lambda **_: [])
    with pytest.raises(SystemExit, match="plugin is not installed"):
        engine.plugins(VLLM)


@pytest.mark.parametrize("name", loads.LOADS)
def test_the_checks_fit_wherever_a_load_does(name):
    load = loads.LOADS[name]
    assert all(check.context <= load.context for check in loads.checks([load]))
