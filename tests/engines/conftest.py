"""Tests against a real engine, which `make test-engines` runs in that engine's own environment."""

import os
import sys
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).parents[2]

sys.path.append(str(ROOT / "tests/python"))
pytest.register_assert_rewrite(
    "invariance",
    "log_rows",
    "sglang_checks",
    "sglang_overheads",
    "support.reference",
    "tiny_models",
)

# The engines read these when they are imported.
os.environ.update(
    # Nothing leaves this machine.
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    # Tests reach into the engine, and nothing is compiled.
    TORCHDYNAMO_DISABLE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)
# The engines' Triton kernels run on CPU tensors. The tests of vLLM's experts and sparse models can
# also use a GPU.
if os.environ.get("ENGINE_DEVICE") == "cuda":
    os.environ.update(VLLM_USE_BREAKABLE_CUDAGRAPH="1")  # CUDA graphs without torch.compile.
else:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", VLLM_TARGET_DEVICE="cpu")


@pytest.fixture(autouse=True)
def older_torch(monkeypatch):
    import torch  # Not before the environment is set.

    if not hasattr(torch.accelerator, "empty_host_cache"):  # vLLM's teardown calls it.
        monkeypatch.setattr(torch.accelerator, "empty_host_cache", lambda: None, raising=False)


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """Declares pyproject.toml's entry points as an installer would, here and in child processes."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    site = tmp_path_factory.mktemp("site")
    info = site / "pagewarp-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pagewarp\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\npagewarp = {names['pagewarp']}\n" for group, names in groups.items())
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        yield


@pytest.fixture
def log(monkeypatch):
    """The rows that pagewarp logs in vLLM."""
    from log_rows import Rows
    from pagewarp.integrations.vllm.log import logger, report

    report()  # What an earlier test chose without building a model.
    rows = Rows()
    for level in "info_once", "warning_once":
        monkeypatch.setattr(logger, level, rows)
    return rows
