"""Looks for speed cliffs on a GPU: points that are slower than a problem at least as large.

A sweep is a few points, each of which has at least the work of those before it. To add one, write a
function that returns its trials, and name it in `SWEEPS`. The timing is that of `pagewarp bench`,
but in CUDA graphs for gradients too: autograd's time on the host would hide a short backward pass.
The exit status is 1 if there is a cliff or a wrong result.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pagewarp
from pagewarp._core.packed_experts import FORMATS
from pagewarp._tools.bench.attention import Examiner
from pagewarp._tools.bench.batch import Batch, Forward
from pagewarp._tools.bench.batch import Layer as Tensors
from pagewarp._tools.bench.checks import TOLERANCE, Trial, relative_error
from pagewarp._tools.bench.flash_calls import pagewarp_variants
from pagewarp._tools.bench.timing import Timer, median_microseconds
from pagewarp._tools.bench.workloads import LATENT_WIDTHS, Attention, Sequences

# A cliff is slower than a larger point by both of these.
LEAST_RATIO = 1.1
LEAST_MICROSECONDS = 2
FP8_TOLERANCE = 0.07  # The tiled regime rounds both products' inputs to e4m3.

Points = dict[str, Trial]


def padded(run: Sequences, empty: int, spare_rows: int, device: str) -> Points:
    """A CUDA graph adds sequences of no tokens and rows of `q` past the last one, for nothing."""
    batch = Batch(Attention((run,), page=16), device)

    def attend(sequences: int, rows: int, layer: Tensors) -> Forward:
        assert layer.table is not None
        ends = batch.query_offsets[-1:].expand(sequences)
        call = partial(
            pagewarp.attention,
            F.pad(layer.q, (0, 0, 0, 0, 0, rows)),
            layer.k,
            layer.v,
            causal=True,
            cu_seqlens_q=torch.cat([batch.query_offsets, ends]),
            seqused_k=F.pad(batch.lengths, (0, sequences)),
            page_table=F.pad(layer.table, (0, 0, 0, sequences)),
            max_seqlen_q=run.queries,
        )
        return lambda: call()[: len(layer.q)]

    trial = Examiner(batch).trial
    return {
        "padded": trial(partial(attend, empty, spare_rows)),
        "alone": trial(partial(attend, 0, 0)),
    }


def attentions(loads: dict[str, Attention], device: str) -> Points:
    batches = {name: Batch(load, device) for name, load in loads.items()}
    return {name: Examiner(x).trial(pagewarp_variants(x)["ours"]) for name, x in batches.items()}


def latent_batches(heads: int, sizes: Sequence[int], device: str, keys: int = 4096) -> Points:
    """Decoding, where one sequence takes all the SMs, or a few are left after a round of them."""
    dim, value_dim = LATENT_WIDTHS
    load = partial(Attention, heads=heads, kv_heads=1, dim=dim, value_dim=value_dim, page=64)
    return attentions({f"batch {n}": load((Sequences(n, 1, keys),)) for n in sizes}, device)


def encoder(
    backward: bool, device: str, lengths: Sequence[int] = (16, 50, 128, 197), tokens: int = 2**16
) -> Points:
    """The same tokens, in ever longer sequences."""
    runs = {f"{n} tokens": (Sequences(tokens // n, n, n),) for n in lengths}
    load = partial(
        Attention, heads=12, kv_heads=12, dim=64, value_dim=64, causal=False, backward=backward
    )
    return attentions({name: load(seqs) for name, seqs in runs.items()}, device)


def chunks(device: str) -> Points:
    """One more query begins a tile that walks all the keys."""
    runs = {f"{n} queries": (Sequences(32, n, 8192),) for n in (64, 65, 96, 128)}
    return attentions({name: Attention(seqs, page=16) for name, seqs in runs.items()}, device)


def widths(device: str) -> Points:
    load = partial(Attention, (Sequences(2, 4096, 4096),))
    return attentions(
        {f"width {n}": load(dim=n, value_dim=n) for n in (256, 264, 320, 328)}, device
    )


def kv_heads(device: str) -> Points:
    """With few KV heads, a short sequence has fewer blocks of keys than there are SMs."""
    load = partial(Attention, (Sequences(1, 2048, 2048),), backward=True)
    return attentions({f"32/{n} heads": load(kv_heads=n) for n in (1, 8, 32)}, device)


def few_keys(
    device: str, queries: int = 16384, keys: Sequence[int] = (16, 77, 256, 1024)
) -> Points:
    """Cross-attention's gradients, where a head has one or two blocks of keys."""
    load = partial(Attention, heads=8, kv_heads=8, causal=False, backward=True)
    return attentions({f"{n} keys": load((Sequences(2, queries, n),)) for n in keys}, device)


