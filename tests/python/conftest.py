import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from pagewarp._core import ops

pytest.register_assert_rewrite(
    "support.cases",
    "support.expert_gradients",
    "support.flex_cases",
    "support.gradients",
    "support.mask_format",
    "support.memory",
    "support.packed_products",
    "support.products",
    "support.reference",
    "support.selections",
    "support.server",
    "support.sparse_cases",
)

# The same examples on every run. `--hypothesis-profile=soak` looks for new ones, and shrinks them.
UNHURRIED = settings(deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("soak", UNHURRIED, derandomize=False, max_examples=500)
settings.register_profile(
    "seeded", UNHURRIED, derandomize=True, max_examples=25, phases=[Phase.generate]
)
settings.load_profile("seeded")
# Hypothesis would also draw the constants of whichever modules a worker happens to have imported.
providers.is_local_module_file = lambda _: False

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // workers))

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := ops.why_no_gpu()):
        pytest.skip(reason)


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
