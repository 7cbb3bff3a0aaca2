"""`pagewarp.sparse_attention`."""

from functools import partial
from typing import Any, Literal

from torch import Tensor

from pagewarp._core import autograd, ops

CacheFormat = Literal["ds-v3.2", "ds-v4"] | None

_FORMATS = None, "ds-v3.2", "ds-v4"  # In the order of the C++ enum.
_NO_GRADIENT = "pagewarp.sparse_attention has no backward pass; expected detached inputs"


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    cache_format: CacheFormat = None,
    counts: Tensor | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_counts: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
) -> Any:
    """Computes latent attention (MLA) in which each query row has its own list of keys.

    All heads of a row share its list, and a key's first 512 columns are its value. The list is the
    mask: no other is applied. For separate K and V, see `block_indices` in `attention`.

    Args:
        q: [rows, heads, 576 or 512], with any number of heads. bfloat16, or float32 on the CPU.
        cache: [pages, page_size, width of `q`] in the type of `q`, or with a `cache_format`
            [pages, page_size, bytes of a record] in uint8 or float8_e4m3fn. It is read in place.
        slots: int32 [rows, top]: page * page_size + the place in the page, in any order. One
            outside the cache, such as -1, is skipped, and one that repeats counts each time.
        scale: Multiplies the logits. The default is 1 / sqrt(576 or 512).
        cache_format: The FP8 records that vLLM and SGLang write: "ds-v3.2", of 656 bytes, or
            "ds-v4", of 584.
        counts: int32 [rows]. A row's slots from its count on are not read.
        sinks: [heads], float32 or as `q`. A logit that only joins the softmax's sum.
        qv: [rows, heads, 512], the first columns of the queries. `q` then has the last 64 alone.
        extra_cache: A second cache in the same format, with a page size of its own.
        extra_slots: Each row's keys in it, which join the same softmax.
        extra_counts: As `counts`, for `extra_slots`.
        batch_invariant: A row gets the same bits whatever else is in the batch.
        out: Where to write the result. Every row is written.
        return_lse: Also returns each row's log-sum-exp, in float32 and to base e.
        sm_margin: SMs to leave free for other kernels.

    Returns:
        `out`, [rows, heads, 512], or `(out, lse)` with `lse` [heads, rows]. A row that has no key
        is 0, and its LSE is -inf or the sink's logit.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
        NotImplementedError: From the backward pass.
    """
    if cache_format not in _FORMATS:
        raise ValueError(f"cache_format is {cache_format!r}; expected None, 'ds-v3.2' or 'ds-v4'")
    arguments = (
        q, cache, slots, counts, extra_cache, extra_slots, extra_counts, qv, sinks, scale,
        _FORMATS.index(cache_format), batch_invariant, sm_margin, return_lse,
    )  # fmt: skip
    if out is None:
        out, lse = ops.call(ops.sparse_attention, arguments)
    else:
        lse = ops.call(ops.sparse_attention_out, (*arguments, out))
        ops.mark_written(out)
    return (out, lse) if return_lse else out


def _tracked(*values: Any) -> tuple[Tensor, ...]:
    run = partial(autograd.run_below, ops.sparse_attention, *values)
    return autograd.forward_only(_NO_GRADIENT, run, values)


def _tracked_out(*values: Any) -> Tensor:
    result, lse = _tracked(*values[:-1])
    autograd.deliver(result, values[-1])
    return lse


autograd.register(ops.sparse_attention, _tracked)
autograd.register(ops.sparse_attention_out, _tracked_out)
