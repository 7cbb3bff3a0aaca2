"""The keywords that FlashAttention-2 and the forks in vLLM and SGLang add to FlashAttention-3's."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What pagewarp lacks, and for each of its keywords the value that asks for none of it.
_LACKING: dict[str, dict[str, object]] = {
    "dropout in this function": {"dropout_p": 0, "return_softmax": False},
    "ALiBi in this function": {"alibi_slopes": None},
    "keys interleaved across ranks": {"cp_world_size": 1, "cp_rank": 0, "cp_tot_seqused_k": None},
    "scores from qv alone": {"only_qv": False},
    "FP8 output": {"output_scale": None},
    "block-scaled inputs": dict.fromkeys(["sfq", "sfk", "sfv"]),
    "relative bias": {"rel_bias": None, "rel_bias_prep_cache": None, "rel_bias_presheared": False},
    "user-defined scores or masks": dict.fromkeys(
        ["score_mod", "score_mod_bwd", "mask_mod", "dynamic_causal"]
    ),
    "inputs for user-defined scores or masks": dict.fromkeys(
        ["aux_tensors", "aux_tensor_leading_dims", "aux_scalars"]
    ),
    "sparse attention": dict.fromkeys(
        [
            "block_sparse_tensors",
            "block_sparse_tensors_bwd",
            "gather_kv_indices",
            "gather_kv_valid_length",
        ]
    ),
}
_OFF = {name: (off, what) for what, names in _LACKING.items() for name, off in names.items()}


def require_off(**keywords: object) -> None:
    """Refuses a keyword that asks for something that pagewarp does not do."""
    for name, value in keywords.items():
        if name in ("fa_version", "ver"):  # These choose among kernels for the same function.
            if value not in (2, 3, 4):
                raise ValueError(f"{name} is {value!r}; expected 2, 3 or 4")
        elif name not in _OFF:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        elif value is not None:
            off, what = _OFF[name]
            if isinstance(value, Tensor) or value != off:
                shown = value if isinstance(value, int | float) else "given"
                raise ValueError(f"{name} is {shown}; expected {off}, as pagewarp has no {what}")


def also_named(**names: str) -> Callable[[_Function], _Function]:
    """Lets required parameters be passed under other keywords. `names` maps those to its own."""

    def decorate(function: _Function) -> _Function:
        @wraps(function)
        def renaming(*arguments: Any, **keywords: Any) -> Any:
            renamed = {own: keywords.pop(name) for name, own in names.items() if name in keywords}
            return function(*arguments, **keywords, **renamed)

        return cast(_Function, renaming)

    return decorate
