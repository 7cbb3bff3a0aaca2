"""Grouped products of every form, major order and size, compared exactly."""

import itertools

import pytest
import torch

import pagewarp
from support.memory import randn, same_bits
from support.products import (
    EPILOGUES,
    FLOAT32_EPS,
    FORMS,
    ORDERS,
    SMALL,
    TILINGS,
    Product,
    ProductCall,
    assert_within,
    check,
    sums,
)

RAGGED = FORMS[:3]
HALVES = torch.bfloat16, torch.float16
every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize("orders", ORDERS)
def test_forms_and_major_orders(device, dtype, form, orders):
    check(SMALL.but(form=form, orders=orders, gaps=True), device, dtype)


@every_form
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues(device, dtype, form, epilogue):
    for orders in "rcr", "crc", "rrr", "ccc":
        check(SMALL.but(form=form, orders=orders, **EPILOGUES[epilogue]), device, dtype)


@every_form
@pytest.mark.parametrize("tiling", TILINGS)
def test_many_tiles(device, form, tiling):
    check(TILINGS[tiling].but(form=form, bias="as_a"), device)


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling_in_every_order(tiling, orders, form):
    for half in HALVES:
        check(TILINGS[tiling].but(form=form, orders=orders), "cuda", half)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["ragged-m", "ragged-k"])
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling_with_every_epilogue(tiling, orders, form):
    """The types take turns, and so does a margin under which each SM runs several tiles."""
    sms = torch.cuda.get_device_properties().multi_processor_count
    for turn, options in enumerate(EPILOGUES.values(), orders.count("c")):
        margin = sms - 4 if turn // 2 % 2 else 0
        case = TILINGS[tiling].but(form=form, orders=orders, sm_margin=margin, **options)
        check(case, "cuda", HALVES[turn % 2])


@pytest.mark.parametrize("orders", ["rcr", "crc"])
@pytest.mark.parametrize("epilogue", ["bias", "swiglu", "interleaved"])
def test_one_large_group_among_small_ones(device, orders, epilogue):
    tokens = (2, 0, 7, 1) * 8 + (389,) + (0, 3) * 8
    case = Product("ragged-m", tokens, 272, 136, tail=9, orders=orders, **EPILOGUES[epilogue])
    check(case, device)


@pytest.mark.parametrize(("form", "orders"), list(itertools.product(RAGGED, ["rcr", "crc"])))
def test_groups_of_every_size(device, form, orders):
    sizes = (*range(1, 530, 8), 530)
    if form == "ragged-k":
        check(Product(form, (40,), 136, sizes, tail=3, orders=orders), device)
    else:
        check(Product(form, sizes, 136, 40, tail=3, orders=orders), device)


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["rcr", "crc"])
def test_deep_groups_of_every_size(orders):
    check(Product("ragged-m", (*range(1, 530, 8), 530), 16, 6144, orders=orders), "cuda")


@every_form
@pytest.mark.parametrize("orders", ORDERS)
def test_odd_sizes(device, form, orders):
    for tokens, features, depth in (1, 1, 1), (13, 131, 67), (67, 7, 1), (1, 257, 9), (33, 1, 129):
        case = Product(form, (tokens, 2, 0, 5), features, depth, orders=orders, bias="as_a")
        check(case, device)


@pytest.mark.parametrize("form", ["ragged-m", "ragged-k"])
@pytest.mark.parametrize("features", [112, 128, 144, 256, 384, 400, 528])
def test_features_around_tiles_and_their_pairs(device, form, features):
    for tokens, activation in itertools.product([(3, 9), (70, 33)], [None, "swiglu"]):
        check(Product(form, tokens, features, 24, activation=activation), device)


@every_form
@pytest.mark.parametrize("epilogue", ["bias", "accumulate", "interleaved"])
def test_no_depth(device, form, epilogue):
    depth = (0, 0) if form == "ragged-k" else 0
    for tokens in (3, 9), (70, 300):
        check(Product(form, tokens, 48, depth, **EPILOGUES[epilogue]), device)


@every_form
def test_results_without_elements(device, form):
    for case in Product(form, (0, 0), 16, 8), Product(form, (3, 4), 0, 8):
        assert check(case, device).numel() == 0


def test_no_groups(device):
    x = torch.ones(5, 8, dtype=torch.bfloat16, device=device)
    none, offs = x.new_empty(0, 8, 8), x.new_empty(0, dtype=torch.int32)
    out = pagewarp.grouped_mm(x, none, offs=offs, out=torch.full_like(x, torch.nan))
    assert torch.equal(out, torch.zeros_like(x))
    assert pagewarp.grouped_mm(x.mT, x, offs=offs).shape == (0, 8, 8)
    assert pagewarp.grouped_mm(none, none).shape == (0, 8, 8)


