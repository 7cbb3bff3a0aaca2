"""The C++ operators, how they are called, and what PyTorch's tracers learn of their results."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import _AutoDispatchBelowAutograd
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from pagewarp._core import mask, options

LIBRARY = torch.library.Library("pagewarp", "FRAGMENT")

LATENT_DIM = 512  # Of the values in `sparse_attention`.
MAX_WIDTH = 512  # Of a head. Only the keys of latent attention are wider.

_FLEX = options.in_groups(options.Group.FLEX)

# Those that compute on tensors, as against those that answer a question.
COMPUTING: list[Any] = []


@cache
def _names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def by_name(operator: Any, values: Iterable[Any]) -> dict[str, Any]:
    """The arguments of a call."""
    return dict(zip(_names(operator), values, strict=True))


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Those among an operator's arguments, lists included."""
    flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


def _operator(name: str, results: Callable[..., object] = lambda **_: None) -> Any:
    """The operator `name`, for which a tracer gets `results` of its arguments by keyword."""
    operator = getattr(torch.ops.pagewarp, name).default  # Saves resolving it at every call.

    def fake(*values: Any) -> object:
        given = by_name(operator, values)
        _check_devices(given)
        return results(**given)

    torch.library.register_fake(operator, fake, lib=LIBRARY)
    COMPUTING.append(operator)
    return operator


def _query(name: str) -> Any:
    """An operator that reads no tensor's contents, but whose answer depends on the device.

    A tracer gets the true answer, for uninitialised tensors with the layouts of its own.
    """
    operator = getattr(torch.ops.pagewarp, name).default

    def real(value: object) -> object:
        if not isinstance(value, Tensor):
            return int(value) if isinstance(value, torch.SymInt) else value
        if value.is_meta:
            raise ValueError(f"{name} is given a meta tensor; expected the device to answer for")
        shape, strides = ([int(n) for n in axes] for axes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    def fake(*values: object) -> object:
        with _disable_current_modes():
            return operator(*map(real, values))

    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def _check_devices(given: dict[str, Any]) -> None:
    """One meta tensor sends a real call to the fake kernel, which would leave garbage in `out`."""
    (first_name, first), *others = [
        (name, tensor) for name, value in given.items() for tensor in tensors_in([value])
    ]
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}; expected {first.device}, as {first_name}"
            )


def empty_out(q: Tensor, v: Tensor, page_table: Tensor | None = None, **_: object) -> Tensor:
    """Of the shape and type that attention gives."""
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    width = [x if page_table is None else (x + 7) // 8 * 8 for x in v.shape[-1:]]
    return q.new_empty((*q.shape[:-1], *width), dtype=dtype)


def _fake_lse(q: Tensor, return_lse: bool, **_: object) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if return_lse else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def _fake_out_and_lse(**given: Any) -> tuple[Tensor, Tensor]:
    return empty_out(**given), _fake_lse(**given)


def _fake_gradients(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, wants_sinks: bool, **_: object
) -> tuple[Tensor, ...]:
    if sinks is None or not wants_sinks:
        sinks = q.new_empty(0, dtype=torch.float32)
    return tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v, sinks))


