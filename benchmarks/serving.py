"""Times serving on a GPU: batch invariance, prefixes, long contexts, odd widths, the host's share.

The checks, the timing on the device and the decode workloads are those of `pagewarp bench`.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import pagewarp
from pagewarp._tools.bench import catalog, flash_calls
from pagewarp._tools.bench.attention import Examiner
from pagewarp._tools.bench.batch import Batch, Forward, Layer, Variant
from pagewarp._tools.bench.timing import Call, Timer, median_microseconds
from pagewarp._tools.bench.workloads import Attention, Sequences

DECODES = {
    load.name: load
    for load in catalog.read(catalog.BUILT_IN)
    if isinstance(load, Attention) and load.suite == "decode"
}
MODES = {"default": False, "invariant": True}
# Sequences, the keys that they share, and each one's own.
PREFIXED = (64, 8192, 256), (8, 32768, 256), (32, 256, 2048), (64, 0, 4096), (8, 0, 2048)


def attention(batch: Batch, layer: Layer, batch_invariant: bool = False, **more: Any) -> Forward:
    """For sequences that have the same number of queries."""
    load, window = batch.load, (batch.load.window - 1, -1)
    plan = pagewarp.plan(
        batch.lengths,
        queries=load.max_queries,
        group_size=load.heads // load.kv_heads,
        window=(load.window - 1, 0),
    )
    options: dict[str, Any] = {"seqused_k": batch.lengths, "page_table": layer.table, "plan": plan}
    options |= {"causal": True, "window": window, "batch_invariant": batch_invariant}
    return partial(pagewarp.attention, batch.dense(layer.q), layer.k, layer.v, **options | more)


def checked(batch: Batch, variant: Variant) -> Sequence[Call]:
    """A call for each layer."""
    trial = Examiner(batch).trial(variant)
    if not trial.error < torch.finfo(batch.load.dtype).eps:
        raise SystemExit(f"wrong: off by {trial.error:.3g} for {batch.load.describe()}")
    return trial.calls


def microseconds(batch: Batch) -> list[float]:
    """In each of the modes."""
    variants = (partial(attention, batch, batch_invariant=flag) for flag in MODES.values())
    return median_microseconds([Timer(checked(batch, each), batch.device) for each in variants])


def invariance() -> None:
    print(f"{'microseconds':20} {'default':>9} {'invariant':>9} {'ratio':>6}")
    ratios = []
    for name, load in DECODES.items():
        default, invariant = microseconds(Batch(load, "cuda"))
        ratios.append(invariant / default)
        print(f"{name:20} {default:9.1f} {invariant:9.1f} {ratios[-1]:6.3f}")
    print(f"{'geometric mean':40} {statistics.geometric_mean(ratios):6.3f}")


def prefix_times(batch: Batch) -> list[float]:
    """With no prefix given, with `shared_prefix_len`, with `prefixes`, and of finding those."""

    def finding(layer: Layer) -> Forward:
        assert layer.table is not None
        return partial(pagewarp.find_prefixes, layer.table, batch.lengths, batch.load.page)

    variants: list[Variant] = [
        partial(attention, batch),
        partial(attention, batch, shared_prefix_len=batch.load.shared),
        lambda layer: attention(batch, layer, prefixes=finding(layer)()),
    ]
    calls = [*(checked(batch, each) for each in variants), [*map(finding, batch.layers)]]
    return median_microseconds([Timer(each, batch.device) for each in calls])


def prefixes() -> None:
    columns = "sequences", "shared", "own keys", "plain", "told", "found", "finding"
    print(*(f"{column:>9}" for column in columns))
    for count, shared, own in PREFIXED:
        load = Attention((Sequences(count, 1, shared + own),), page=16, shared=shared)
        times = prefix_times(Batch(load, "cuda"))
        print(f"{count:9} {shared:9} {own:9}", *(f"{us:9.1f}" for us in times))


def workspace_bytes(call: Call) -> int:
    """What a call allocates and frees again. Its output is held, so that it does not count."""
    torch.cuda.reset_peak_memory_stats()
    out = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del out
    return extra


def context() -> None:
    print(f"{'keys':>9} {'mode':>10} {'ns a key':>9} {'TB/s':>6} {'workspace, MiB':>15}")
    for keys in 128_000, 256_000, 512_000, 1_280_000:
        batch = Batch(Attention((Sequences(1, 1, keys),), page=16), "cuda")
        for (mode, flag), us in zip(MODES.items(), microseconds(batch), strict=True):
            mib = workspace_bytes(attention(batch, batch.layers[0], flag)) / 2**20
            rate = batch.load.bytes / us / 1e6
            print(f"{keys:9} {mode:>10} {us / keys * 1e3:9.3f} {rate:6.2f} {mib:15.1f}")


def narrowed(batch: Batch, layer: Layer) -> Forward:
    """Without the cache's last column."""
    k, v = (x[..., :-1].contiguous() for x in (layer.k, layer.v))
    return attention(batch, layer._replace(k=k, v=v), scale=batch.load.dim**-0.5)


def widths() -> None:
    print(f"{'microseconds':20} {'width 112':>9} {'width 111':>9}")
    for run in Sequences(64, 1, 4096), Sequences(4, 2048, 8192):
        batch = Batch(Attention((run,), dim=112, value_dim=112, page=16), "cuda")
        for layer in batch.layers:
            layer.k[..., -1] = layer.v[..., -1] = 0
        calls = (checked(batch, partial(each, batch)) for each in (attention, narrowed))
        even, odd = median_microseconds([Timer(each, batch.device) for each in calls])
        print(f"{run.repeats:3} x {run.queries:4} over {run.keys} {even:9.1f} {odd:9.1f}")


def host_seconds(call: Call) -> float:
    """A burst is too short to fill the launch queue, so the host never waits for the GPU."""
    calls, times = 100, []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def host() -> None:
    batch = Batch(DECODES["b8-2k"], "cuda")
    variants: dict[str, Variant] = {
        "attention": partial(attention, batch),
        "flash_attn_with_kvcache": flash_calls.pagewarp_variants(batch)["ours/plan"],
    }
    print(f"{'eager call':24} {'host microseconds':>18}")
    for name, variant in variants.items():
        print(f"{name:24} {host_seconds(checked(batch, variant)[0]) * 1e6:18.1f}")


def main() -> None:
    tables = {table.__name__: table for table in (invariance, prefixes, context, widths, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print one of the tables")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a Hopper GPU")

    print(f"{torch.cuda.get_device_name()}, bfloat16, torch {torch.__version__}")
    for name in [only] if only else tables:
        print()
        tables[name]()


if __name__ == "__main__":
    main()
