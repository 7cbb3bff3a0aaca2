import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from pagewarp import _ops

pytest.register_assert_rewrite("cases", "memory", "reference")

# The same examples on every run and machine. `--hypothesis-profile=soak` looks for new ones.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "soak", settings.get_profile("seeded"), derandomize=False, max_examples=500
)
settings.load_profile("seeded")

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // workers))

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip(f"{torch.cuda.get_device_name()} is not a Hopper GPU")
    if not _ops.BUILT_WITH_CUDA:
        pytest.skip("pagewarp was built without CUDA")


def pytest_generate_tests(metafunc):
    """`device` runs a test on both back ends, and `dtype` in every type that each one has."""
    if "dtype" in metafunc.fixturenames:
        pairs = [
            pytest.param(device, getattr(torch, name), id=f"{device}-{name}", marks=marks)
            for device, names, marks in (
                ("cpu", ("bfloat16", "float16", "float32"), ()),
                ("cuda", ("bfloat16", "float16"), pytest.mark.gpu),
            )
            for name in names
        ]
        metafunc.parametrize(("device", "dtype"), pairs)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu", CUDA])
