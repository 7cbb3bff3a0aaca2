"""The rotation and rounding of index queries, against PyTorch."""

import pytest
import torch

from pagewarp._core.quantise_queries import quantise_queries
from support.memory import FP8, randn

POSITIONS = 50


def arguments(device, tokens=37, heads=5, pairs=32, dtype=torch.bfloat16, table=torch.float32):
    """The queries and weights are slices of wider projections, and the heads' sizes differ."""
    sizes = 10 ** torch.linspace(-6, 2, heads, device=device)[:, None]
    angles = randn(POSITIONS, pairs, device=device).float() * 3
    return {
        "q": (randn(tokens, heads, 192, device=device).float() * sizes).to(dtype)[..., 64:],
        "weights": randn(tokens, heads + 3, device=device, dtype=dtype)[:, 3:],
        "positions": torch.arange(tokens, device=device) * 7 % POSITIONS,
        "cos_sin": torch.cat([angles.cos(), angles.sin()], -1).to(table),
        "interleaved": False,
        "weight_scale": 0.25,
    }


def rotated(q, positions, cos_sin, interleaved, **_):
    cos, sin = cos_sin[positions, None].double().chunk(2, -1)
    q = q.double()
    part = q[..., : cos_sin.shape[1]]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return q


@pytest.mark.memcheck
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "form",
    [{}, {"heads": 64, "table": torch.bfloat16}, {"pairs": 64, "dtype": torch.float16}],
    ids=["plain", "short-table", "whole-head"],
)
def test_the_codes_and_weights_are_those_of_deepseek(device, form, interleaved):
    given = arguments(device, **form) | {"interleaved": interleaved}
    codes, weights = quantise_queries(**given)
    exact = rotated(**given)
    scales = (exact.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    assert torch.equal(weights.double(), given["weights"].double() * scales[..., 0] * 0.25)
    # Rotating in float32 may tip a value that lies between two codes.
    error, nearest = (
        (each.double() - exact / scales).abs() for each in (codes, (exact / scales).to(FP8))
    )
    assert (error <= nearest + 1e-3).all()


def test_a_peak_of_448_needs_no_larger_scale(device):
    given = arguments(device, tokens=1, heads=2)
    given["q"].zero_()[0, :, -1] = torch.tensor([448, 450])
    given["weights"].fill_(4)
    codes, weights = quantise_queries(**given)
    assert weights.tolist() == [[1, 2]]
    assert codes.float()[0, :, -1].tolist() == [448, 224]


@pytest.mark.memcheck
def test_a_position_outside_the_table_shows(device):
    given = arguments(device, tokens=4)
    given["positions"][1::2] = torch.tensor([-1, POSITIONS])
    _, weights = quantise_queries(**given)
    assert weights.isnan().sum(1).tolist() == [0, 5, 0, 5]


def test_no_tokens(device):
    codes, weights = quantise_queries(**arguments(device, tokens=0))
    assert (codes.shape, weights.shape) == ((0, 5, 128), (0, 5))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[..., :64]),
        ("weights", lambda weights: weights[1:]),
        ("positions", lambda positions: positions[1:]),
        ("positions", lambda positions: positions.int()),
        ("cos_sin", lambda table: table[:, :24]),
    ],
)
def test_refusals(device, name, change):
    given = arguments(device)
    with pytest.raises(ValueError, match=f"^{name} "):
        quantise_queries(**given | {name: change(given[name])})
