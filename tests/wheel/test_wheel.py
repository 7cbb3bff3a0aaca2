"""The wheel, as pip builds and installs it, without the kernels and the optimiser."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def pip(*arguments):
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in files}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    settings = "PAGEWARP_CUDA=OFF", "CMAKE_CXX_FLAGS_RELEASE=-O0"
    pip("wheel", ROOT, "--wheel-dir", folder, *(f"-Ccmake.define.{x}" for x in settings))
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def site(wheel):
    pip("install", wheel, "--target", wheel.parent / "site")
    return wheel.parent / "site"


def run(site, *command):
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.check_output(command, cwd=site.parent, env=environment, text=True)


def test_it_is_tied_to_no_version_of_python(wheel, site):
    assert "-cp310-abi3-" in wheel.name
    library = site / "pagewarp/libpagewarp_torch.so"
    assert "python" not in run(site, "readelf", "--dynamic", library)
    assert " Py" not in run(site, "nm", "--dynamic", "--undefined-only", library)


def test_it_needs_only_what_torch_2_10_declares_stable(site):
    """Later headers hide what came after the target. The system's own symbols have an @version."""
    include = Path(find_spec("torch").origin).parent / "include"
    shim = include / "torch/csrc/stable/c/shim.h"
    target = "-DTORCH_TARGET_VERSION=0x020a000000000000"
    declared = re.findall(r"(\w+)\(", run(site, "c++", "-E", "-xc++", target, "-I", include, shim))
    symbols = run(site, "nm", "--dynamic", site / "pagewarp/libpagewarp_torch.so")
    needed = set(re.findall(r" U (\w+)$", symbols, re.MULTILINE))
    assert needed
    assert needed - set(declared) == set()


def test_it_holds_what_the_other_tests_run(site):
    assert files_in(site / "pagewarp") == files_in(ROOT / "build/site/pagewarp")


def test_it_installs_nothing_under_another_name(site):
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "pagewarp"}


def test_the_command_runs(site):
    assert "CPU back end   available" in run(site, site / "bin/pagewarp", "info")


def test_the_engines_find_their_plugins(site):
    code = (
        "import importlib.metadata as m, json;"
        "print(json.dumps([p.group for p in m.distribution('pagewarp').entry_points if p.load()]))"
    )
    groups = json.loads(run(site, sys.executable, "-c", code))
    assert {"vllm.general_plugins", "sglang.srt.plugins"} <= {*groups}
