"""The expert layer composed from grouped products, whose gradients have gradients of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagewarp._core.grouped_mm import grouped_mm


def _gate(sums: Tensor, activation: str, limit: float | None) -> Tensor:
    g, u = sums.chunk(2, dim=1)
    if limit is None and activation == "swiglu_oai":
        limit = 7
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return g * torch.sigmoid(1.702 * g) * (u + 1)
    return (F.silu(g) if activation == "swiglu" else F.gelu(g, approximate="tanh")) * u


def composed_layer(
    tensors: dict[str, Tensor], activation: str, limit: float | None, sm_margin: int
) -> Tensor:
    """`tensors` has those of `pagewarp.moe`'s that were given, by name. The weights are plain."""
    x, ids, experts = tensors["x"], tensors["ids"].long(), len(tensors["down"])
    if (expert_map := tensors.get("expert_map")) is not None:
        is_known = (ids >= 0) & (ids < len(expert_map))
        ids = F.pad(expert_map, (1, 0), value=-1)[(ids + 1) * is_known].long()
    is_here = (ids >= 0) & (ids < experts)
    # The other routes fall past the last offset, where a product reads nothing and gives 0.
    ordered, order = ids.where(is_here, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(
        ordered, torch.arange(experts, device=x.device), right=True, out_int32=True
    )

    def project(rows: Tensor, name: str) -> Tensor:
        bias = tensors.get(f"{name}_bias")
        return grouped_mm(rows, tensors[name].mT, offs=ends, bias=bias, sm_margin=sm_margin)

    inner = _gate(project(x[order // ids.shape[1]], "gate_up"), activation, limit)
    results: Tensor = project(inner, "down")[order.argsort()].unflatten(0, ids.shape)
    return (results * tensors["weights"].where(is_here, 0)[..., None]).sum(1).to(x.dtype)
