"""`grouped_mm` by packed weights, against float64: shapes, options and the order of the columns."""

import pytest
import torch

import pagewarp
from support.experts import QUANTISED, each_format, each_quantised, each_regime
from support.memory import same_bits
from support.packed_products import SIZES, random_product
from support.products import assert_within

ACTIVATIONS = [
    (format, activation)
    for format in QUANTISED
    for activation in (None, "swiglu", "swiglu_interleaved")
    if (format, activation) != ("fp8-block", "swiglu_interleaved")
]
each_activation = pytest.mark.parametrize(("format", "activation"), ACTIVATIONS)


@each_activation
@each_regime
@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float32], ids=str)
def test_options(device, format, activation, regime, bias):
    product = random_product(device, format, SIZES[regime], bias=bias, activation=activation)
    result = product.run()
    assert result.is_contiguous()
    assert same_bits(result, product.check())


@each_quantised
@each_regime
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize(("features", "depth"), [(32, 32), (96, 1056), (512, 256), (1056, 96)])
def test_widths(device, format, regime, activation, features, depth):
    options = {"features": features, "depth": depth, "activation": activation}
    random_product(device, format, SIZES[regime], bias=torch.float32, **options).check()


@each_regime
@pytest.mark.parametrize("depth", [16, 144])
def test_fp8_takes_a_depth_in_steps_of_16(device, regime, depth):
    random_product(device, "fp8-block", SIZES[regime], depth=depth).check()


@each_quantised
@pytest.mark.parametrize(
    ("sizes", "tail"),
    [
        pytest.param((1,), 0, id="one-row"),
        pytest.param((8, 8, 8), 0, id="most-that-stream"),
        pytest.param((8, 9, 8), 0, id="fewest-in-tiles"),
        pytest.param((0,) * 15 + (100,), 0, id="one-long-stream"),
        pytest.param((0, 700, 0), 0, id="one-long-group"),
        pytest.param((15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129), 0, id="tile-edges"),
        pytest.param((2, 0, 1), 300, id="long-tail"),
        pytest.param((0, 0, 0), 7, id="few-rows-and-no-group"),
        pytest.param((0, 0, 0), 300, id="many-rows-and-no-group"),
        pytest.param((0, 1, 3, 0) * 256, 1, id="most-groups-streaming"),
        pytest.param((0, 1, 33, 0) * 256, 1, id="most-groups-tiled"),
    ],
)
def test_group_sizes(device, format, sizes, tail):
    options = {"features": 64, "depth": 64, "bias": torch.bfloat16}
    random_product(device, format, sizes, tail=tail, **options).check()


@each_format
@pytest.mark.parametrize(("activation", "width"), [(None, 288), ("swiglu", 144)])
def test_no_rows(device, format, activation, width):
    product = random_product(device, format, (0, 0), tail=0, activation=activation)
    assert product.run().shape == (0, width)


@each_quantised
@pytest.mark.parametrize("groups", [2, 24], ids=["tiled", "streaming"])
def test_the_identity_gives_each_weight_in_its_place(device, format, groups):
    product = random_product(device, format, (0,) * (groups - 1) + (160,), tail=0)
    product.a.copy_(torch.eye(160))
    want = product.stored.values()[-1].T
    assert_within(product.run(), want, torch.finfo(torch.bfloat16).eps / 2 * want.abs())


@each_format
def test_the_transpose_stands_for_the_same_weights(device, format):
    product = random_product(device, format)
    b = product.arguments()["b"]
    assert (b.shape, b.mT.shape) == ((5, 288, 160), (5, 160, 288))
    assert b.mT.mT is b
    assert same_bits(product.run(b=b.mT), product.check())


@pytest.mark.parametrize("activation", [None, "swiglu_interleaved"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_plain_weights_have_every_option_of_the_ordinary_product(device, activation, interleaved):
    product = random_product(device, "plain", bias=torch.float32, activation=activation)
    weights = product.stored.data.requires_grad_()
    packed = pagewarp.pack_experts(weights, format="plain", interleaved=interleaved)
    got, want = (product.run(b=b, out_dtype=torch.float32) for b in (packed, weights.mT))
    assert same_bits(got.detach(), want.detach())
    assert same_bits(*(torch.autograd.grad(y.sum(), weights)[0] for y in (got, want)))


@each_quantised
def test_offsets_with_gaps_and_a_type_that_changes_nothing(device, format):
    product = random_product(device, format)
    offs = product.offs.repeat_interleave(2)[::2]
    assert same_bits(product.run(offs=offs, out_dtype=torch.bfloat16), product.run())


@pytest.mark.memcheck
@each_activation
@each_regime
def test_unguarded(device, format, activation, regime):
    """Without guards, so that the sanitizer sees a read one element out of bounds."""
    options = {"bias": torch.bfloat16, "activation": activation, "tail": 0, "guard": 0}
    random_product(device, format, SIZES[regime], **options).check(guard=0)


@each_quantised
@each_regime
def test_one_row_expanded_for_all(device, format, regime):
    product = random_product(device, format, SIZES[regime])
    a = product.a[:1].expand_as(product.a)
    assert same_bits(product.run(a=a), product.run(a=a.contiguous()))
