"""A custom mask, ALiBi and dropout under PyTorch's transforms and tools."""

import copy
import io
import pickle
from dataclasses import FrozenInstanceError, replace
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from pagewarp._core import ops, packing
from support.cases import Call, Case
from support.flex_cases import EVERY
from support.gradients import Backward
from support.masks import MaskSpec, from_runs
from support.memory import int32, random_qkv, same_bits

DENSE = Case(((20, 140),) * 2, queries="dense", keys="dense", **EVERY)


def same_mask(a: pagewarp.Mask, b: pagewarp.Mask) -> bool:
    (ours, form), (theirs, other_form) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    return form == other_form and all(map(torch.equal, ours, theirs))


def test_a_mask_is_a_frozen_tree_of_its_tensors(device: str) -> None:
    mask = Call(DENSE, "cpu").arguments["mask"]
    assert len(pytree.tree_leaves(mask)) == 4
    assert len(pytree.tree_leaves(pagewarp.Mask(mask.intervals, 140))) == 1
    assert same_mask(pytree.tree_map(lambda x: x.to(device), mask), mask.to(device))
    assert mask.to("cpu").intervals is mask.intervals
    assert repr(mask).startswith("Mask(keys=140, intervals=[2, 4, 20, 4], blocks=")
    with pytest.raises(FrozenInstanceError):
        mask.keys = 3


def test_a_saved_mask_has_a_format(monkeypatch: pytest.MonkeyPatch) -> None:
    mask, file = Call(DENSE, "cpu").arguments["mask"], io.BytesIO()
    torch.save(mask, file)
    assert same_mask(torch.load(io.BytesIO(file.getvalue())), mask)
    assert same_mask(copy.deepcopy(mask), mask)
    saved = pickle.dumps(mask)
    monkeypatch.setattr("pagewarp._core.mask._FORMAT", 2)
    with pytest.raises(ValueError, match=r"^a saved Mask has format 1; expected 2"):
        pickle.loads(saved)


def test_other_calls_keep_their_shorter_operators(device: str) -> None:
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, _: Any, values: Any, keywords: Any = None
        ) -> Any:
            called.append(operator)
            return operator(*values, **keywords or {})

    q, k, v = random_qkv((1, 2, 2, 64), (1, 9, 2, 64), device)
    called: list[Any] = []
    with Noting():
        pagewarp.attention(q, k, v, mask=None, dropout=0.0)
        pagewarp.attention(q, k, v, softcap=1.0)
    assert called == [ops.common_attention, ops.attention]


def test_compile(device: str) -> None:
    backward = Backward(DENSE, device, with_lse=True)
    compiled = torch.compile(pagewarp.attention, fullgraph=True, backend="aot_eager")
    assert backward.through_autograd(compiled, deterministic=True).same_bits(backward.check())


def test_one_compiled_graph_makes_masks_of_other_lengths(device: str) -> None:
    def layer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        row = torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
        mask = pagewarp.Mask(torch.stack([row // 2, row + 1], -1)[None, None], k.shape[1])
        return pagewarp.attention(q, k, v, mask=mask)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in ("default", 9), ("fail_on_recompile", 133):
        inputs = random_qkv((1, tokens, 4, 64), (1, tokens + 5, 2, 64), device)
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(*inputs), layer(*inputs))


def test_export(device: str) -> None:
    class Layer(torch.nn.Module):
        def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, slopes: Tensor) -> Tensor:
            flex = {"mask": mask, "alibi_slopes": slopes, "dropout": 0.5}
            return pagewarp.attention(q, k, v, deterministic=True, **flex)

    def inputs(seed: int) -> tuple[Any, ...]:
        given = Call(replace(DENSE, seed=seed), device).arguments
        return (*(given[name] for name in ("q", "k", "v", "mask", "alibi_slopes")),)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), inputs(0)), file)
    results, (q, *rest) = [], inputs(1)
    for layer in Layer(), torch.export.load(io.BytesIO(file.getvalue())).module():
        torch.manual_seed(0)
        out = layer(q.requires_grad_(), *rest)
        results.append((out, *torch.autograd.grad(out.sum(), q)))
    assert all(map(same_bits, *results))


