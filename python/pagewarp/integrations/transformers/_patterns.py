"""Which keys a query sees, read from the mask function that a model made. Padding comes later."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@dataclass
class Pattern:
    """Positions count from the start of the text, with its padding."""

    causal: bool = False
    reach: int | None = None  # How many keys a window has before the query, and after it.
    chunk: int = 0
    chunk_origin: Tensor | None = None  # For each row, where its first chunk begins.
    documents: Tensor | None = None  # [rows, tokens], a number for each.

    @property
    def is_local(self) -> bool:
        return self.reach is not None or self.chunk > 0

    def first_key(self, position: Tensor) -> Tensor:
        """The first that a query sees, given a position for each row."""
        first = torch.zeros_like(position)
        if self.reach is not None:
            first = first.maximum(position - self.reach)
        if self.chunk_origin is not None:
            first = first.maximum(position - (position - self.chunk_origin) % self.chunk)
        return first

    def arguments(self) -> dict[str, Any]:
        """Of `pagewarp.attention`."""
        side = -1 if self.reach is None else self.reach
        return {"causal": self.causal, "window": (side, side), "chunk": self.chunk}


def pattern_of(function: Callable[..., Any], first_query: int | Tensor) -> Pattern | None:
    """None for a mask that takes more than these few arguments to say."""
    pattern, before, after = Pattern(), [], []
    for name, captured in _terms(function, first_query):
        if name == "causal_mask_function":
            pattern.causal = True
        elif name == "sliding_window_overlay":
            before.append(captured["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay":
            before.append(captured["sliding_window"])
            after.append(captured["sliding_window"])
        elif name == "chunked_overlay" and not pattern.chunk:
            pattern.chunk, pattern.chunk_origin = captured["chunk_size"], captured["left_padding"]
        elif name == "packed_sequence_mask_function" and pattern.documents is None:
            pattern.documents = captured["packed_sequence_mask"]
        elif name != "bidirectional_mask_function":
            return None
    if not pattern.causal and (pattern.chunk or before != after):
        return None
    pattern.reach = min(before, default=None)
    return pattern


def may_pack(function: Callable[..., Any]) -> bool:
    """Whether it is causal but for its overlays, and transformers has found no documents in it."""
    names = _names(function)
    return "causal_mask_function" in names and "packed_sequence_mask_function" not in names


def _names(function: Callable[..., Any]) -> set[str]:
    name, captured = _opened(function)
    return {name}.union(*map(_names, captured.get("mask_functions", ())))


def _terms(
    function: Callable[..., Any], first_query: int | Tensor
) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins by "and", each with the values that it captured.

    Its closures are the only full account of a mask, short of evaluating every query and key.
    """
    name, captured = _opened(function)
    if name == "and_masks":
        return [term for part in captured["mask_functions"] for term in _terms(part, first_query)]
    if name == "remap_positions_for_packed_sequence":  # It keeps distances within a document.
        return _terms(captured["mask_function"], first_query)
    if name == "or_masks":
        parts = [part for part in captured["mask_functions"] if not _is_idle(part, first_query)]
        if len(parts) == 1:
            return _terms(parts[0], first_query)
    return [(name, captured)]


def _is_idle(overlay: Callable[..., Any], first_query: int | Tensor) -> bool:
    """A model that lets the tokens of an image see each other adds that overlay to text too."""
    name, captured = _opened(overlay)
    return name == "blockwise_overlay" and bool(
        (captured["block_sequence_ids"][:, int(first_query) :] < 0).all()
    )


def _opened(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    name = getattr(function, "__qualname__", repr(function))
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return name, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return name.partition(".")[0], {variable: cell.cell_contents for variable, cell in cells}
