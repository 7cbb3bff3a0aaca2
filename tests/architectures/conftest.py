import pytest

from pagewarp._core import ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    if request.param == "cuda" and (reason := ops.why_no_gpu()):
        pytest.skip(reason)
    return str(request.param)
