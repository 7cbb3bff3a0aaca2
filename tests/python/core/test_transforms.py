"""PyTorch's transforms and tools see the operators as they see PyTorch's own."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from pagewarp import flash_attn
from pagewarp._core import ops
from support.memory import int32, randn, random_qkv, same_bits, small_integers

NO_BACKWARD = "has no backward pass"
NO_FORWARD_MODE = "has no forward mode"


def attention(x, **options):
    x = x.view(1, 8, 2, 16)
    return x + pagewarp.attention(x, x, x, **options)


def attention_out(x, **options):
    x = x.view(1, 8, 2, 16)
    out = torch.zeros_like(x)
    pagewarp.attention(x, x, x, out=out, **options)
    return x + out


def packed(x):
    offsets = torch.arange(3, dtype=torch.int32, device=x.device) * 4
    x, sinks = x.view(8, 2, 16), x[0, :2]
    out, lse = pagewarp.attention(
        x, x[:, :1], x[:, 1:], causal=True, sinks=sinks, cu_seqlens_q=offsets, cu_seqlens_k=offsets,
        return_lse=True,
    )  # fmt: skip
    return out + lse.T[..., None].to(x.dtype)


def values_alone(x):
    q = torch.ones(1, 4, 2, 16, dtype=x.dtype, device=x.device)
    return pagewarp.attention(q, q.repeat(1, 2, 1, 1), x.view(1, 8, 2, 16))


def odd_width(x):
    x = x[:, :30].reshape(1, 8, 2, 15)
    return flash_attn.flash_attn_func(x, x, x, causal=True)


def products(x):
    """The first one's rows are padded."""
    offs = torch.arange(1, 3, dtype=torch.int32, device=x.device) * 4
    hidden = pagewarp.grouped_mm(x[:, :16], x.view(2, 8, 16)[:, :5].mT, offs=offs)
    return pagewarp.grouped_mm(hidden, x.view(2, 8, 16)[:, :5], offs=offs, bias=x[:2, :16])


def experts(x, out=False):
    ids = torch.arange(16, device=x.device).view(8, 2) % 3 - 1
    gate_up, down = x.repeat(8, 1).view(2, 32, 32) / 8, x.repeat(4, 1).view(2, 32, 16) / 8
    given = {
        "gate_up_bias": x[:2],
        "down_bias": x[2:4],
        "out": torch.zeros_like(x) if out else None,
    }
    return pagewarp.moe(x, gate_up, down, ids, x[:, :2], **given)


def merge(x, stacked=False, out=False):
    outs, lses = x.view(2, 4, 2, 16), x[:4, :4].float().view(2, 2, 4)
    if not stacked:  # The first part is the same in every slice.
        outs, lses = [torch.ones(4, 2, 16, dtype=x.dtype, device=x.device), outs[1]], [*lses]
    result, lse = pagewarp.merge_states(outs, lses, out=outs[1].clone() if out else None)
    return result + lse.T[..., None].to(x.dtype)


