"""Keys or values wider than 256."""

import pytest
import torch

from support.cases import Case, check
from support.model_cases import MIXED, STEPS

WIDTHS = [(512, 512), (320, 264), (328, 264), (64, 256), (64, 512), (512, 64)]
each_width = pytest.mark.parametrize("widths", WIDTHS, ids=str)


@each_width
@pytest.mark.parametrize("keys", [16, 3])
@pytest.mark.parametrize("step", STEPS)
def test_every_width(device, step, keys, widths):
    check(Case(STEPS[step], (4, 2), widths, keys=keys, causal=True), device)


@each_width
@pytest.mark.parametrize("keys", ["dense", "packed"])
def test_unpaged_in_float16(device, keys, widths):
    check(Case(MIXED, (3, 1), widths, queries=keys, keys=keys, spare=1), device, torch.float16)


@pytest.mark.parametrize("strides", ["head_major", "gaps", "halves"])
def test_strides(device, strides):
    check(Case(MIXED, (2, 2), (320, 264), keys=256, strides=strides, left_pad=5), device)


def test_a_long_prompt(device):
    check(Case(((1030, 1030),), (2, 1), (512, 512), causal=True), device)


def test_float32_on_the_cpu():
    check(Case(MIXED, (2, 1), (512, 512), keys=16, causal=True), "cpu", torch.float32)
