"""`grouped_mm` by packed weights under PyTorch's compiler, transforms and tools."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from support.experts import each_format, each_quantised
from support.memory import same_bits
from support.packed_products import SIZES, random_product


@each_format
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_compiles_whole_for_any_number_of_rows(device, format, activation):
    def by_habit(b, **given):
        return pagewarp.grouped_mm(b=b.mT, **given)

    torch.compiler.reset()
    compiled, transposed = (
        torch.compile(f, fullgraph=True, backend="aot_eager")
        for f in (pagewarp.grouped_mm, by_habit)
    )
    for sizes in *SIZES.values(), (1, 2, 3, 4, 5):
        product = random_product(device, format, sizes, bias=torch.float32, activation=activation)
        expected = product.run()
        assert same_bits(compiled(**product.arguments()), expected)
    out = torch.ones_like(expected)
    transposed(**product.arguments(), out=out)
    assert same_bits(out, expected)


@each_format
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_flops_count_the_rows_before_the_last_offset(device, format, activation):
    product = random_product(device, format, (3, 0, 4), activation=activation)
    for out in None, product.blank_out().tensor:
        with FlopCounterMode(display=False) as counter:
            product.run(out=out)
        assert counter.get_total_flops() == 2 * 7 * 288 * 160


@pytest.mark.parametrize("name", ["a", "bias"])
def test_the_forward_pass_runs_and_gradients_are_refused(device, name):
    product = random_product(device, "mxfp4", bias=torch.float32)
    expected = product.run()
    tracked = {name: getattr(product, name).clone().requires_grad_()}
    got = product.run(**tracked)
    assert same_bits(got.detach(), expected)
    with pytest.raises(NotImplementedError, match="no backward pass where b is in an FP8 or 4-bit"):
        got.sum().backward()
    with pytest.raises(ValueError, match=f"^out is given while {name} requires a gradient"):
        product.run(**tracked, out=expected)


def test_forward_mode_is_refused(device):
    product = random_product(device, "fp8-block")
    a = product.a.contiguous()
    with pytest.raises(NotImplementedError, match="grouped_mm_packed has no forward mode"):
        torch.func.jvp(lambda a: product.run(a=a), (a,), (a,))


def test_vmap_is_a_loop(device):
    product = random_product(device, "int4")
    given, slices = product.arguments(), torch.stack([product.a, -product.a])
    mapped = torch.vmap(lambda a: pagewarp.grouped_mm(**given | {"a": a}))(slices)
    assert same_bits(mapped, torch.stack([product.run(a=a) for a in slices]))


@each_quantised
@pytest.mark.parametrize("autocast_type", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_rows_become_bfloat16(device, format, autocast_type):
    product = random_product(device, format, bias=autocast_type)
    given = product.arguments()
    with torch.autocast(device, autocast_type):
        got = pagewarp.grouped_mm(**given | {"a": product.a.float()})
    assert same_bits(got, product.run(bias=product.bias.float()))