def promised(run: Sequences, shared: int, device: str) -> Points:
    """A prefix too short to repay a second pass should cost nothing."""
    batch = Batch(Attention((run,), page=16, shared=shared), device)

    def attend(keys: int, layer: Tensors) -> Forward:
        return partial(
            pagewarp.attention,
            batch.dense(layer.q),
            layer.k,
            layer.v,
            causal=True,
            seqused_k=batch.lengths,
            page_table=layer.table,
            shared_prefix_len=keys,
        )

    trial = Examiner(batch).trial
    return {"promised": trial(partial(attend, shared)), "not promised": trial(partial(attend, 0))}


def merges(device: str, parts: int = 256, rows: int = 2048) -> Points:
    """The same bytes, as many parts of a few tokens and as a few parts of many."""

    def trial(count: int) -> Trial:
        outs = torch.randn(count, rows // count, 32, 128, dtype=torch.bfloat16, device=device)
        lses = torch.randn(count, 32, rows // count, device=device)
        exact = (lses.double().softmax(0).mT[..., None] * outs).sum(0)
        call = partial(pagewarp.merge_states, outs.unbind(), lses.unbind())
        return Trial([call], relative_error(call()[0], exact))

    return {f"{count} parts": trial(count) for count in (parts, 8)}


def product(a: Tensor, weights: Tensor, sizes: list[int]) -> Trial:
    """`weights` is [G, N, K]."""
    offs = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=a.device)
    call = partial(pagewarp.grouped_mm, a, weights.mT, offs=offs)
    groups = zip(a.split(sizes), weights, strict=True)
    exact = torch.cat([rows.double() @ w.double().T for rows, w in groups if len(rows)])
    return Trial([call], relative_error(call(), exact))


def spread(rows: int, live: int, groups: int) -> list[int]:
    """Sizes that share the rows among `live` groups, with equally many idle ones after each."""
    return [rows // live, *[0] * (groups // live - 1)] * live


def few_busy_experts(
    device: str, tokens: Sequence[int] = (8192, 8448), experts: int = 256, width: int = 2048
) -> Points:
    """The mean over all groups says little about the four that have the tokens."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    a, weights = normal(max(tokens), width), normal(experts, width, width)
    return {f"{n} tokens": product(a[:n], weights, spread(n, 4, experts)) for n in tokens}


def idle_groups(device: str, groups: int = 1024, width: int = 512) -> Points:
    """The work is the same, so the idle groups should cost next to nothing."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    live, rows = 8, 32
    a, weights = normal(rows, width), normal(groups, width, width)
    return {
        f"among {groups}": product(a, weights, spread(rows, live, groups)),
        "alone": product(a, weights[:: groups // live], spread(rows, live, live)),
    }


def stored(format: str, values: Tensor, exponent: int) -> pagewarp.PackedExperts:
    """`values` times 2^exponent. They are int8 from -4 to 4, which every format holds."""
    experts, n, k = values.shape
    scales = partial(torch.full, fill_value=2.0**exponent, device=values.device)
    if format == "plain":
        return pagewarp.pack_experts(values.bfloat16() * 2.0**exponent, format="plain")
    if format == "fp8-block":
        scale = scales((experts, math.ceil(n / 128), math.ceil(k / 128)))
        return pagewarp.pack_experts(values.to(torch.float8_e4m3fn), scale, format="fp8-block")

    def paired(codes: Tensor) -> Tensor:
        return (codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.uint8)

    scale = scales((experts, n, k // 32))
    if format == "int4":
        data = paired(values + 8).view(torch.int32)
        return pagewarp.pack_experts(data, scale.bfloat16(), format="int4")
    sizes = values.abs()
    e2m1 = torch.minimum(2 * sizes, sizes + 2) | values & 8  # A negative value has that bit.
    return pagewarp.pack_experts(paired(e2m1), (scale.log2() + 127).round().byte(), format="mxfp4")


class Layer(NamedTuple):
    """Qwen3-30B's, whose regime changes after 128 tokens."""

    experts: int = 128
    k: int = 8
    hidden: int = 2048
    inner: int = 768
    tokens: Sequence[int] = (32, 128, 129, 192, 512)


def regimes(format: str, layer: Layer, device: str) -> Points:
    """Each batch is the start of the next, so it has no expert that the next lacks."""
    experts, k, hidden, inner, tokens = layer
    integers = partial(torch.randint, -4, 5, dtype=torch.int8, device=device)
    gate_up, down = integers((experts, 2 * inner, hidden)), integers((experts, hidden, inner))
    exponent = -round(math.log2(2.6 * math.sqrt(hidden)))  # The gates then deviate by about 1.
    x = torch.randn(max(tokens), hidden, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(len(x), experts, device=device).topk(k)

    exact = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(experts):
        rows, choices = torch.where(ids == expert)
        g, u = (x[rows].double() @ gate_up[expert].double().T * 2.0**exponent).chunk(2, 1)
        results = F.silu(g) * u @ down[expert].double().T * 2.0**exponent
        exact[rows] += results * weights[rows, choices, None]

    first, second = stored(format, gate_up, exponent), stored(format, down, exponent)
    tolerance = FP8_TOLERANCE if format == "fp8-block" else TOLERANCE

    def trial(n: int) -> Trial:
        call = partial(pagewarp.moe, x[:n], first, second, ids[:n], weights[:n])
        return Trial([call], relative_error(call(), exact[:n]), tolerance)

    return {f"{n} tokens": trial(n) for n in tokens}


SWEEPS: dict[str, Callable[[str], Points]] = {
    "attention, 4 decoding rows of 256": partial(padded, Sequences(4, 1, 4096), 252, 252),
    "attention, 32 decoding rows and 480 spare": partial(padded, Sequences(32, 1, 4096), 0, 480),
    "attention, a chunk among 255 empty": partial(padded, Sequences(1, 256, 32768), 255, 0),
    "attention, 32 rows that share 256 keys": partial(promised, Sequences(32, 1, 2304), 256),
    "attention, an encoder's 64k tokens": partial(encoder, False),
    "attention, the same backward": partial(encoder, True),
    "attention, 32 chunks over 8k keys": chunks,
    "attention, prefill of 2 x 4k": widths,
    "attention, backward over 2k tokens": kv_heads,
    "attention, backward of 2 x 16k queries": few_keys,
    "latent attention, 16 heads": partial(latent_batches, 16, (1, 2, 4, 8)),
    "latent attention, 128 heads": partial(latent_batches, 128, (132, 133, 160)),
    "merge_states, 16 MiB": merges,
    "grouped_mm, 4 of 256 experts of 2048 x 2048": few_busy_experts,
    "grouped_mm, 8 live groups of 4 rows and 512 x 512": idle_groups,
    **{f"moe, Qwen3-30B's layer, {name}": partial(regimes, name, Layer()) for name in FORMATS},
}


def cliffs(times: dict[str, float]) -> dict[str, str]:
    """For each point that is too slow, the fastest of the later ones."""
    names = [*times]
    rivals = {name: min(names[n:], key=times.__getitem__) for n, name in enumerate(names)}
    limits = {name: max(LEAST_RATIO * us, us + LEAST_MICROSECONDS) for name, us in times.items()}
    return {name: rival for name, rival in rivals.items() if times[name] > limits[rival]}


def report(points: Points, device: str) -> int:
    """Prints a line for each point, and returns how many are at fault."""
    right = {name: trial for name, trial in points.items() if trial.error < trial.tolerance}
    timers = [Timer(trial.calls, device) for trial in right.values()]
    times = dict(zip(right, median_microseconds(timers), strict=True))
    slow = cliffs(times)
    for name, trial in points.items():
        if name not in right:
            print(f"  {name:14} WRONG: off by {trial.error:.3g}, over {trial.tolerance}")
        elif rival := slow.get(name):
            ratio = times[name] / times[rival]
            print(f"  {name:14} {times[name]:8.1f} us  CLIFF: {ratio:.2f} x {rival}")
        else:
            print(f"  {name:14} {times[name]:8.1f} us")
    return len(points) - len(right) + len(slow)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a Hopper GPU")

    # A backward pass runs on its forward's stream, and the default stream cannot join a capture.
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    faults = 0
    for title, sweep in SWEEPS.items():
        print(f"\n{title}")
        faults += report(sweep("cuda"), "cuda")
    if faults:
        raise SystemExit(f"\npoints at fault: {faults}")


if __name__ == "__main__":
    main()
