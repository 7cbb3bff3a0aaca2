"""`pagewarp info`."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import pagewarp
from pagewarp.__main__ import _main


def parse(text):
    return {line[:15].strip(): line[15:] for line in text.splitlines()}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pagewarp", *arguments])
        _main()
        return parse(capsys.readouterr().out)

    return run


def test_the_module_runs_as_a_command():
    rows = parse(subprocess.check_output([sys.executable, "-m", "pagewarp", "info"], text=True))
    assert rows["pagewarp"] == pagewarp.__version__
    assert rows["PyTorch"].startswith(torch.__version__)
    assert ("CUDA" in rows["Build"]) == torch.ops.pagewarp.built_with_cuda()
    assert rows["CPU back end"] == "available"


@pytest.mark.gpu
def test_a_hopper_gpu_is_available(command):
    rows = command("info")
    assert rows["GPU 0"].startswith(torch.cuda.get_device_name(0))
    assert rows["CUDA back end"] == "available"


def test_no_gpu_is_the_reason(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    rows = command("info")
    assert rows["GPU"] == "none"
    assert rows["CUDA back end"] == "not available: PyTorch sees no GPU"


def test_another_architecture_is_the_reason(command, monkeypatch):
    gpu = SimpleNamespace(
        name="A100", major=8, minor=0, multi_processor_count=108, total_memory=40 * 2**30
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    rows = command("info")
    assert rows["GPU 0"] == "A100, compute capability 8.0, 108 SMs, 40 GiB"
    assert rows["CUDA back end"] == "not available: A100 is not a Hopper GPU"


def test_a_failing_call_is_the_reason(command, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(pagewarp, "attention", fail)
    assert command("info")["CPU back end"] == "not available: out of memory"


@pytest.mark.parametrize("arguments", [(), ("nonsense",)])
def test_a_missing_or_unknown_command_gets_the_usage(command, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert "usage: pagewarp [-h] [--version] {" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["-h", "--h", "--he", "--hel", "--help"])
def test_help_may_be_abbreviated(command, capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        command(flag)
    assert capsys.readouterr().out.startswith("usage: pagewarp [-h] [--version] {")


def test_the_version_is_that_of_the_library(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"pagewarp {bytes(torch.ops.pagewarp.version()).decode()}\n"


def test_an_unknown_argument_is_quoted_as_text(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("info", "\x1b[2J")
    assert r"unrecognized arguments: \x1b[2J" in capsys.readouterr().err
