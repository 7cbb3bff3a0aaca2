"""Every operator has a fake implementation and passes `opcheck`. A new one needs a case here."""

import subprocess
import sys

import pytest
import torch

import pagewarp
from pagewarp._core import mask, ops
from support.experts import random_layer
from support.masks import MaskSpec
from support.memory import int32, randn, random_qkv
from support.packed_products import random_product
from support.selections import Selection
from support.sparse_cases import Keys, SparseCall


def arguments_for(operator, case):
    """A case serves a family of operators, and has the arguments of them all."""
    names = {argument.name for argument in operator._schema.arguments}
    return ops.arguments(operator, **{name: case[name] for name in names & case.keys()})


def attending(device):
    q, k, v = random_qkv((2, 3, 4, 64), (2, 16, 2, 64), device)
    given = {"q": q, "k": k, "v": v, "seqused_k": int32([5, 9], device), "causal": True}
    return given | {"return_lse": True, "deterministic": True, "out": torch.zeros_like(q)}


def appending(device):
    given = attending(device)
    return given | {f"new_{name}": given[name][:, :3] + 1 for name in "kv"}


def writing_a_cache(device):
    given = appending(device)
    names = {"k": "new_k", "v": "new_v", "k_cache": "k", "v_cache": "v"}
    return {name: given[old] for name, old in (names | {"cache_seqlens": "seqused_k"}).items()}


