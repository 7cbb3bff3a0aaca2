"""Tells the user of a model that was asked to run on pagewarp, and has no layer that would.

transformers takes any registered name for any model, and has no hook for the moment that it does.
So its methods are wrapped. They do nothing more for a model that names another implementation.
"""

import inspect
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from pagewarp.integrations.transformers._forward import watch
from pagewarp.integrations.transformers._names import NAME, model_name, unsupported
from pagewarp.integrations.transformers._selections import hand_on_counts


@cache
def _names_in(layer_type: type) -> frozenset[str]:
    """What the methods of a class refer to, through their decorators too."""
    names: set[str] = set()
    for base in set(layer_type.__mro__) - set(PreTrainedModel.__mro__):
        for method in vars(base).values():
            while inspect.isfunction(method):
                names.update(method.__code__.co_names, method.__code__.co_freevars)
                method = getattr(method, "__wrapped__", None)
    return frozenset(names)


@dataclass(frozen=True)
class _Choice:
    """One of the two implementations that a user may choose."""

    option: str
    registry: str  # A layer that honours the choice looks it up under this name.
    layers: str  # What layers of this kind are called, whether they honour it or not.

    def is_ours(self, module: Any) -> bool:
        return getattr(getattr(module, "config", None), f"_{self.option}", None) == NAME

    def is_looked_up_by(self, layer_type: type) -> bool:
        return self.registry in _names_in(layer_type)

    def runs_in(self, model: Any) -> bool:
        return any(
            self.is_ours(layer if hasattr(layer, "config") else model)
            for layer in model.modules()
            if self.is_looked_up_by(layer.__class__)
        )

    def has_layers(self, model: Any) -> bool:
        return any(re.search(self.layers, type(layer).__name__) for layer in model.modules())


_ATTENTION = _Choice("attn_implementation", "ALL_ATTENTION_FUNCTIONS", "Attention")
_EXPERTS = _Choice("experts_implementation", "experts_interface", "Expert|Mo[Ee](Block)?$")
# Attention with code of its own, that a model picks by the implementation's name.
_TABLED_LAYERS: set[type] = set()


def runs_attention(model: Any) -> bool:
    """Whether some layer of the model calls pagewarp's attention."""
    return _ATTENTION.runs_in(model)


def _tabled_layers(model: Any) -> set[type]:
    kinds = _TABLED_LAYERS.intersection(map(type, model.modules()))
    return {kind for kind in kinds if not _ATTENTION.is_looked_up_by(kind)}


def _check(choice: _Choice, model: Any, request: object = None) -> None:
    """`request` is a setter's argument, which a model may have dropped without a trace."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    asked = [part for part in parts if request == NAME or choice.is_ours(part)]
    if not asked and NAME not in tree_leaves(request):
        return
    if choice is _ATTENTION:
        for part in asked:
            watch(type(part))
        for layer_type in {type(layer) for layer in model.modules()}:
            hand_on_counts(layer_type)
    # A part may well have no such layers, as a vision tower has no experts.
    idle = [part for part in asked if choice.has_layers(part) and not choice.runs_in(part)]
    for part in idle if choice.runs_in(model) else [model]:
        message = (
            f'{choice.option}="{NAME}" has no effect on {type(part).__name__}: none of its layers '
            "takes that option, so pagewarp does not run in it"
        )
        if choice is _EXPERTS and not choice.has_layers(part):
            # Nothing runs in pagewarp's place, and loaders pass the option whatever the model.
            logging.getLogger("transformers").warning(message)
        else:
            warnings.warn(message, stacklevel=1)
    if choice is _ATTENTION and choice.runs_in(model):
        unnamed = set().union(*map(_tabled_layers, asked)).difference(*map(_tabled_layers, idle))
        for name in sorted(kind.__name__ for kind in unnamed):
            message = f'{choice.option}="{NAME}" has no effect on {name}: it has code of its own'
            warnings.warn(message, stacklevel=1)


def _check_loaded(model: Any) -> None:
    for choice in _ATTENTION, _EXPERTS:
        _check(choice, model)


def _check_built(model: Any) -> None:
    """A part is left to the model whose constructor is building it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return
    if _ATTENTION.is_ours(model) and _tabled_layers(model) and not runs_attention(model):
        raise unsupported(f"{model_name(model.config)}, which has attention code of its own")
    _check_loaded(model)


def _enter_class_tables(model: Any, request: object = None) -> None:
    """Older models pick a class from a table of their own, which would raise a bare KeyError."""
    if request != NAME:
        return
    for base in type(model).__mro__:
        for table in getattr(sys.modules.get(base.__module__), "__dict__", {}).values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault(NAME, table["eager"])
                _TABLED_LAYERS.add(table[NAME])


def _follow(owner: type, name: str, check: Callable[..., None]) -> None:
    """After each call of the method, `check` gets its `self` and its first argument, if any."""
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        check(*signature.bind(*args, **kwargs).args[:2])
        return result

    setattr(owner, name, checked)


def register() -> None:
    _follow(PreTrainedModel, "get_correct_attn_implementation", _enter_class_tables)
    _follow(PreTrainedModel, "post_init", _check_built)
    for choice in _ATTENTION, _EXPERTS:
        _follow(PreTrainedModel, f"set_{choice.option}", partial(_check, choice))
    # A quantiser swaps the layers of a model that is already built.
    _follow(HfQuantizer, "postprocess_model", lambda _, model: _check_loaded(model))
