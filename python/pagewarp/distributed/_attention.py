"""`pagewarp.distributed.attention`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import pagewarp
from pagewarp._core import autograd, ops
from pagewarp.distributed import _zigzag
from pagewarp.distributed._agreement import agreeing, form_of, validates
from pagewarp.distributed._group import Group, collective
from pagewarp.distributed._ring import Ring


@collective
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    validate: bool = False,
    deterministic: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Self-attention over sequences of which each rank holds a `shard`.

    Every rank of the group must make the call, and run its backward pass, with the same shapes and
    options.

    Args:
        q: This rank's queries: dense [batch, tokens, heads, dim], or packed [tokens, heads, dim]
            with `cu_seqlens`. bfloat16 or float16, or float32 on the CPU.
        k: The keys of the same tokens, with any divisor of the heads (GQA).
        v: As `k`, with a width of its own.
        causal: Hides the keys after a query's position in its whole sequence.
        window: Only the default is accepted.
        scale: Multiplies the logits. The default is 1 / sqrt(dim).
        softcap: If positive, a logit x becomes softcap * tanh(x / softcap).
        sinks: [heads], the same on every rank. Its gradient is that of this rank's queries, to be
            summed over the ranks as any shared weight's is.
        cu_seqlens: int32 [batch + 1] offsets of the whole packed sequences, as given to `shard`,
            on the device of `q`.
        seqused: int32 [batch] tokens in use in each whole sequence, on the device of `q`. The rest
            are padding: no query sees them, and they come out as rows that see no key.
        return_lse: Also returns each row's log-sum-exp, in float32 and to base e.
        sm_margin: SMs to leave free, for the kernels that carry the transfers.
        validate: Synchronises, checks the offsets and lengths, and compares the ranks' arguments.
            If one rank refuses the call, all then raise. The CPU always does this.
        deterministic: Sums the gradient of `q` in a fixed order, as in `pagewarp.attention`.
        group: The ranks that share the sequences. The default is all.

    Returns:
        `out` or `(out, lse)` for this rank's queries, laid out as by `pagewarp.attention`.

    Raises:
        ValueError: The call is refused, before any keys are sent.
        NotImplementedError: From a double backward.
    """
    ranks = Group(group)
    ranks.require_shifts(q.device)
    checks = validates(q.device, validate)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sm_margin": sm_margin}
    with agreeing(ranks, q.device, checks) as terms:
        refuse_window(window)
        _require_shards(q, k, ranks.size, cu_seqlens, seqused)
        whole: dict[str, Any] = {
            "q": q, "k": k, "v": v, "causal": causal, "sinks": sinks, "cu_seqlens_q": cu_seqlens,
            "cu_seqlens_k": cu_seqlens, "seqused_q": seqused, "seqused_k": seqused, **options,
        }  # fmt: skip
        ops.call_by_name(ops.describe_attention, **whole)  # The host's checks, without a launch.
        tracked = autograd.is_wanted(q, k, v, sinks)
        if checks:
            _require_contents(q, ranks.size, cu_seqlens, seqused)
            terms.update(
                q=form_of(q), k=form_of(k), v=form_of(v), sinks=form_of(sinks), causal=bool(causal),
                scale=scale and float(scale), softcap=float(softcap), cu_seqlens=cu_seqlens,
                seqused=seqused, requires_grad=tracked,
            )  # fmt: skip
    if ranks.size == 1:
        return pagewarp.attention(**whole, return_lse=return_lse, deterministic=deterministic)

    offsets = cu_seqlens
    if offsets is None:  # A dense batch is a packed one of equal lengths.
        entries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        offsets = entries * (q.shape[1] * ranks.size)
    blocks = _zigzag.Blocks(offsets, seqused, causal, ranks.rank, ranks.size)
    ring = Ring(ranks, blocks, options, deterministic)
    inputs = q.flatten(0, -3), k.flatten(0, -3), v.flatten(0, -3), sinks
    out, lse = _RingAttention.apply(ring, *inputs)  # type: ignore[no-untyped-call]

    if cu_seqlens is None:
        out = out.unflatten(0, q.shape[:2])
        if return_lse:
            lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return (out, lse) if return_lse else out


def refuse_window(window: tuple[int, int]) -> None:
    if ops.window_sides(window) != (-1, -1):
        raise ValueError(f"window is {window}; expected (-1, -1), as a window cannot span ranks")


def _require_shards(
    q: Tensor, k: Tensor, ranks: int, cu_seqlens: Tensor | None, seqused: Tensor | None
) -> None:
    """What `pagewarp.attention` would accept, or would refuse under another name."""
    if q.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"q has rank {q.dim()}; expected [batch, tokens, heads, dim], or [tokens, heads, dim] "
            "with cu_seqlens"
        )
    if k.shape[:-2] != q.shape[:-2]:
        raise ValueError(f"k has shape {[*k.shape]}; expected the tokens of q, {[*q.shape[:-2]]}")
    if k.dtype == torch.float8_e4m3fn:
        raise ValueError("k has dtype float8_e4m3fn; expected bfloat16 or float16")
    if k.shape[-1] > ops.MAX_WIDTH:
        raise ValueError(f"k has head dimension {k.shape[-1]}; expected at most {ops.MAX_WIDTH}")

    if cu_seqlens is None:
        _zigzag.read_lengths(None, q.shape[1] * ranks, ranks)
    else:
        _zigzag.require_offsets(cu_seqlens)
    batch = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    if seqused is not None and (seqused.dtype, seqused.shape) != (torch.int32, (batch,)):
        raise ValueError(f"seqused is {form_of(seqused)}; expected int32 [{batch}]")
    for name, vector in ("cu_seqlens", cu_seqlens), ("seqused", seqused):
        if vector is not None and vector.device != q.device:
            raise ValueError(f"{name} is on {vector.device}; expected {q.device}, as q")


def _require_contents(
    q: Tensor, ranks: int, cu_seqlens: Tensor | None, seqused: Tensor | None
) -> None:
    lengths = _zigzag.read_lengths(cu_seqlens, q.shape[-3] * ranks, ranks)
    for entry, used in enumerate([] if seqused is None else seqused.tolist()):
        length = lengths[0 if cu_seqlens is None else entry]
        if used > length:
            raise ValueError(f"seqused[{entry}] is {used}; expected at most {length}, its slots")


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = ring.forward(q, k, v, sinks)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        tensors = *ctx.saved_tensors, grad_out, grad_lse
        run = partial(ctx.ring.backward, *tensors)
        if torch.is_grad_enabled():  # create_graph=True
            gradients = autograd.forward_only("attention has no double backward", run, tensors)
        else:
            gradients = run()
        wanted = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient if needed else None for gradient, needed in wanted)