def differentiating(device):
    given = attending(device)
    forward = arguments_for(ops.attention, given)
    out, lse = ops.attention(*forward)
    size = ops.attention_backward_workspace_bytes(*forward)
    given |= {f"grad_{name}": torch.zeros_like(given[name]) for name in "qkv"}
    workspace = torch.zeros(size // 4 + 1, dtype=torch.int32, device=device)
    return given | {"out": out, "lse": lse, "grad_out": out + 1, "workspace": workspace}


def multiplying(device):
    a, b = randn(24, 32, device=device), randn(2, 32, 16, device=device, seed=1)
    return {"a": a, "b": b, "offs": int32([8, 24], device), "out": a.new_zeros(24, 16)}


def multiplying_packed(device):
    product = random_product(device, "int4", (3, 9), tail=0, bias=torch.float32)
    given = product.arguments() | {"format": 3, "features": 288, "activation": 1}
    return given | {"b": given["b"].data, "out": product.a.new_zeros(12, 144)}


def merging(device):
    outs = randn(2, 3, 4, 64, device=device)
    lses = randn(2, 4, 3, device=device, dtype=torch.float32)
    return {"outs": [outs], "lses": [lses], "stacked": True, "out": outs[0] * 0}


def merging_a_list(device):
    given = merging(device)
    return given | {name: [*given[name][0]] for name in ("outs", "lses")} | {"stacked": False}


def routing(device):
    given = random_layer(device, "mxfp4", bias=torch.float32, hidden=32, inner=32).arguments()
    given |= {name: given[name].data for name in ("gate_up", "down")}
    return given | {"format": 2, "activation": 1, "out": torch.zeros_like(given["x"])}


def routing_plain(device):
    return random_layer(device, bias=torch.float32, hidden=32, inner=16).arguments() | {
        "activation": 1
    }


def differentiating_experts(device):
    given = routing_plain(device)
    out, preactivation = ops.moe_for_backward(*arguments_for(ops.moe, given))
    wanted = {f"wants_{name}": name != "down" for name in ops.MOE_GRADIENTS}
    return given | wanted | {"preactivation": preactivation, "grad_out": out + 1}


def packing(device):
    return vars(random_layer(device, "int4", hidden=96, inner=32).gate_up) | {"format": 3}


def planning(device):
    used = int32([5, 9], device)
    return {"seqused_k": used, "out": pagewarp.plan(used), "queries": 1, "group_size": 2}


def finding_prefixes(device):
    given = {"page_table": int32([[4, 1], [4, 2]], device), "seqused_k": int32([600, 900], device)}
    out = pagewarp.find_prefixes(**given, page_size=512)
    return given | {"out": out * 0, "page_size": 512, "queries": 1}


def quantising(device):
    given = {"q": randn(3, 2, 128, device=device), "weights": randn(3, 2, device=device)}
    given |= {"positions": torch.arange(3, device=device), "cos_sin": randn(3, 64, device=device)}
    return given | {"interleaved": True, "weight_scale": 0.5}


def selecting(device):
    call = Selection(device, ((2, 70), (1, 5)), 8)
    return call.arguments | {"out": call.run() * 0}


def attending_sparsely(device):
    call = SparseCall(device, Keys((9, 0)), Keys((3, 5), unused="counts"), form="ds-v4", width=512)
    return call.arguments | {"cache_format": 2, "return_lse": True, "out": call.run() * 0}


def tracked(case, *names):
    def with_leaves(device):
        given = case(device)
        for name in names:
            for tensor in given[name] if isinstance(given[name], list) else [given[name]]:
                tensor.requires_grad_()
        return given

    return with_leaves


def flexing(case):
    def with_flex(device):
        drawn = MaskSpec(bitmaps="").draw(((3, 16),), 4, 3, 16, seed=0).to(device)
        flex = dict(zip(mask.ARGUMENTS, mask.as_arguments(drawn), strict=True))
        flex |= {"alibi_slopes": torch.full((4,), 0.25, device=device), "dropout": 0.5}
        given = case(device) | flex | {"dropout_seed": torch.tensor([7], device=device)}
        if case is differentiating:  # A mask takes more.
            query = ops.flex_attention_backward_workspace_bytes
            size = query(*arguments_for(query, given))
            given["workspace"] = given["workspace"].new_zeros(size // 4 + 1)
        return given

    return with_flex


def an_unused_result(device):
    return {"grad": torch.zeros(3, device=device), "reason": "why"}


def nothing(_):
    return {}


CASES = {
    "append_and_attend": appending,
    "append_and_attend_out": appending,
    "append_kv": writing_a_cache,
    "attention": tracked(attending, "q", "k", "v"),
    "attention_backward": differentiating,
    "attention_backward_out": differentiating,
    "attention_backward_workspace_bytes": attending,
    "attention_options": nothing,
    "attention_out": attending,
    "built_with_cuda": nothing,
    "common_attention": tracked(attending, "q", "k", "v"),
    "common_attention_out": attending,
    "describe_attention": attending,
    "grouped_mm": tracked(multiplying, "a", "b"),
    "grouped_mm_out": multiplying,
    "grouped_mm_packed": multiplying_packed,
    "grouped_mm_packed_out": multiplying_packed,
    "merge_states": tracked(merging, "outs", "lses"),
    "merge_states_out": merging_a_list,
    "moe": tracked(routing_plain, *ops.MOE_GRADIENTS),
    "moe_backward": differentiating_experts,
    "moe_for_backward": tracked(routing_plain, "x", "down"),
    "moe_out": routing,
    "pack_experts": packing,
    "find_prefixes": finding_prefixes,
    "plan": planning,
    "plan_size": nothing,
    "prefixes_size": nothing,
    "quantise_queries": quantising,
    "refuse_backward": an_unused_result,
    "select_keys": selecting,
    "select_keys_out": selecting,
    "sparse_attention": attending_sparsely,
    "sparse_attention_out": attending_sparsely,
    "version": nothing,
}
CASES |= {
    f"flex_{name}": flexing(case)
    for name, case in CASES.items()
    if name.startswith(("append_and_attend", "attention", "describe")) and case is not nothing
}


def test_every_operator_has_a_case():
    """In a new interpreter, so that the answer does not depend on what other tests imported."""
    code = "import pagewarp, torch; print(*torch._C._dispatch_get_all_op_names())"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.removeprefix("pagewarp::") for name in names if name.startswith("pagewarp::")}
    assert ours == {*CASES}


@pytest.mark.parametrize("name", CASES)
def test_opcheck(device, name, monkeypatch):
    # `opcheck` looks for writes with `allclose`, which cannot take FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **x: allclose(a.double(), b.double(), **x))
    operator = getattr(torch.ops.pagewarp, name).default
    torch.library.opcheck(operator, arguments_for(operator, CASES[name](device)))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name] is not nothing])
def test_every_operator_on_tensors_has_a_kernel_for_autograd(name):
    table = torch._C._dispatch_dump_table(f"pagewarp::{name}").splitlines()
    for key in "AutogradCPU", "AutogradCUDA":
        (entry,) = (line for line in table if line.startswith(f"{key}:"))
        assert "[autograd kernel]" in entry
        assert "fallthrough" not in entry
