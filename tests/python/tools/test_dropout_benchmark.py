"""benchmarks/dropout.py, on a small problem."""

import runpy
from pathlib import Path
from typing import Any

import pytest
from torch import Tensor

import pagewarp


@pytest.fixture(scope="module")
def script() -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "dropout.py"))


@pytest.mark.parametrize("causal", [False, True])
def test_pagewarp_is_checked_and_timed(script: dict[str, Any], device: str, causal: bool) -> None:
    load = script["Workload"](2, 128, 4, 64, causal)
    (time,) = script["microseconds"](load, {"pagewarp": script["ours"]}, device)
    assert time > 0


@pytest.mark.parametrize("fault", ["no-dropout", "two-patterns"])
def test_a_wrong_contender_is_not_timed(script: dict[str, Any], fault: str) -> None:
    def wrong(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if fault == "no-dropout":
            return pagewarp.attention(q, k, v)
        first, second = (script["ours"](q, k, v, causal) for _ in range(2))
        return first.detach() + (second - second.detach())

    with pytest.raises(SystemExit, match=r"^wrong: peer is off by"):
        script["microseconds"](script["Workload"](2, 128, 4, 64, False), {"peer": wrong}, "cpu")
