"""Whether a workload is small enough to start, judged before anything is allocated."""

from dataclasses import replace

import torch

from pagewarp._tools.bench.masks.workload import Masked
from pagewarp._tools.bench.torch_calls import needs_mask
from pagewarp._tools.bench.workloads import Attention, Product, Workload
from pagewarp._tools.memory import free_bytes, gibibytes

# Beyond these, a single call takes seconds, and a workload has some tens of calls.
MOST_FLOPS = {"cpu": 4e10, "cuda": 1e16}
MOST_CPU_BYTES = 2 << 30
MOST_CPU_SCRATCH_BYTES = 3 << 30


def why_too_large(load: Workload, device: str) -> str | None:
    place = f"too large for the {'GPU' if device == 'cuda' else 'CPU'}"
    flops = load.flops
    if device == "cuda":
        torch.cuda.empty_cache()
        needs = [("it needs", load.footprint, free_bytes(device))]
    else:
        if isinstance(load, Attention):  # Given a mask, PyTorch computes the hidden scores too.
            flops = replace(load, causal=False).flops
        elif isinstance(load, Masked):
            flops = load.unmasked_flops
        scratch = _scratch(load)
        needs = [
            ("it needs", load.footprint, MOST_CPU_BYTES),
            (
                "PyTorch's masks, scores and copies, and the check, need",
                scratch,
                MOST_CPU_SCRATCH_BYTES,
            ),
            ("in all it needs", load.footprint + scratch, free_bytes(device)),
        ]
    for what, count, room in needs:
        if count > room:
            return f"{place}: {what} {gibibytes(count)}, and may use {gibibytes(room)}"
    if flops > MOST_FLOPS[device]:
        return f"{place}: it has {flops:.2g} operations, and may have {MOST_FLOPS[device]:.2g}"
    return None


def _scratch(load: Workload) -> int:
    """Any other kind counts its check in its footprint."""
    if isinstance(load, Attention):
        return _attention_scratch(load)
    if isinstance(load, Masked):
        return 5 * load.tokens**2  # PyTorch's mask, as for attention.
    return _check_scratch(load) if isinstance(load, Product) else 0


def _attention_scratch(load: Attention) -> int:
    """About the most that PyTorch and the check hold beside the inputs. Some of it is quadratic."""
    widths, group = load.dim + load.value_dim, load.heads // load.kv_heads
    # A mask is kept as bytes, and each call makes 16-bit copies.
    masks = 5 * sum(run.queries * run.keys for run in load.seqs if needs_mask(load, run))
    # A run's pages are gathered, and FP8 is widened.
    cached = max(run.repeats * run.keys for run in load.seqs) * load.kv_heads * widths
    copies = cached * (load.dtype.itemsize * bool(load.page) + 2 * load.fp8)
    unfused = 0
    if load.dim != load.value_dim:  # It makes every score, and repeats the KV heads, in float32.
        calls = [n * load.heads * keys * (12 * q + 6 * widths) for n, q, keys in load.seqs]
        unfused = sum(calls) if load.backward else max(calls)
    # In float64: one KV head of a sequence, with three rows' scores or with all its gradients.
    check = 8 * load.max_keys * (widths + 3 * min(3, load.max_queries) * group)
    if load.backward:
        check += 32 * (load.max_queries * group + load.max_keys) * widths
    return masks + max(copies + unfused, check)


def _check_scratch(load: Product) -> int:
    """A group's operands in float64, and three copies of its result."""
    rows, n, k = max(load.sizes), load.n, load.k
    return 8 * (rows * (n + k) + n * k + 2 * (rows if load.ragged == "m" else k) * n)