@every_form
def test_thousands_of_groups(device, form):
    tokens = tuple((3 + 7 * group) % 11 % 6 for group in range(3001))
    depth = tokens if form == "ragged-k" else 24
    check(Product(form, tokens, 16, depth, tail=2, bias="as_a"), device)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["ragged-m", "ragged-n"])
@pytest.mark.parametrize("step", [1, 67], ids=["sparse", "crowded"])
def test_groups_that_the_mean_misjudges(form, step):
    """Enough work for two launches, of which the device picks one."""
    tokens = tuple(30 * step * (group % step == 5 % step) for group in range(201))
    check(Product(form, tokens, 1024, 768, tail=40, bias="as_a"), "cuda")


@pytest.mark.parametrize("name", ["a", "b", "bias"])
@pytest.mark.parametrize("orders", ["rcr", "crc"])
def test_one_operand_for_all_groups(device, name, orders):
    form = "ragged-n" if name == "a" else "ragged-m"
    for case in SMALL.but(form=form, tokens=(19, 1, 42)), SMALL.but(form="batched"):
        call = ProductCall(case.but(orders=orders, bias="as_a"), device)
        setattr(call, name, getattr(call, name)[:1].expand_as(getattr(call, name)))
        call.check()


@pytest.mark.parametrize("orders", ORDERS)
def test_an_axis_of_size_one_may_have_any_stride(device, orders):
    def with_odd_units(x):
        strides = [3 if n == 1 else stride for n, stride in zip(x.shape, x.stride(), strict=True)]
        return x.as_strided(x.shape, strides)

    for tokens, features, depth in (1, 24, 40), (24, 1, 40), (24, 40, 1), (1, 1, 1):
        call = ProductCall(Product("batched", (tokens,), features, depth, orders=orders), device)
        out = call.blank_out()
        call.run(a=with_odd_units(call.a), b=with_odd_units(call.b), out=with_odd_units(out.tensor))
        call.assert_right(out.tensor)
        out.assert_intact()


def test_offsets_with_gaps(device):
    call = ProductCall(SMALL, device)
    call.assert_right(call.run(offs=torch.stack([call.offs, -call.offs], 1)[:, 0]))


@every_form
@pytest.mark.parametrize("orders", ORDERS[::2])
def test_the_result_is_that_of_torch(device, dtype, form, orders):
    """PyTorch's CPU product, which takes groups of any size."""
    case = SMALL.but(form=form, orders=orders, features=21, tail=0)
    call = ProductCall(case, "cpu", dtype)
    want = torch._grouped_mm(call.a, call.b, offs=call.offs)
    got = ProductCall(case, device, dtype).run()
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("form", ["ragged-m", "ragged-k"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_normal_data_against_float64(device, dtype, form, tiling):
    case = TILINGS[tiling].but(form=form, features=144, bias="as_a")
    call = ProductCall(case, device, dtype, draw=randn)
    want = sums(call.a, call.b, call.ends, call.bias)
    # Tensor cores truncate the float32 sum after every 16 terms. With random signs the sum stays
    # near `terms` over the root of the depth, so this allows each step a few units of it.
    steps = max(case.sizes()) if form == "ragged-k" else case.depth
    terms = sums(call.a.abs(), call.b.abs(), call.ends, call.bias.abs())
    summing = FLOAT32_EPS * (steps / 16) ** 0.5 * terms
    out = torch.finfo(dtype)
    got = call.run()
    assert_within(got, want, summing + out.eps / 2 * want.abs().clamp(min=out.tiny))
    assert_within(call.run(out_dtype=torch.float32), want, summing)
    assert same_bits(got, call.run())


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_every_tile_configuration():
    """Few rows take the narrow tile, many the cooperative one, and `accumulate` the third."""
    a = randn(300, 6144, device="cuda", dtype=torch.bfloat16, seed=1)
    b = randn(1, 6144, 272, device="cuda", dtype=torch.bfloat16, seed=2)
    many = pagewarp.grouped_mm(a[None], b)
    assert same_bits(pagewarp.grouped_mm(a[None, :9], b), many[:, :9])
    added = pagewarp.grouped_mm(a[None], b, out=torch.zeros_like(many), accumulate=True)
    assert torch.equal(added, many)


# On two SMs these are large enough for runs of tiles, of which the last is cut short.
RUNS = {
    "ragged-k": Product("ragged-k", (400,), 1168, (150, 0, 8, 77, 300, 1), orders="crr"),
    "ragged-k-unaligned": Product("ragged-k", (400,), 1168, (150, 0, 8, 77, 300, 1)),
    "ragged-m": Product("ragged-m", (1201, 0, 77, 900), 2320, 72, tail=21),
    **{
        name: Product("ragged-m", (1201, 0, 77, 900), 2336, 72, **EPILOGUES[name])
        for name in ("swiglu", "interleaved", "accumulate")
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_shallow_tiles_in_runs(name):
    sms = torch.cuda.get_device_properties().multi_processor_count
    check(RUNS[name].but(sm_margin=sms - 2), "cuda")
