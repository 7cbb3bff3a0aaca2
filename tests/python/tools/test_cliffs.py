"""benchmarks/cliffs.py, on small problems."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.experts import STREAMING_ROUTES, each_format


@pytest.fixture(scope="module")
def script():
    path = Path(__file__).parents[3] / "benchmarks" / "cliffs.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_a_point_is_held_against_every_larger_one(script):
    times = {"z": 7, "a": 6, "b": 300, "c": 210, "d": 250, "e": 200, "f": 900}
    assert script.cliffs(times) == {"b": "e", "d": "e"}


def test_the_layer_is_swept_on_both_sides_of_its_boundary(script):
    layer = script.Layer()
    last_streamed = STREAMING_ROUTES * layer.experts // layer.k
    assert {last_streamed, last_streamed + 1} <= {*layer.tokens}


@each_format
def test_the_layer_is_right_at_each_point(script, device, format):
    torch.manual_seed(0)
    points = script.regimes(format, script.Layer(8, 2, 256, 128, (4, 32, 33)), device)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 3


def test_a_padded_batch_is_right(script, device):
    points = script.padded(script.Sequences(2, 3, 40), 5, 7, device)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


def test_a_promised_prefix_is_right(script, device):
    points = script.promised(script.Sequences(2, 1, 200), 128, device)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


def test_merges_are_right(script, device):
    points = script.merges(device, 20, 40)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


def test_latent_batches_are_right(script, device):
    points = script.latent_batches(16, (1, 3), device, keys=100)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


@pytest.mark.parametrize("backward", [False, True])
def test_an_encoder_is_right(script, device, backward):
    points = script.encoder(backward, device, (3, 20), tokens=40)
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


def test_gradients_over_few_keys_are_right(script, device):
    points = script.few_keys(device, 50, (3, 20))
    assert [trial.error < trial.tolerance for trial in points.values()] == [True] * 2


def test_a_cliff_and_a_wrong_result_are_reported(script, device, capsys):
    width = 2048 if device == "cuda" else 256
    (large,) = script.few_busy_experts(device, (2048,), 8, width).values()
    among, alone = script.idle_groups(device, 16, 32).values()
    assert max(among.error, alone.error) < alone.tolerance
    points = {"large": large, "spoiled": among._replace(error=1), "small": alone}
    assert script.report(points, device) == 2
    cliff, wrong, fine = capsys.readouterr().out.splitlines()
    assert "CLIFF" in cliff
    assert cliff.endswith("x small")
    assert "WRONG" in wrong
    assert fine.endswith(" us")