# Each takes [8, 32].
LAYERS = {
    "attention": attention,
    "window": partial(attention, window=(2, 0)),
    "attention-out": attention_out,
    "window-out": partial(attention_out, window=(2, 0)),
    "packed": packed,
    "values-alone": values_alone,
    "odd-width": odd_width,
    "products": products,
    "experts": experts,
    "experts-out": partial(experts, out=True),
    "merge": merge,
    "merge-stacked": partial(merge, stacked=True),
    "merge-out": partial(merge, out=True),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def loss_of(layer):
    return lambda x: layer(x).float().square().sum()


def gradient(loss, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


def assert_alike(actual, expected):
    """Autograd may add the gradients of an input's several uses in another order."""
    assert expected.any()
    eps = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * eps * expected.abs().max().item())


def by_loop(layer, slices):
    return torch.stack([gradient(loss_of(layer), x) for x in slices])


@every_layer
def test_backward_through_vmap(device, layer):
    x = randn(3, 8, 32, device=device)
    assert same_bits(torch.vmap(layer)(x), torch.stack([*map(layer, x)]))
    assert_alike(gradient(loss_of(torch.vmap(layer)), x), by_loop(layer, x))


@every_layer
def test_grad_inside_and_outside_vmap(device, layer):
    x = randn(2, 2, 8, 32, device=device)
    expected = by_loop(layer, x.flatten(0, 1)).view_as(x)
    assert_alike(func.grad(loss_of(layer))(x[0, 0]), expected[0, 0])
    assert_alike(torch.vmap(torch.vmap(func.grad(loss_of(layer))))(x), expected)
    assert_alike(func.grad(loss_of(torch.vmap(layer)))(x[0]), expected[0])


def test_even_weights_give_each_value_half(device):
    q, k, v = random_qkv((1, 4, 1, 16), (1, 8, 1, 16), device)
    of_values = func.grad(lambda v: pagewarp.attention(q * 0, k, v).sum())
    assert (of_values(v) == 0.5).all()
    assert (torch.vmap(of_values)(torch.stack([v, -v])) == 0.5).all()


def test_jacobian(device):
    def row(x):
        return attention(x)[0, 0, 0, :3]

    x = randn(8, 32, device=device)
    assert_alike(func.jacrev(row)(x), torch.autograd.functional.jacobian(row, x))


def test_vmap_takes_any_axis_and_any_argument(device):
    def layer(q, used):
        return pagewarp.attention(q, k, v, seqused_k=used)

    q, k, v = random_qkv((2, 4, 2, 16, 3), (2, 8, 2, 16), device)
    used = int32([[1, 8], [5, 0], [3, 3]], device)
    expected = [layer(q[..., n].contiguous(), used[n]) for n in range(3)]
    assert same_bits(torch.vmap(layer, in_dims=(4, 0))(q, used), torch.stack(expected))


def test_vmap_writes_only_what_it_maps(device):
    new, cache = randn(2, 1, 3, 1, 16, device=device), randn(2, 1, 8, 1, 16, device=device, seed=1)
    append = partial(pagewarp.append_kv, cache_seqlens=int32([2], device))
    with pytest.raises(ValueError, match="k_cache is written under vmap but is not mapped"):
        torch.vmap(lambda x: append(x, x, cache[0], cache[1]), out_dims=None)(new)
    keys, values = cache.clone(), cache.clone()
    torch.vmap(append, out_dims=None)(new, -new, keys, values)
    assert same_bits(keys[:, :, 2:5], new)
    assert same_bits(values[:, :, 2:5], -new)


def paged(x, **options):
    x = x.view(1, 8, 2, 16)
    table = torch.zeros(1, 1, dtype=torch.int32, device=x.device)
    return x + pagewarp.attention(x, x, x, page_table=table, **options)


def appending(x):
    x = x.view(1, 8, 2, 16)
    k, v = (torch.zeros_like(x.detach()) for _ in "kv")
    return x + flash_attn.flash_attn_with_kvcache(x, k, v, x, x, cache_seqlens=0)


def writing_a_cache(x):
    x = x.view(1, 8, 2, 16)
    k, v = (torch.zeros_like(x.detach()) for _ in "kv")
    pagewarp.append_kv(x, x, k, v, slot_mapping=torch.arange(8, device=x.device)[None])
    return x + k


def product_out(x):
    return x[:, :8] + pagewarp.grouped_mm(x[None], x[None].mT, out=x.detach()[None, :, :8].clone())


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(layer, x, strict=False):
    return torch.export.export(Module(layer), (x,), strict=strict)


@pytest.mark.parametrize("layer", [paged, appending, writing_a_cache, product_out])
def test_no_transform_hides_that_there_is_no_backward_pass(device, layer):
    x = randn(2, 8, 32, device=device)
    for attempt in (
        lambda: gradient(loss_of(torch.vmap(layer)), x),
        lambda: torch.vmap(func.grad(loss_of(layer)))(x),
        lambda: gradient(loss_of(exported(layer, x[0]).module()), x[0]),
    ):
        with pytest.raises((NotImplementedError, ValueError), match=f"{NO_BACKWARD}|out is given"):
            attempt()


def test_a_gradient_of_a_gradient(device):
    def second(layer, grad):
        return grad(lambda x: grad(loss_of(layer))(x).float().sum())(x)

    def by_autograd(loss):
        return lambda x: torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)[0]

    x = small_integers(8, 32, device=device)
    with pytest.raises(NotImplementedError, match="no double backward"):
        second(attention, func.grad)
    for layer in products, merge:
        assert_alike(second(layer, func.grad), second(layer, by_autograd))


