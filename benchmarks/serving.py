"""Times decoding on a GPU: what batch invariance costs, very long contexts, and the host's share.

Every call is first checked against float64. Device times are medians over replays of a CUDA graph
whose calls rotate through more memory than L2 holds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pagewarp
from pagewarp.flash_attn import flash_attn_with_kvcache

ROTATED_BYTES = 300e6
BURST_SECONDS = 0.01
ROUNDS = 7


class Shape(NamedTuple):
    keys: list[int]  # Of each sequence.
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    window: int = -1

    def bytes_read(self) -> int:
        seen = self.keys if self.window < 0 else [min(n, self.window + 1) for n in self.keys]
        return 4 * self.kv_heads * self.dim * sum(seen)


SHAPES = {
    "64 x 4k, page 1": Shape([4096] * 64, page=1),
    "64 x 4k": Shape([4096] * 64),
    "64 x 4k, page 256": Shape([4096] * 64, page=256),
    "256 x 512": Shape([512] * 256),
    "1 x 2k": Shape([2048]),
    "8 x 2k": Shape([2048] * 8),
    "1 x 32k": Shape([32768]),
    "1 x 128k": Shape([131072]),
    "skewed": Shape([65536] + [9001] * 3 + [1777] * 20 + [301] * 40),
    "32 x 8k, 1 KV head": Shape([8192] * 32, heads=8, kv_heads=1),
    "48 x 3k, group 7": Shape([3000] * 48, heads=28, kv_heads=4),
    "32 x 4k, 4 tokens": Shape([4096] * 32, queries=4),
    "64 x 4k, dim 64": Shape([4096] * 64, heads=64, dim=64),
    "dim 64, window 128": Shape([4096] * 64, heads=64, dim=64, window=127),
    "64 x 4k, dim 256": Shape([4096] * 64, heads=16, kv_heads=2, dim=256),
    "128 x 0.9k to 1.7k": Shape([900 + n * 389 % 800 for n in range(128)]),
}


class Step:
    """Random queries and a shuffled paged cache."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = shape
        lengths = torch.tensor(shape.keys, dtype=torch.int32)
        counts = (lengths + shape.page - 1) // shape.page
        pages = int(counts.sum())
        in_use = torch.arange(int(counts.max())) < counts[:, None]
        table = torch.zeros(in_use.shape, dtype=torch.int32)
        table[in_use] = torch.randperm(pages, dtype=torch.int32)
        self.lengths, self.table = lengths.to(device), table.to(device)

        randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.q = randn(len(shape.keys), shape.queries, shape.heads, shape.dim)
        self.k, self.v = randn(2, pages, shape.page, shape.kv_heads, shape.dim)
        self.plan = pagewarp.plan(
            self.lengths,
            queries=shape.queries,
            group_size=shape.heads // shape.kv_heads,
            window=(shape.window, 0),
        )

    def attention(self, **options: Any) -> Callable[[], Tensor]:
        cache = {"seqused_k": self.lengths, "page_table": self.table, "plan": self.plan}
        options |= cache | {"causal": True, "window": (self.shape.window, -1)}
        return self._checked(partial(pagewarp.attention, self.q, self.k, self.v, **options))

    def with_kvcache(self) -> Callable[[], Tensor]:
        options: dict[str, Any] = {"cache_seqlens": self.lengths, "page_table": self.table}
        options |= {"scheduler_metadata": self.plan, "causal": True}
        options["window_size"] = self.shape.window, -1
        return self._checked(partial(flash_attn_with_kvcache, self.q, self.k, self.v, **options))

    def _checked(self, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Checks the last token of the first and last sequences, on the last KV head."""
        shape, out = self.shape, call()
        group = shape.heads // shape.kv_heads
        for sequence in 0, -1:
            count = shape.keys[sequence]
            first = 0 if shape.window < 0 else max(count - 1 - shape.window, 0)
            seen = torch.arange(first, count, device=out.device)
            slots = self.table[sequence, seen // shape.page], seen % shape.page
            k, v = (cache[:, :, -1][slots].double() for cache in (self.k, self.v))
            q = self.q[sequence, -1, -group:].double()
            exact = (q @ k.T * shape.dim**-0.5).softmax(-1) @ v
            error = float((out[sequence, -1, -group:] - exact).norm() / exact.norm())
            if not error < torch.finfo(out.dtype).eps:
                raise SystemExit(f"wrong: the relative error is {error:.3g} for {shape}")
        return call


def device_seconds(shape: Shape, variants: list[dict[str, Any]]) -> list[float]:
    """The variants take turns, so that a change of clocks slows them alike."""
    copies = int(ROTATED_BYTES / shape.bytes_read()) + 1
    steps = [Step(shape) for _ in range(copies)]
    repeats = -(-16 // copies)

    graphs = [torch.cuda.CUDAGraph() for _ in variants]
    for graph, options in zip(graphs, variants, strict=True):
        calls = [step.attention(**options) for step in steps]
        with torch.cuda.graph(graph):
            for call in calls * repeats:
                call()

    def seconds_per_replay(graph: torch.cuda.CUDAGraph, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    replays = int(BURST_SECONDS / min(seconds_per_replay(graph, 2) for graph in graphs)) + 1
    rounds = [[seconds_per_replay(graph, replays) for graph in graphs] for _ in range(ROUNDS)]
    return [statistics.median(times) / (copies * repeats) for times in zip(*rounds, strict=True)]


def invariance() -> None:
    print(f"{'microseconds':20} {'default':>9} {'invariant':>9} {'ratio':>6}")
    ratios = []
    for name, shape in SHAPES.items():
        default, invariant = device_seconds(shape, [{}, {"batch_invariant": True}])
        ratios.append(invariant / default)
        print(f"{name:20} {default * 1e6:9.1f} {invariant * 1e6:9.1f} {ratios[-1]:6.3f}")
    print(f"{'geometric mean':40} {statistics.geometric_mean(ratios):6.3f}")


def workspace_bytes(call: Callable[[], Tensor]) -> int:
    """What a call allocates and frees again. Its output is held, so that it does not count."""
    torch.cuda.reset_peak_memory_stats()
    out = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del out
    return extra


def context() -> None:
    print(f"{'keys':>9} {'mode':>10} {'ns a key':>9} {'TB/s':>6} {'workspace, MiB':>15}")
    for keys in 128_000, 256_000, 512_000, 1_280_000:
        shape = Shape([keys])
        modes: dict[str, dict[str, Any]] = {"default": {}, "invariant": {"batch_invariant": True}}
        for mode, seconds in zip(modes, device_seconds(shape, [*modes.values()]), strict=True):
            mib = workspace_bytes(Step(shape).attention(**modes[mode])) / 2**20
            rate = shape.bytes_read() / seconds / 1e12
            print(f"{keys:9} {mode:>10} {seconds / keys * 1e9:9.3f} {rate:6.2f} {mib:15.1f}")


def host_seconds(call: Callable[[], Tensor]) -> float:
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
    step = Step(SHAPES["8 x 2k"])
    calls = {"attention": step.attention(), "flash_attn_with_kvcache": step.with_kvcache()}
    print(f"{'eager call':24} {'host microseconds':>18}")
    for name, call in calls.items():
        print(f"{name:24} {host_seconds(call) * 1e6:18.1f}")


def main() -> None:
    tables = {table.__name__: table for table in (invariance, context, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print one of the tables")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a Hopper GPU")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, bfloat16, torch {torch.__version__}")
    for name in [only] if only else tables:
        print()
        tables[name]()


if __name__ == "__main__":
    main()
