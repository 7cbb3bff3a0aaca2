"""Importing this offers "pagewarp" to `torch.nn.attention.activate_flash_attention_impl`.

The functions here stand in for PyTorch's flash operators, and so keep their arguments. PyTorch's
tracers expect each result in the memory order of the input that it belongs to.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl, varlen

import pagewarp
from pagewarp._core import autograd, ops
from pagewarp._core.dropout import draw_seed
from pagewarp.flash_attn._alibi import shift_for

__all__: list[str] = []

_DISPATCH_KEY = "CUDA"


def _options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    dropout_seed: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> dict[str, Any]:
    for name, value in others.items():  # Each release of PyTorch adds some.
        if value is not None:
            raise ValueError(f"{name} is given; expected None while pagewarp is active")
    sides = window_size_left, window_size_right
    return {
        "cu_seqlens_q": cum_seq_q,
        "cu_seqlens_k": cum_seq_k,
        "dropout": dropout_p,
        "dropout_seed": dropout_seed,
        "causal": is_causal,
        "scale": scale,
        "window": tuple(-1 if side is None else max(side, -1) for side in sides),
    }


def _empty_out(q: Tensor, v: Tensor) -> Tensor:
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q)
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def _seed_in(rng_state: Tensor) -> Tensor:
    """PyTorch keeps the generator's state from the forward pass for the backward pass."""
    return rng_state.view(torch.int64)[:1]


def _forward_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None, max_q: int, max_k: int, dropout_p: float, is_causal: bool,
    return_debug_mask: bool, seqused_k: Tensor | None = None, block_table: Tensor | None = None,
    num_splits: int | None = None, alibi_slopes: Tensor | None = None,
    dropout_seed: Tensor | None = None, **keywords: Any,
) -> Tensor:  # fmt: skip
    """Returns the LSE."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is True; expected False while pagewarp is active")
    options = _options(cum_seq_q, cum_seq_k, dropout_p, dropout_seed, is_causal, **keywords)
    unsaved = {"seqused_k": seqused_k, "block_table": block_table, "alibi_slopes": alibi_slopes}
    for name, value in unsaved.items():
        if value is not None and autograd.is_wanted(q, k, v):  # `_backward` would not get it.
            raise ValueError(f"{name} is given with inputs that need gradients; expected None")
    options |= {"seqused_k": seqused_k, "page_table": block_table}
    options["batch_invariant"] = num_splits == 1  # Which is PyTorch's way to ask for it.
    with torch.no_grad():  # PyTorch's own autograd node calls `_backward`.
        lse: Tensor = pagewarp.attention(
            q,
            k,
            v,
            max_seqlen_q=max_q,
            out=out,
            return_lse=True,
            alibi_slopes=alibi_slopes,
            **options,
        )[1]
        if alibi_slopes is not None:
            del options["dropout"], options["dropout_seed"]
            lse += shift_for(alibi_slopes, max_k, q=q, k=k, v=v, **options)
    return lse


def _forward(
    q: Tensor, k: Tensor, v: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int,
    max_k: int, dropout_p: float, *arguments: Any, **keywords: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    out, extents = _empty_out(q, v), (cum_seq_q, cum_seq_k, max_q, max_k)
    rng_state, unused = (q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    if dropout_p:
        keywords["dropout_seed"] = _seed_in(rng_state).copy_(draw_seed(q))
    lse = _forward_into(out, q, k, v, *extents, dropout_p, *arguments, **keywords)
    return out, lse, rng_state, unused, q.new_empty(0)


def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int, max_k: int, dropout_p: float,
    is_causal: bool, rng_state: Tensor, unused: Tensor, **keywords: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    seed = _seed_in(rng_state) if dropout_p else None
    forward = _options(cum_seq_q, cum_seq_k, dropout_p, seed, is_causal, **keywords)
    forward.update(q=q, k=k, v=v, deterministic=torch.are_deterministic_algorithms_enabled())
    size = ops.call_by_name(ops.attention_backward_workspace_bytes, **forward)
    workspace = q.new_empty(-(-size // 4), dtype=torch.int32)
    # Autograd may hand over any layout, such as the single element that a sum expands.
    dense = grad_out.is_contiguous() or grad_out.stride() == out.stride()
    if not dense or grad_out.data_ptr() % 16:
        grad_out = torch.empty_like(out).copy_(grad_out)
    grad_q, grad_k, grad_v = (torch.empty_like(tensor) for tensor in (q, k, v))
    ops.call_by_name(
        ops.attention_backward_out, **forward, out=out, lse=lse.contiguous(), grad_out=grad_out,
        grad_q=grad_q, grad_k=grad_k, grad_v=grad_v, workspace=workspace,
    )  # fmt: skip
    return grad_q, grad_k, grad_v


def _swap_heads_and_tokens(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.transpose(1, 2) for tensor in tensors)


def _sdpa_forward(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, **keywords: Any,
) -> tuple[object, ...]:  # fmt: skip
    q, k, v = _swap_heads_and_tokens(query, key, value)
    extents = None, None, q.shape[1], k.shape[1]
    out, lse, *rest = _forward(
        q, k, v, *extents, dropout_p, is_causal, return_debug_mask, **keywords
    )
    return out.transpose(1, 2), lse, *extents, *rest


def _sdpa_backward(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    swapped: list[Any] = [*_swap_heads_and_tokens(*arguments[:5]), *arguments[5:]]
    return _swap_heads_and_tokens(*_backward(*swapped, **keywords))


class _Activation:
    """Holds the operators, and keeps PyTorch from going round them, until it calls `remove`."""

    def __init__(self) -> None:
        if reason := ops.why_no_gpu():
            raise RuntimeError(f"pagewarp cannot be activated: {reason}")
        self._undo = ExitStack()
        self._replace_operators()
        self._turn_off_cudnn()
        self._correct_traced_width()

    def remove(self) -> None:
        self._undo.close()

    def _set(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _replace_operators(self) -> None:
        library = torch.library.Library("aten", "IMPL", _DISPATCH_KEY)
        self._undo.callback(library._destroy)
        library.impl("_flash_attention_forward", _forward)
        library.impl("_flash_attention_backward", _backward)
        library.impl("_scaled_dot_product_flash_attention", _sdpa_forward)
        library.impl("_scaled_dot_product_flash_attention_backward", _sdpa_backward)
        if hasattr(varlen, "varlen_attn_out"):
            library.impl("_flash_attention_forward_no_dropout_inplace", _forward_into)

    def _turn_off_cudnn(self) -> None:
        """On Hopper PyTorch may prefer cuDNN, and would then never reach the operators."""
        backends, config = torch.backends.cuda, torch.compiler.config
        self._undo.callback(backends.enable_cudnn_sdp, backends.cudnn_sdp_enabled())
        backends.enable_cudnn_sdp(False)
        # `varlen_attn` ignores that switch, and goes by the GPU and cuDNN's version.
        self._set(varlen, "_should_use_cudnn", lambda device_index: False)
        # So do the keys of the compiler's caches on disk, whose graphs name the back end.
        self._set(config, "cache_key_tag", f"{config.cache_key_tag}+pagewarp")

    def _correct_traced_width(self) -> None:
        """PyTorch tells its tracers that the output of `varlen_attn` is as wide as the queries."""
        theirs: Any = varlen._varlen_attn._abstract_fn

        def fake(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
            return _empty_out(q, v), *theirs(q, k, v, *arguments)[1:]

        self._set(varlen._varlen_attn, "_abstract_fn", fake)


register_flash_attention_impl("pagewarp", register_fn=_Activation)