@pytest.mark.parametrize(
    "layer",
    [*LAYERS.values(), paged, appending, writing_a_cache, product_out],
    ids=[*LAYERS, "paged", "appending", "writing-a-cache", "product-out"],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_refused(device, layer, grad_mode):
    x = randn(2, 8, 32, device=device)
    with grad_mode():
        with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
            func.jvp(layer, (x[0],), (x[1],))
        with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
            func.jvp(torch.vmap(layer), (x,), (x.clone(),))
        with forward_ad.dual_level():
            layer(x[0])
            with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
                layer(forward_ad.make_dual(x[0], x[1]))


def test_forward_mode_is_refused_around_reverse_mode(device):
    x, tangent = randn(2, 8, 32, device=device)
    with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
        func.jvp(func.grad(loss_of(attention)), (x,), (tangent,))


@every_layer
@pytest.mark.parametrize("form", ["traced", "strict", "decomposed", "no_grad"])
def test_an_exported_program_trains(device, layer, form):
    example, x = (randn(8, 32, device=device, seed=seed) for seed in range(2))
    with torch.set_grad_enabled(form != "no_grad"):
        program = exported(layer, example, strict=form == "strict")
    if form == "decomposed":
        program = program.run_decompositions({})
    assert_alike(gradient(loss_of(program.module()), x), gradient(loss_of(layer), x))


def test_an_exported_program_tells_autograd_what_it_overwrites(device):
    def overwrite(out):
        return pagewarp.attention(*[torch.ones_like(out)] * 3, out=out)

    saved = torch.zeros(1, 8, 2, 16, dtype=torch.bfloat16, device=device)
    program = exported(overwrite, saved).module()
    product = saved * torch.ones_like(saved, requires_grad=True)
    program(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("layer", [attention, products, merge])
def test_a_compiled_transform(device, layer):
    torch.compiler.reset()
    x = randn(2, 8, 32, device=device)
    per_sample = torch.vmap(func.grad(loss_of(layer)))
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    assert_alike(compiled(x), by_loop(layer, x))


@every_layer
def test_checkpoints(device, layer):
    def keep_ours(_, operator, *args, **kwargs):
        ours = operator in ops.COMPUTING
        return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE

    x = randn(8, 32, device=device)
    expected = gradient(loss_of(layer), x)
    selective = partial(create_selective_checkpoint_contexts, keep_ours)
    for options in (
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective},
    ):
        leaf = x.clone().requires_grad_()
        loss_of(partial(checkpoint, layer, **options))(leaf).backward()
        assert_alike(leaf.grad, expected)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide", ["qkv", "qk", "q", ""])
def test_autocast_gives_what_casting_first_gives(device, narrow, wide):
    shapes = (1, 8, 2, 16), (1, 8, 1, 16)
    inputs = dict(zip("qkv", random_qkv(*shapes, device, narrow), strict=True))
    inputs["sinks"] = randn(2, device=device, dtype=torch.float32)
    mixed = {name: x.float() if name in wide else x.clone() for name, x in inputs.items()}
    results = []
    for given, enabled in (inputs, False), (mixed, True):
        with torch.autocast(device, narrow, enabled=enabled):
            out = pagewarp.attention(**{name: x.requires_grad_() for name, x in given.items()})
        results.append((out, *torch.autograd.grad(out.sum(), [*given.values()])))
    assert results[1][0].dtype == narrow
    for expected, actual in zip(*results, strict=True):
        assert torch.equal(actual, expected.to(actual.dtype))


def test_autocast_follows_a_cache_and_leaves_a_call_that_needs_no_cast(device):
    q, k, v = random_qkv((1, 2, 2, 16), (1, 8, 1, 16), device, torch.float16)
    new = k[:, :2] + 1
    caches = k.clone(), v.clone()
    expected = flash_attn.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=3)
    with torch.autocast(device, torch.bfloat16):
        out = flash_attn.flash_attn_with_kvcache(q.float(), k, v, new.float(), new, cache_seqlens=3)
        assert pagewarp.attention(q, k, v).dtype == torch.float16
    assert all(map(same_bits, (out, k, v), (expected, *caches)))


def test_autocast_of_a_product_whose_rows_lose_their_alignment(device):
    a, b, bias = (
        small_integers(*shape, device=device, dtype=torch.float32).requires_grad_()
        for shape in ((2, 8, 12), (2, 12, 20), (2, 20))
    )
    with torch.autocast(device, torch.bfloat16):
        results = pagewarp.grouped_mm(a, b, bias=bias), torch.baddbmm(bias[:, None], a, b)
    assert same_bits(*results)
    ours, theirs = (torch.autograd.grad(x.sum(), (a, b, bias)) for x in results)
    assert all(map(torch.equal, ours, theirs))


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments, **options)
        if result.requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_flops_of_attention(device, mode):
    q, k, v = random_qkv((1, 8, 1, 16), (1, 8, 1, 16), device)
    with mode():
        assert flops(pagewarp.attention, q, k, v) == 4096
        assert flops(pagewarp.attention, q, k, v, causal=True, out=torch.empty_like(q)) == 4096
        assert flops(pagewarp.attention, *(x.to("meta") for x in (q, k, v))) == 4096
        assert flops(pagewarp.attention, q, k, v[..., :8]) == 3072
        new = q[:, :2]
        assert flops(flash_attn.flash_attn_with_kvcache, q, k, v, new, new, cache_seqlens=3) == 2560
    assert flops(pagewarp.attention, q.requires_grad_(), k, v) == 4096 * 7 // 2


def test_flops_follow_the_lengths(device):
    q, k, v = random_qkv((7, 4, 16), (6, 4, 2, 16), device)
    per_pair = 4 * 4 * 16
    offsets, table = int32([0, 2, 7], device), int32([[0, 1, 2], [3, 4, 5]], device)
    count = partial(flops, pagewarp.attention, q, cu_seqlens_q=offsets)
    assert count(k, v, page_table=table) == per_pair * 7 * 12
    assert count(k, v, page_table=table, seqused_k=int32([3, 9], device)) == per_pair * (6 + 45)
    assert count(q, q, cu_seqlens_k=offsets) == per_pair * (4 + 25)


def test_flops_of_products(device):
    a, b = randn(8, 16, device=device), randn(1, 16, 8, device=device)
    count = partial(flops, pagewarp.grouped_mm)
    assert count(a, b, offs=int32([8], device)) == 2048
    assert count(a, b, offs=int32([5], device)) == 1280
    assert count(a[None], b) == 2048
    assert count(a, b[0], offs=int32([8, 16], device)) == 2048
    assert count(a[None], b[0], offs=int32([8], device)) == 2048
    assert count(a.requires_grad_(), b.requires_grad_(), offs=int32([8], device)) == 3 * 2048
