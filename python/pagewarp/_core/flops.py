"""What `FlopCounterMode` counts for the operators.

As for PyTorch's own attention, only the products count, and a mask takes nothing off. Lengths are
read on the host. Where they cannot be, as in a tracer, sequences are taken to fill their tensors
evenly.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from pagewarp._core import ops


def _read(vector: Tensor | None) -> list[int] | None:
    if vector is None or vector.is_meta or is_fake(vector):
        return None
    return None if vector.is_cuda and torch.cuda.is_current_stream_capturing() else vector.tolist()


def _lengths(
    tensor: Tensor, batch: int, offsets: Tensor | None, used: Tensor | None = None, pages: int = 1
) -> list[int]:
    """The tokens that each sequence has in `tensor`."""
    if (lengths := _read(used)) is not None:
        return [max(length, 0) for length in lengths]
    if (ends := _read(offsets)) is not None:
        return [end - begin for begin, end in pairwise(ends)]
    return [
        pages * tensor.shape[1] if tensor.dim() == 4 else tensor.shape[0] // max(batch, 1)
    ] * batch


def _scores(given: dict[str, Any]) -> int:
    """Pairs of a query head and a key."""
    q, offsets, table = given["q"], given["cu_seqlens_q"], given["page_table"]
    batch = int(q.shape[0] if offsets is None else offsets.shape[0] - 1)
    pages = 1 if table is None else table.shape[1]
    queries = _lengths(q, batch, offsets, given.get("seqused_q"))
    keys = _lengths(given["k"], batch, given.get("cu_seqlens_k"), given["seqused_k"], pages)
    pads, new = _read(given.get("cache_leftpad")) or [0] * batch, [0] * batch
    if given.get("new_k") is not None and given["slot_mapping"] is None:
        new = _lengths(given["new_k"], batch, given["cu_seqlens_k_new"])
    keys = [max(old + added - pad, 0) for old, added, pad in zip(keys, new, pads, strict=True)]
    if (lists := given.get("block_indices")) is not None:
        keys = [min(length, lists.shape[-1] * given["block_size"]) for length in keys]
    heads: int = q.shape[-2]
    return heads * sum(rows * length for rows, length in zip(queries, keys, strict=True))


def _attention(given: dict[str, Any]) -> Any:
    value_products = 1 if given.get("qv") is None else 2
    return 2 * _scores(given) * (given["k"].shape[-1] + value_products * given["v"].shape[-1])


def _attention_backward(given: dict[str, Any]) -> Any:
    """The scores again, dQ and dK at the keys' width; dP and dV at the values'."""
    return 2 * _scores(given) * (3 * given["k"].shape[-1] + 2 * given["v"].shape[-1])


def _sparse_attention(given: dict[str, Any]) -> Any:
    """A list counts in full, since its unused entries are a mask."""
    rows, heads, width = given["q"].shape
    width += 0 if given["qv"] is None else ops.LATENT_DIM
    keys = sum(slots.shape[1] for slots in ops.tensors_in((given["slots"], given["extra_slots"])))
    return 2 * rows * heads * keys * (width + ops.LATENT_DIM)


def _select_keys(given: dict[str, Any]) -> Any:
    q, cache, offsets, lengths = (given[x] for x in ("q", "cache", "cu_seqlens_q", "row_lengths"))
    batch = int(q.shape[0] if offsets is None else offsets.shape[0] - 1)
    queries, capacity = _lengths(q, batch, offsets), given["page_table"].shape[1] * cache.shape[1]
    if lengths is not None and (seen := _read(lengths.flatten())) is not None:
        first = (_read(offsets) or [0])[0]
        pairs = sum(max(length, 0) for length in seen[first : first + sum(queries)])
    else:
        keys = _read(given["seqused_k"]) or [capacity] * batch
        pairs = sum(rows * max(length, 0) for rows, length in zip(queries, keys, strict=True))
    return 2 * pairs * q.shape[-2] * q.shape[-1]


def _in_groups(size: int, offs: Tensor) -> int:
    """How much of a ragged axis lies before the last offset."""
    ends = _read(offs)
    return size if ends is None else max(ends, default=0)


def _grouped_mm(given: dict[str, Any]) -> Any:
    a, b = given["a"], given["b"]
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dim() == b.dim() == 3:
        return 2 * a.shape[0] * m * k * n
    ragged, others = {(2, 3): (m, k * n), (2, 2): (k, m * n), (3, 2): (n, m * k)}[a.dim(), b.dim()]
    return 2 * others * _in_groups(ragged, given["offs"])


def _grouped_mm_packed(given: dict[str, Any]) -> Any:
    m, k = given["a"].shape
    return 2 * k * given["features"] * _in_groups(m, given["offs"])


def _down_product(given: dict[str, Any]) -> Any:
    """Half of gate_up's. Routes to no expert here count as nothing, where the ids can be read."""
    gate_up, ids, expert_map = given["gate_up"], given["ids"], given["expert_map"]
    experts, routes = gate_up.shape[0], ids.numel()
    if (chosen := _read(ids.flatten())) is not None:
        local = _read(expert_map) or range(experts)
        routes = sum(0 <= n < len(local) and 0 <= local[n] < experts for n in chosen)
    rows = gate_up.shape[1] * (8 if gate_up.dim() == 4 else 1)  # Packed ones come in eights.
    return routes * rows * given["x"].shape[1]


def _moe(given: dict[str, Any]) -> Any:
    return 3 * _down_product(given)


def _moe_backward(given: dict[str, Any]) -> Any:
    """The inner activation's gradient is one product, which only down and its bias do without."""
    x, gate_up, down, weights, first_bias, _ = (given[f"wants_{x}"] for x in ops.MOE_GRADIENTS)
    inner = x or gate_up or weights or first_bias
    return (inner + 2 * x + 2 * gate_up + down) * _down_product(given)


def _count(operator: Any, formula: Callable[..., Any], *values: Any, **_: object) -> Any:
    return formula(ops.by_name(operator, values))


def _register(operators: tuple[Any, ...], formula: Callable[[dict[str, Any]], Any]) -> None:
    for operator in operators:
        register = register_flop_formula(operator.overloadpacket, get_raw=True)
        register(partial(_count, operator, formula))


_register(ops.ATTENTION, _attention)
_register(ops.ATTENTION_BACKWARD, _attention_backward)
_register(ops.SPARSE_ATTENTION, _sparse_attention)
_register(ops.SELECT_KEYS, _select_keys)
_register(ops.GROUPED_MM, _grouped_mm)
_register(ops.GROUPED_MM_PACKED, _grouped_mm_packed)
_register(ops.MOE, _moe)
_register((ops.moe_backward,), _moe_backward)
