"""Attention's options, as the table in python/binding/attention_options.hpp has them."""

import json
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from pagewarp import _library
from pagewarp._core import mask

_library.load()


class Group(IntEnum):
    """An operator takes q, k, v and the options up to one of the first three.

    One that goes past the first has a twin, which takes the last group as well.
    """

    COMMON = 0
    UNCOMMON = 1
    NEW_TOKENS = 2
    FLEX = 3


class Option(NamedTuple):
    """A row of the table, which explains the traits."""

    name: str
    group: int
    default: Any
    hint: bool
    no_backward: bool
    factor: bool
    means_cache: bool

    def is_given(self, value: object) -> bool:
        return value is not None and (self.default is None or value != self.default)

    def arguments(self) -> dict[str, Any]:
        """The schema's arguments for it, with their defaults. A window and a mask take several."""
        if self.name == "mask":
            return dict(zip(mask.ARGUMENTS, mask.as_arguments(None), strict=True))
        if isinstance(self.default, tuple):
            return {f"{self.name}_left": self.default[0], f"{self.name}_right": self.default[1]}
        return {self.name: self.default}


def _option(row: dict[str, Any]) -> Option:
    if isinstance(row["default"], list):
        row["default"] = tuple(row["default"])
    return Option(**row)


# In the order of the schemas.
OPTIONS: list[Option] = json.loads(
    bytes(torch.ops.pagewarp.attention_options()), object_hook=_option
)


def in_groups(*groups: Group) -> list[Option]:
    return [option for option in OPTIONS if option.group in groups]


def arguments_in(*groups: Group) -> dict[str, Any]:
    """The schema's arguments for these groups, in order and with their defaults."""
    return {name: x for option in in_groups(*groups) for name, x in option.arguments().items()}
