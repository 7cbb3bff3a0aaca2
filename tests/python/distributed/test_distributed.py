"""`pagewarp.distributed` on groups of 1 to 4 processes, over gloo.

With device "cuda" the processes share one GPU, and a stand-in carries the ring's transfers.
"""

import math
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import pagewarp
from pagewarp import distributed
from pagewarp._core import ops
from support.memory import FP8, int32, random_qkv, same_bits
from support.ranks import World, strict_transport, subgroup
from support.reference import visible
from support.sharded import Prompt, Step, run_prompt, run_step

CAUSAL = {"causal": True}
RAGGED = {"slots": (48, 0, 288, 24, 72), "packed": True}
PADDED = RAGGED | {"used": (48, 0, 203, 1, -1)}

PROMPTS = {
    "full": Prompt(),
    "causal": Prompt(options=CAUSAL),
    "packed-full": Prompt(**RAGGED, heads=(3, 3)),
    "packed-causal": Prompt(**RAGGED, heads=(4, 1), widths=(128, 128), options=CAUSAL),
    "padded-full": Prompt(**PADDED, sinks=True, with_lse=True),
    "padded-causal": Prompt(**PADDED, widths=(192, 128), with_lse=True, options=CAUSAL),
    "dense-padded": Prompt(used=(90, 41), sinks=True, widths=(256, 256), options=CAUSAL),
    "softcap": Prompt(sinks=True, options=CAUSAL | {"scale": 0.3, "softcap": 5.0}),
}
STEPS = {
    "paged": Step(),
    "dense": Step(page_size=None, run=1, options=CAUSAL),
    "sinks": Step(sinks=True, options={"scale": 0.3, "softcap": 5.0}),
    "odd-sizes": Step(lengths=(70,), heads=(3, 1), width=8),
    "several-full": Step(tokens=3),
    "several-interleaved": Step(tokens=5, run=1, sinks=True, options=CAUSAL),
    "several-across-pages": Step(tokens=7, options=CAUSAL),
    "several-64": Step(tokens=64, run=100, options=CAUSAL),
    "latent": Step(heads=(4, 1), width=576, latent=True, tokens=2, run=1, options=CAUSAL),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    yield world
    world.close()


def test_the_public_names():
    names = {name for name in vars(distributed) if name[0] != "_"}
    assert names == {"attention", "decode", "positions", "shard", "unshard"}


# Sharding


def _shards(group):
    layout = {"cu_seqlens": int32([0, 8, 8, 12], "cpu"), "group": group}
    return [
        distributed.shard(torch.arange(8)[None], group=group)[0].tolist(),
        distributed.positions(8, group=group).tolist(),
        distributed.shard(torch.arange(12), **layout).tolist(),
        distributed.positions(12, **layout).tolist(),
    ]


def test_the_layout_is_megatron_s(world):
    first, second = world.run(2, _shards)
    assert first == [[0, 1, 6, 7], [0, 1, 6, 7], [0, 1, 6, 7, 8, 11], [0, 1, 6, 7, 0, 3]]
    assert second == [[2, 3, 4, 5], [2, 3, 4, 5], [2, 3, 4, 5, 9, 10], [2, 3, 4, 5, 1, 2]]


def _round_trip(group, x, layout):
    return distributed.unshard(distributed.shard(x, **layout, group=group), **layout, group=group)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_unshard_undoes_shard(world, size):
    numbers, offsets = torch.arange(72 * 3).view(3, 72), int32([0, 24, 24, 72], "cpu")
    for x, layout in (
        (numbers, {}),
        (numbers.T % 3 == 1, {"dim": 0}),
        (numbers.T.bfloat16(), {"cu_seqlens": offsets}),
        (numbers.short(), {"cu_seqlens": offsets, "dim": -1}),
        (numbers[:, :0], {}),
    ):
        for whole in world.run(size, _round_trip, x, layout):
            torch.testing.assert_close(whole, x, rtol=0, atol=0)


def _gradient_of_round_trip(group):
    x = torch.zeros(1, 8, requires_grad=True)
    _round_trip(group, x, {}).backward(torch.arange(8.0)[None] * 10 ** dist.get_rank(group))
    return x.grad[0].tolist()


def test_the_helpers_differentiate_the_sum_of_the_ranks_losses(world):
    expected = [[0, 11, 0, 0, 0, 0, 66, 77], [0, 0, 22, 33, 44, 55, 0, 0]]
    assert world.run(2, _gradient_of_round_trip) == expected


# Context-parallel attention


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", PROMPTS)
def test_attention_keeps_the_bounds_of_one_process(world, name, size, device, dtype):
    results = world.run(size, run_prompt, PROMPTS[name], device, dtype)
    PROMPTS[name].check(results[0], device, dtype)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("name", PROMPTS)
def test_attention_equals_one_process(world, name, size):
    expected = PROMPTS[name].run_whole("cpu", torch.float32)
    for results in world.run(size, run_prompt, PROMPTS[name], "cpu", torch.float32):
        torch.testing.assert_close(results, expected)


def test_one_rank_takes_any_length_and_changes_no_bit(world):
    case = Prompt(slots=(7, 30), packed=True, options=CAUSAL)
    (results,) = world.run(1, run_prompt, case, "cpu", torch.bfloat16)
    assert all(map(same_bits, results, case.run_whole("cpu", torch.bfloat16)))


@pytest.mark.parametrize("case", [Prompt(slots=(0, 0)), Prompt(slots=(0,), packed=True)])
def test_no_tokens(world, case):
    for results in world.run(2, run_prompt, case, "cpu", torch.bfloat16):
        torch.testing.assert_close(results, case.run_whole("cpu", torch.bfloat16))


def test_deterministic_gradients_repeat(world, device):
    case = Prompt(slots=(1536,), options=CAUSAL | {"deterministic": True})
    first, second = (world.run(2, run_prompt, case, device, torch.bfloat16)[0] for _ in range(2))
    assert all(map(same_bits, first, second))


def _lopsided_sums(group, device):
    """Each rank's queries weigh all 8 keys alike, so every block's share is exact."""
    rank = dist.get_rank(group)
    q, k = torch.zeros(2, 1, 2, 1, 8, device=device, dtype=torch.bfloat16)
    v = torch.full_like(k, 256 if rank == 0 else 0.4375, requires_grad=True)
    with strict_transport():
        out = distributed.attention(q, k, v, group=group)
        out.backward(v.detach())
    return out.detach().cpu(), v.grad.cpu()


def test_sums_over_the_ranks_are_rounded_once(world, device):
    """64 + 3 * 0.109375 rounds to 64.5. In bfloat16, 64 would swallow each small term."""
    for out, grad_v in world.run(4, _lopsided_sums, device):
        assert out.unique().tolist() == grad_v.unique().tolist() == [64.5]


def _pairs(given):
    """How many pairs of a query and a key a call of an operator computes."""
    lengths = zip(given["seqused_q"].tolist(), given["seqused_k"].tolist(), strict=True)
    return sum(int(visible(*pair, "cpu", causal=given["causal"]).sum()) for pair in lengths)


def _events(group, case):
    """The transfers and the blocks of both passes, in order."""
    call, kernels = ops.call, {ops.attention: "forward", ops.attention_backward: "backward"}
    names = [argument.name for argument in ops.attention._schema.arguments]

    def recording(operator, values):
        if operator in kernels:
            log.append((kernels[operator], _pairs(dict(zip(names, values, strict=False)))))
        return call(operator, values)

    with strict_transport() as log, mock.patch.object(ops, "call", recording):
        return log, case.run_shard(group, "cpu", torch.bfloat16)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", ["causal", "packed-causal"])
def test_every_rank_has_equal_work_at_every_step(world, name, size):
    logs = [log for log, _ in world.run(size, _events, PROMPTS[name])]
    for kernel in "forward", "backward":
        work = [[pairs for event, pairs in log if event == kernel] for log in logs]
        assert work == [work[0]] * size
        assert size * sum(work[0]) == sum(n * (n + 1) // 2 for n in PROMPTS[name].slots)


def _plain_shard(group, case):
    return case.run_shard(group, "cpu", torch.bfloat16)


def test_transfers_are_in_flight_under_the_blocks(world):
    case = PROMPTS["causal"]
    forward = ["post", "forward", "wait"] * 3 + ["forward"]
    backward = ["post", "backward", "wait"] * 4 + ["post", "wait"]
    shard_bytes = sum(case.slots) // 4 * case.heads[1] * sum(case.widths) * 2
    plain = world.run(4, _plain_shard, case)
    for (log, results), expected in zip(world.run(4, _events, case), plain, strict=True):
        assert [event for event, _ in log] == forward + backward
        assert [n for event, sizes in log if event == "post" for n in sizes] == [shard_bytes] * 9
        assert all(map(same_bits, results, expected)), "a buffer was read before its wait"


def _peak_bytes(group):
    leaves = [x.requires_grad_() for x in random_qkv((1, 256, 2, 64), (1, 256, 2, 64), "cpu")]
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        distributed.attention(*leaves, causal=True, group=group).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return int(torch.tensor(changes).cumsum(0).max()) / leaves[0].nbytes


def test_memory_is_a_fixed_multiple_of_the_shard(world):
    """In sizes of q: out and its gradient 2, the sums 6, transfers 8, and a block's results 7."""
    for size in 2, 3, 4:
        assert all(4 < peak < 24 for peak in world.run(size, _peak_bytes))


def _gradients_through(group, how):
    def layer(q, k, v):
        return distributed.attention(q * 2, k, v, causal=True, group=group) * 2

    qkv = random_qkv((16, 2, 4, 8), (16, 2, 2, 8), "cpu")  # Megatron's order of axes
    leaves = [(x + dist.get_rank(group)).transpose(0, 1).requires_grad_() for x in qkv]
    if how == "checkpoint":
        out = checkpoint(layer, *leaves, use_reentrant=False)
    else:
        out = (torch.compile(layer, backend="aot_eager") if how == "compile" else layer)(*leaves)
    if how == "retain_graph":
        torch.autograd.grad(out.sum(), leaves, retain_graph=True)
    return torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize("how", ["checkpoint", "retain_graph", "compile"])
def test_with_pytorch(world, how):
    results, expected = (world.run(2, _gradients_through, way) for way in (how, "plain"))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


# Decode


def check_step(world, size, case, device, dtype):
    first, *others = world.run(size, run_step, case, device, dtype)
    case.check(*first, device, dtype)
    assert all(all(map(same_bits, results, first)) for results in others)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", STEPS)
def test_decode_keeps_the_bounds_of_one_process(world, name, size, device, dtype):
    check_step(world, size, STEPS[name], device, dtype)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["sinks", "dense", "several-interleaved"])
def test_decode_over_fp8_caches(world, name, size, device):
    check_step(world, size, replace(STEPS[name], fp8=True), device, torch.bfloat16)


def test_decode_without_sequences(world):
    for out, lse in world.run(2, run_step, Step(lengths=()), "cpu", torch.bfloat16):
        assert (out.shape, lse.shape) == ((0, 1, 6, 64), (0, 6, 1))


def _decode_with_an_empty_pool(group, case):
    arguments = case.arguments(0, 1, "cpu", torch.bfloat16)
    alone = pagewarp.attention(**arguments)
    if dist.get_rank(group) == 0:
        arguments |= {name: arguments[name][:0] for name in "kv"}
        arguments["seqused_k"].zero_()
    return distributed.decode(**arguments, group=group), alone


def test_a_rank_without_any_page_changes_nothing(world):
    assert all(same_bits(*pair) for pair in world.run(2, _decode_with_an_empty_pool, Step()))


# Refusals


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def qkv(*tokens, width=8, dtype=torch.bfloat16):
    return {name: zeros(*tokens, 2, width, dtype=dtype) for name in "qkv"}


def packed(*offsets):
    return qkv(8) | {"cu_seqlens": int32(offsets, "cpu")}


def _refusal(group, name, changes, culprits):
    """The message on this rank, after which the group must still work."""
    good = {"x": zeros(1, 8)} if name.endswith("shard") else qkv(1, 8)
    function, message = getattr(distributed, name), None
    try:
        function(**good | (changes if dist.get_rank(group) in culprits else {}), group=group)
    except ValueError as error:
        message = str(error)
    function(**good, group=group)
    return message


REFUSED = [
    ("attention", {"window": (4, 0)}, r"window is \(4, 0\)"),
    ("attention", qkv(1, 7), "14 tokens; expected a multiple of 4"),
    ("attention", qkv(8), "q has rank 3"),
    ("attention", {"k": zeros(1, 6, 2, 8)}, "k has shape"),
    ("attention", {"v": zeros(1, 8, 2, 12)}, "v has head dimension 12"),
    ("attention", qkv(1, 8, width=576), "k has head dimension 576"),
    ("attention", {"softcap": -1.0}, "softcap is -1"),
    ("attention", {"sinks": zeros(3)}, "sinks has shape"),
    ("attention", {"seqused": int32([17], "cpu")}, r"seqused\[0\] is 17; expected at most 16"),
    ("attention", {"seqused": torch.tensor([4])}, "seqused is torch.int64"),
    ("attention", packed(0, 4, 8), "cu_seqlens runs from 0 to 8; expected 0 to 16"),
    ("attention", packed(0, 6, 16), "sequence 0 a length of 6"),
    ("attention", packed(0, 20, 16), "sequence 1 a length of -4"),
    ("decode", {"window": (4, 0)}, r"window is \(4, 0\)"),
    ("decode", qkv(8), "q has rank 3"),
    ("decode", CAUSAL, "owned is absent"),
    ("decode", {"owned": zeros(1, 8).bool()}, "owned is given without causal"),
    ("decode", CAUSAL | {"owned": zeros(1, 8)}, "owned is torch.bfloat16"),
    ("decode", CAUSAL | qkv(1, 65) | {"owned": zeros(1, 65).bool()}, "65 causal tokens"),
    ("decode", {"sinks": zeros(3)}, "sinks has shape"),
    ("decode", {"page_table": int32([[5]], "cpu")}, r"page_table\[0, 0\] is 5"),
    ("unshard", {"x": zeros(1, 3)}, "6 tokens; expected a multiple of 4"),
    ("unshard", {"dim": 2}, "dim is 2"),
]


@pytest.mark.parametrize(("name", "changes", "reason"), REFUSED)
def test_a_refusal_reaches_every_rank(world, name, changes, reason):
    for message in world.run(2, _refusal, name, changes, [0, 1]):
        assert re.search(reason, message)
    innocent, culprit = world.run(2, _refusal, name, changes, [1])
    assert re.search(reason, culprit)
    assert innocent == f"rank 1 refused the call: {culprit}"


@pytest.mark.parametrize(
    ("name", "changes", "term"),
    [
        ("attention", qkv(1, 10), "q"),
        ("attention", qkv(1, 8, dtype=torch.float16), "q"),
        ("attention", CAUSAL, "causal"),
        ("attention", {"seqused": int32([3], "cpu")}, "seqused"),
        ("attention", {"k": zeros(1, 8, 2, 8).requires_grad_()}, "requires_grad"),
        ("decode", {"v": zeros(1, 8, 2, 16)}, "out"),
        ("decode", {"scale": 2}, "scale"),
        ("unshard", {"x": zeros(1, 4)}, "x"),
    ],
)
def test_ranks_that_disagree_all_raise(world, name, changes, term):
    for message in world.run(4, _refusal, name, changes, [2]):
        assert re.match(f"{term} is .* on rank 2; expected", message)


def _local_refusals(group):
    with pytest.raises(ValueError, match="9 tokens; expected a multiple of 8"):
        distributed.shard(zeros(1, 9), group=group)
    with pytest.raises(ValueError, match=r"cu_seqlens is torch\.int64"):
        distributed.positions(8, cu_seqlens=torch.tensor([0, 8]), group=group)
    with pytest.raises(ValueError, match="k has dtype float8_e4m3fn"):
        distributed.attention(**qkv(1, 8, dtype=FP8), group=group)
    with pytest.raises(ValueError, match="group uses gloo, which cannot send from cuda"):
        distributed.attention(**qkv(1, 8) | {"q": mock.Mock(device=torch.device("cuda"))})
    try:
        return distributed.positions(4, group=subgroup(2)).tolist()
    except ValueError as error:
        return str(error).partition(";")[0]


def test_refusals_that_need_no_other_rank(world):
    expected = ["group lacks rank 0", [0, 3], "group lacks rank 2", [1, 2]]
    assert world.run(4, _local_refusals) == expected


def _missing_gradients(group):
    x = zeros(1, 2, 1, 8).requires_grad_()
    with pytest.raises(NotImplementedError, match="decode has no backward pass"):
        distributed.decode(x, x, x, group=group).sum().backward()
    out = distributed.attention(x, x, x, group=group)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        gradient.sum().backward()


def test_gradients_that_do_not_exist_raise(world):
    world.run(2, _missing_gradients)


def _widest_gradients(group):
    wide = zeros(1, 2, 1, 512).requires_grad_()
    out, lse = distributed.attention(wide, wide, wide, return_lse=True, group=group)
    out.sum().backward()
    return lse.detach(), wide.grad


def test_the_widest_heads_have_gradients(world):
    for lse, gradient in world.run(2, _widest_gradients):
        torch.testing.assert_close(lse, torch.full((1, 1, 2), math.log(4)))
        assert (gradient == 1).all()


@pytest.mark.parametrize("name", ["mask", "alibi_slopes", "dropout"])
@pytest.mark.parametrize("function", [distributed.attention, distributed.decode])
def test_masks_alibi_and_dropout_are_refused(function, name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        function(*[zeros(1, 2, 1, 8)] * 3, **{name: 0.5})
