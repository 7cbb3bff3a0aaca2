"""FP8, MLA and tree masks through `pagewarp.flash_attn` and PyTorch's tracers."""

import pytest
import torch

import pagewarp
from pagewarp import flash_attn
from pagewarp._core import ops
from support.cases import DESCALES, Call
from support.memory import FP8, bits_of, int32, randn, same_bits
from support.model_cases import case_of

LENGTHS = ((3, 90), (3, 90))
CASES = {
    "fp8": ("fp8", {"descales": "tensor"}),
    "fp8-q": ("fp8-q", {"descales": "entries"}),
    "qv": ("latent", {"latent": "slices"}),
    "latent": ("latent", {}),
    "tree": ("tree", {}),
}
each_case = pytest.mark.parametrize("name", CASES)


def call_of(name, device, **layout):
    feature, changes = CASES[name]
    return Call(case_of(feature, LENGTHS, **changes, **layout), device)


def extras_of(call):
    names = "qv", *DESCALES, "tree_mask", "tree_keys"
    return {name: call.arguments[name] for name in names if name in call.arguments}


@each_case
def test_flash_attn_with_kvcache(device, name):
    call = call_of(name, device, queries="dense")
    q, k, v, used, table = (call.arguments[n] for n in ("q", "k", "v", "seqused_k", "page_table"))
    plan = flash_attn.get_scheduler_metadata(
        2, 3, 96, *call.case.heads, q.shape[-1], used, k.dtype, v.shape[-1], page_size=16
    )
    out, lse, *_ = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=used, page_table=table, causal=True, scheduler_metadata=plan,
        return_softmax_lse=True, **extras_of(call),
    )  # fmt: skip
    assert all(map(same_bits, (out, lse), call.check()))


@each_case
def test_flash_attn_varlen_func(device, name):
    call = call_of(name, device, keys="packed")
    tensors = (call.arguments[n] for n in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"))
    out = flash_attn.flash_attn_varlen_func(*tensors, 3, 90, causal=True, **extras_of(call))
    call.check_results(out, call.run(return_lse=True)[1])


@pytest.mark.parametrize("name", [name for name in CASES if name != "tree"])
def test_flash_attn_func(device, name):
    call = call_of(name, device, queries="dense", keys="dense")
    qkv = (call.arguments[n] for n in "qkv")
    assert same_bits(flash_attn.flash_attn_func(*qkv, causal=True, **extras_of(call)), call.run())


# The check of the schema compares tensors with an operator that FP8 does not have.
FP8_CHECKS = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"


@pytest.mark.parametrize("name", ["fp8", "fp8-q", "qv", "tree"])
def test_opcheck(device, name):
    call = call_of(name, device, queries="dense", keys="dense")
    arguments = ops.arguments(**call.arguments, return_lse=True)
    checks = {"test_utils": FP8_CHECKS} if call.case.fp8 else {}
    torch.library.opcheck(ops.attention, arguments, **checks)


@each_case
def test_compile(device, name):
    call = call_of(name, device)

    def step(arguments):
        return pagewarp.attention(**arguments, return_lse=True)

    torch.compiler.reset()
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(call.arguments)
    assert all(map(same_bits, results, step(call.arguments)))


def test_compile_a_step_that_quantises(device):
    q, new = randn(2, 1, 4, 64, device=device), randn(2, 2, 1, 2, 64, device=device, seed=1)
    used, descale = int32([3, 9], device), torch.tensor(0.3, device=device)

    def step(k, v):
        descales = {"k_descale": descale, "v_descale": descale}
        pagewarp.append_kv(*new, k, v, cache_seqlens=used, **descales)
        return flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=used + 1, **descales)

    caches = [randn(2, 16, 2, 64, device=device, seed=n % 2).to(FP8) for n in range(4)]
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*caches[:2])
    assert same_bits(out, step(*caches[2:]))
    assert torch.equal(bits_of(caches[0]), bits_of(caches[2]))


@pytest.mark.parametrize(
    ("name", "leaf", "reason"),
    [
        ("fp8", "q", "float8"),
        ("fp8-q", "v_descale", "float8"),
        ("qv", "qv", "qv"),
        ("latent", "q", "head dimension over 512"),
        ("tree", "k", "tree_mask"),
    ],
)
def test_the_backward_pass_is_refused_when_it_runs(device, name, leaf, reason):
    call = call_of(name, device, keys="packed")
    out = call.run(**{leaf: call.arguments[leaf].detach().requires_grad_()})
    assert same_bits(out.detach(), call.run())
    with pytest.raises(NotImplementedError, match=f"{reason}.* no backward pass"):
        out.sum().backward()