def _fake_packed_product(a: Tensor, features: int, activation: int, **_: object) -> Tensor:
    return a.new_empty((a.shape[0], features // 2 if activation else features))


def _fake_product(
    a: Tensor, b: Tensor, offs: Tensor | None, activation: int, float32_out: bool, **_: object
) -> Tensor:
    for name, matrices in ("a", a), ("b", b):
        if matrices.dim() not in (2, 3):
            raise ValueError(f"{name} has rank {matrices.dim()}; expected rank 2 or 3")
    m, n = a.shape[-2], b.shape[-1]
    if activation:
        m, n = (m // 2, n) if a.dim() > b.dim() else (m, n // 2)
    dtype = torch.float32 if float32_out else a.dtype
    step = 16 // dtype.itemsize
    padded = (n + step - 1) // step * step
    if a.dim() != b.dim():
        return a.new_empty_strided((m, n), (padded, 1), dtype=dtype)
    groups = a.shape[0] if offs is None else offs.numel()
    return a.new_empty_strided((groups, m, n), (m * padded, padded, 1), dtype=dtype)


def _fake_packed(data: Tensor, scale: Tensor, **_: object) -> Tensor:
    """A chunk is 8 rows by 64 columns: 64 words of codes, and then its 16 scales."""
    if data.dim() != 3:
        raise ValueError(f"data has rank {data.dim()}; expected rank 3")
    experts, rows, columns = data.shape
    chunks = (2 * data.element_size() * columns + 63) // 64
    words = 64 + 4 * scale.element_size()
    return data.new_empty((experts, rows // 8, chunks, words), dtype=torch.int32)


def _fake_moe_for_backward(
    x: Tensor, gate_up: Tensor, ids: Tensor, **_: object
) -> tuple[Tensor, Tensor]:
    if gate_up.dim() != 3:
        raise ValueError(f"gate_up has rank {gate_up.dim()}; expected rank 3")
    return x.new_empty(x.shape), x.new_empty((ids.numel(), gate_up.shape[1]))


def _fake_moe_gradients(**given: Any) -> tuple[Tensor, ...]:
    def gradient(name: str) -> Any:
        if given[name] is None or not given[f"wants_{name}"]:
            return given["x"].new_empty(0, dtype=torch.float32)
        return given[name].new_empty(given[name].shape)

    return (*map(gradient, MOE_GRADIENTS),)


def _fake_sparse_out(q: Tensor, **_: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], LATENT_DIM))


def _fake_sparse_out_and_lse(**given: Any) -> tuple[Tensor, Tensor]:
    return _fake_sparse_out(**given), _fake_lse(**given)


def _fake_selection(q: Tensor, top: int, **_: object) -> Tensor:
    return q.new_empty((*q.shape[:-2], top), dtype=torch.int32)


def _fake_index_queries(q: Tensor, weights: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    codes = q.new_empty(q.shape, dtype=torch.float8_e4m3fn)
    return codes, weights.new_empty(weights.shape, dtype=torch.float32)


def _empty_part(parts: list[Tensor], stacked: bool, dtype: torch.dtype | None = None) -> Tensor:
    return parts[0].new_empty(parts[0].shape[1 if stacked else 0 :], dtype=dtype)


def _fake_merged_lse(lses: list[Tensor], stacked: bool, **_: object) -> Tensor:
    return _empty_part(lses, stacked)


def _fake_merged(
    outs: list[Tensor], lses: list[Tensor], stacked: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    return _empty_part(outs, stacked, dtype), _empty_part(lses, stacked)


# An operator, so that `torch.compile` can trace the backward pass and fail only if it is run. A
# compiled one is run with zeros for each result that the loss does not use, and those pass.
@torch.library.custom_op(
    "pagewarp::refuse_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _refuse_backward(grad: Tensor, reason: str) -> Tensor:
    if grad.any():
        raise NotImplementedError(reason)
    return grad.new_zeros(())


refuse_backward = _operator("refuse_backward", lambda grad, reason: grad.new_empty(()))
common_attention = _operator("common_attention", empty_out)
common_attention_out = _operator("common_attention_out")
attention = _operator("attention", _fake_out_and_lse)
attention_out = _operator("attention_out", _fake_lse)
attention_backward = _operator("attention_backward", _fake_gradients)
attention_backward_out = _operator("attention_backward_out")
append_and_attend = _operator("append_and_attend", _fake_out_and_lse)
append_and_attend_out = _operator("append_and_attend_out", _fake_lse)
flex_attention = _operator("flex_attention", _fake_out_and_lse)
flex_attention_out = _operator("flex_attention_out", _fake_lse)
flex_attention_backward = _operator("flex_attention_backward", _fake_gradients)
flex_attention_backward_out = _operator("flex_attention_backward_out")
flex_append_and_attend = _operator("flex_append_and_attend", _fake_out_and_lse)
flex_append_and_attend_out = _operator("flex_append_and_attend_out", _fake_lse)
append_kv = _operator("append_kv")
find_prefixes = _operator("find_prefixes")
grouped_mm = _operator("grouped_mm", _fake_product)
grouped_mm_out = _operator("grouped_mm_out")
grouped_mm_packed = _operator("grouped_mm_packed", _fake_packed_product)
grouped_mm_packed_out = _operator("grouped_mm_packed_out")
merge_states = _operator("merge_states", _fake_merged)
merge_states_out = _operator("merge_states_out", _fake_merged_lse)
moe = _operator("moe", lambda x, **_: x.new_empty(x.shape))
moe_out = _operator("moe_out")
moe_for_backward = _operator("moe_for_backward", _fake_moe_for_backward)
moe_backward = _operator("moe_backward", _fake_moe_gradients)
pack_experts = _operator("pack_experts", _fake_packed)
plan = _operator("plan")
quantise_queries = _operator("quantise_queries", _fake_index_queries)
select_keys = _operator("select_keys", _fake_selection)
select_keys_out = _operator("select_keys_out")
sparse_attention = _operator("sparse_attention", _fake_sparse_out_and_lse)
sparse_attention_out = _operator("sparse_attention_out", _fake_lse)
describe_attention = _query("describe_attention")
attention_backward_workspace_bytes = _query("attention_backward_workspace_bytes")
flex_describe_attention = _query("flex_describe_attention")
flex_attention_backward_workspace_bytes = _query("flex_attention_backward_workspace_bytes")

# Each family's operators differ in how many arguments they take, and in who allocates the result.
ATTENTION = (
    common_attention, common_attention_out, attention, attention_out, append_and_attend,
    append_and_attend_out, flex_attention, flex_attention_out, flex_append_and_attend,
    flex_append_and_attend_out,
)  # fmt: skip
ATTENTION_BACKWARD = (
    attention_backward, attention_backward_out, flex_attention_backward,
    flex_attention_backward_out,
)  # fmt: skip
GROUPED_MM = grouped_mm, grouped_mm_out
GROUPED_MM_PACKED = grouped_mm_packed, grouped_mm_packed_out
MOE = moe, moe_out, moe_for_backward
SELECT_KEYS = select_keys, select_keys_out
SPARSE_ATTENTION = sparse_attention, sparse_attention_out

# The arguments whose gradients `moe_backward` returns, in its order.
MOE_GRADIENTS = "x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"

VERSION: str = bytes(torch.ops.pagewarp.version()).decode()
PLAN_SIZE: int = torch.ops.pagewarp.plan_size()
PREFIXES_SIZE: int = torch.ops.pagewarp.prefixes_size()


def call(operator: Any, values: tuple[object, ...]) -> Any:
    """Calls an operator, and raises its refusal as a ValueError under every version of PyTorch."""
    try:
        if is_dynamo_compiling():
            return operator(*values)
        # `_op` saves a Python frame, but Dynamo could not follow it.
        if is_inference_mode_enabled() or is_grad_enabled() or forward_ad._current_level >= 0:
            return operator._op(*values)
        # With both of autograd's modes off, its kernel would spend microseconds on doing nothing.
        with _AutoDispatchBelowAutograd():
            return operator._op(*values)
    except RuntimeError as error:
        _, refused, reason = str(error).partition("pagewarp refused the call: ")
        if refused:
            raise ValueError(reason) from None
        raise


def call_writing_out(operator: Any, values: tuple[object, ...], result: str) -> None:
    """As `call`, for an operator whose `out` C++ knows as `result`."""
    try:
        call(operator, values)
    except ValueError as refusal:
        name, reason = str(refusal).split(" ", 1)
        raise ValueError(f"{'out' if name == result else name} {reason}") from None


def why_no_gpu() -> str | None:
    """Why the kernels cannot run on the current GPU, or None if they can."""
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"{torch.cuda.get_device_name()} is not a Hopper GPU"
    return None if torch.ops.pagewarp.built_with_cuda() else "pagewarp was built without CUDA"


@cache
def _defaults(operator: Any) -> dict[str, object]:
    """An option of attention has its default in any operator. Others are None, False or 0."""
    known, nothing = options.arguments_in(*options.Group), {"bool": False, "int": 0, "float": 0.0}
    return {x.name: known.get(x.name, nothing.get(str(x.type))) for x in operator._schema.arguments}


def arguments(operator: Any = attention, /, **given: Any) -> tuple[object, ...]:
    """Keywords in the order of an operator's schema, with defaults for those left out."""
    defaults = _defaults(operator)
    if "window" in given and "window_left" in defaults:
        given["window_left"], given["window_right"] = window_sides(given.pop("window"))
    if "mask" in given and mask.ARGUMENTS[0] in defaults:
        given |= zip(mask.ARGUMENTS, mask.as_arguments(given.pop("mask")), strict=True)
    if unknown := [name for name in given if name not in defaults]:
        raise TypeError(f"{operator._opname} got an unexpected keyword argument {unknown[0]!r}")
    return (*(defaults | given).values(),)


def call_by_name(operator: Any, /, **given: Any) -> Any:
    """Calls one of attention's operators, or its twin if a mask, ALiBi or dropout is given."""
    flex = {x.name: given.pop(x.name) for x in _FLEX if x.name in given}
    if any(x.is_given(flex.get(x.name)) for x in _FLEX):
        operator, given = (
            getattr(torch.ops.pagewarp, f"flex_{operator._opname}").default,
            given | flex,
        )
    return call(operator, arguments(operator, **given))


def kernel_name(**given: Any) -> str:
    """Which kernel and load path `attention` takes for these arguments."""
    return bytes(call_by_name(describe_attention, **given)).decode()


def window_sides(window: tuple[int, int]) -> tuple[int, int]:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise ValueError(f"window is {window!r}; expected a pair (left, right)") from None
    return left, right


def mark_written(*tensors: Tensor) -> None:
    """Autograd may have saved the old contents, and its kernel does not see every call."""
    if not is_dynamo_compiling():
        torch.autograd.graph.increment_version(tensors)
