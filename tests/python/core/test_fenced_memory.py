"""No kernel depends on what is mapped around its tensors.

A TMA load that is wholly out of bounds touches its descriptor's base, and faults if that is
unmapped. PyTorch's allocator nearly always hides that.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.gpu
@pytest.mark.parametrize("edge", ["start", "end"])
def test_every_load_path_at_the_edge_of_mapped_memory(edge):
    command = [sys.executable, "-m", "support.fenced_memory", edge]
    run = subprocess.run(
        [*command, "-qx", "-m", "gpu and memcheck", TESTS / "core"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
        capture_output=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
