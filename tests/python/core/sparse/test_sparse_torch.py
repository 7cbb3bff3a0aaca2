"""Sparse attention and its indexer under PyTorch's compiler, transforms and tools."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from support.cases import Call, Case
from support.memory import int32, randn, same_bits
from support.records import latent_cache
from support.selections import Selection
from support.sparse_cases import Keys, SparseCall


def flops_of(call, **changes):
    with FlopCounterMode(display=False) as counter:
        call.run(**changes)
    return counter.get_total_flops()


def test_a_layer_compiles_whole_for_any_number_of_rows(device):
    def layer(q, cache, out, indexer):
        slots = pagewarp.select_keys(**indexer)
        pagewarp.sparse_attention(-q, cache, slots, cache_format="ds-v3.2", out=out)
        return pagewarp.sparse_attention(q, cache, slots, cache_format="ds-v3.2", return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    cache, _ = latent_cache("ds-v3.2", 576, 4, 64, torch.arange(256), device)
    for rows in 2, 3, 9:
        q, indexer = (
            randn(rows, 8, 576, device=device),
            Selection(device, ((rows, 100),), 16).arguments,
        )
        first, second = q.new_zeros(2, rows, 8, 512)
        results = compiled(q, cache, first, indexer), layer(q, cache, second, indexer)
        assert all(map(same_bits, *results))
        assert same_bits(first, second)


@pytest.mark.parametrize("name", ["q", "cache", "sinks"])
@pytest.mark.parametrize("gives_out", [False, True])
def test_the_forward_pass_runs_and_gradients_are_refused(device, name, gives_out):
    call = SparseCall(device, Keys((5, 9)), sinks=torch.float32)
    expected = call.run()
    tracked = {name: call.arguments[name].detach().requires_grad_()}
    got = call.run(**tracked, out=torch.zeros_like(expected) if gives_out else None)
    assert same_bits(got.detach(), expected)
    with pytest.raises(NotImplementedError, match="sparse_attention has no backward pass"):
        got.sum().backward()


def test_forward_mode_is_refused(device):
    call = SparseCall(device, Keys((5, 9)))
    q = call.arguments["q"].clone()
    with pytest.raises(NotImplementedError, match="sparse_attention has no forward mode"):
        torch.func.jvp(lambda q: call.run(q=q), (q,), (q,))


def test_a_selection_takes_weights_that_require_a_gradient(device):
    call = Selection(device, ((2, 70),), 8)
    assert torch.equal(
        call.run(weights=call.arguments["weights"].clone().requires_grad_()), call.run()
    )


def test_vmap_is_a_loop(device):
    for call, name in (
        (SparseCall(device, Keys((5, 9))), "q"),
        (Selection(device, ((2, 70),), 8), "weights"),
    ):
        slices = torch.stack([call.arguments[name], -call.arguments[name]])

        def run(part, call=call, name=name):
            return call.run(**{name: part})

        assert same_bits(torch.vmap(run)(slices), torch.stack([*map(run, slices)]))


@pytest.mark.parametrize("form", [None, "ds-v3.2"])
@pytest.mark.parametrize("autocast_type", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_queries_become_bfloat16(device, form, autocast_type):
    call = SparseCall(device, Keys((5, 9)), form=form, sinks=autocast_type)
    with torch.autocast(device, autocast_type):
        got = call.run(q=call.arguments["q"].float())
    assert same_bits(got, call.run(sinks=call.arguments["sinks"].float()))


def test_under_autocast_the_indexers_weights_become_float32(device):
    call = Selection(device, ((2, 70),), 8, exact=True)
    with torch.autocast(device, torch.bfloat16):
        got = call.run(weights=call.arguments["weights"].bfloat16())
    assert torch.equal(got, call.run())


def test_flops_count_whole_lists(device):
    call = SparseCall(device, Keys((5, 9), top=20), Keys((1, 1), top=4), heads=3)
    qv, q = call.arguments["q"].split((512, 64), -1)
    assert flops_of(call) == flops_of(call, q=q, qv=qv) == 2 * 2 * 3 * 24 * (576 + 512)
    blocks = Call(Case(((5, 40), (2, 10)), blocks=(8, 1, 3)), device)
    assert flops_of(blocks) == 2 * 4 * (5 * 24 + 2 * 10) * (64 + 64)


def test_flops_of_the_indexer(device):
    call = Selection(device, ((2, 70), (1, 5)), 8, heads=3, spare=1)
    assert flops_of(call) == 2 * 3 * 128 * (2 * 70 + 5)
    lengths = int32([99, 60, -1, 4, 99], device)
    assert flops_of(call, seqused_k=None, row_lengths=lengths) == 2 * 3 * 128 * (60 + 4)