def test_vmap_over_masks_slopes_and_seeds(device: str) -> None:
    names = "q", "k", "v", "mask", "alibi_slopes", "dropout_seed"
    calls = [Call(replace(DENSE, seed=seed), device).arguments for seed in range(2)]
    slices = [{name: given[name] for name in names} for given in calls]

    def gradient(given: dict[str, Any]) -> Tensor:
        def loss(q: Tensor) -> Tensor:
            return pagewarp.attention(**given | {"q": q}, dropout=0.1, deterministic=True).sum()

        return torch.func.grad(loss)(given["q"])

    stacked = pytree.tree_map(lambda *parts: torch.stack(parts), *slices)
    assert same_bits(torch.vmap(gradient)(stacked), torch.stack([*map(gradient, slices)]))


def test_a_drawn_seed_follows_the_randomness_of_vmap(device: str) -> None:
    def layer(x: Tensor) -> Tensor:
        return pagewarp.attention(x, x, x, dropout=0.5)

    twice = random_qkv((1, 9, 2, 64), (1,), device)[0].expand(2, 1, 9, 2, 64)
    assert same_bits(*torch.vmap(layer, randomness="same")(twice))
    assert not same_bits(*torch.vmap(layer, randomness="different")(twice))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(layer)(twice)


def test_autocast(device: str) -> None:
    call = Call(DENSE, device)
    wide, slopes = call.arguments["q"].float(), call.arguments["alibi_slopes"].bfloat16()
    with torch.autocast(device, torch.bfloat16):
        out = call.run(q=wide, alibi_slopes=slopes)
    assert same_bits(out, call.run(alibi_slopes=slopes.float()))


def test_flops_are_those_of_the_plain_call(device: str) -> None:
    backward = Backward(DENSE, device)
    with FlopCounterMode(display=False) as counter:
        backward.through_autograd()
    assert counter.get_total_flops() == 2 * (2 * 4 * 20 * 140) * 7 * 64


def test_a_mask_that_changes_before_the_backward_pass_is_noticed(device: str) -> None:
    backward = Backward(DENSE, device)
    out = backward.call.run(**backward.leaves())
    backward.arguments["mask"].intervals.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("by_slot", [False, True], ids=["by-length", "by-slot"])
def test_appending_first(device: str, by_slot: bool) -> None:
    q, k, v = random_qkv((2, 1, 4, 64), (2, 140, 2, 64), device)
    flex = {"mask": from_runs(((3, 9), (100, 140)), 1, 140, device)}
    flex["alibi_slopes"] = torch.full((4,), 0.125, device=device)
    expected = pagewarp.attention(q, k, v, **flex)
    new = {"new_k": k[:, -1:].clone(), "new_v": v[:, -1:].clone()}
    k[:, -1] = v[:, -1] = torch.nan
    new["seqused_k"] = int32([139 + by_slot] * 2, device)
    if by_slot:
        new["slot_mapping"] = torch.tensor([[139], [279]], device=device)
    torch.testing.assert_close(packing.append_and_attend(q, k, v, **new, **flex), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 200], ids=["decode", "prefill"])
def test_a_graph_is_replayed_with_another_mask_slopes_and_seed(queries: int) -> None:
    mask = MaskSpec("tiles", varies="batch", bitmaps="head")
    case = Case(((queries, 2000),) * 2, queries="dense", keys="dense", **EVERY | {"mask": mask})
    captured, graph = Call(case, "cuda"), torch.cuda.CUDAGraph()
    captured.run()
    with torch.cuda.graph(graph):
        results = captured.run(return_lse=True)
    for seed in 1, 2:
        call = Call(replace(case, seed=seed), "cuda")
        pytree.tree_map(
            lambda old, new: torch.is_tensor(old) and old.copy_(new),
            captured.arguments,
            call.arguments,
        )
        graph.replay()
        call.check_results(*results)
