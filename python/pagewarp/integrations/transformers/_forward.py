"""What is known of the forward pass that is running.

transformers hands position ids to neither the mask function nor, in every model, the attention
function. So they are taken where they enter the model.
"""

import inspect
import threading
from functools import wraps
from typing import Any

from torch import Tensor

from pagewarp.integrations.transformers._names import NAME


class _Forward(threading.local):
    """The innermost model whose `forward` is running. torch.compile cannot trace a ContextVar."""

    outermost: Any = None  # The model that the caller ran, if any is running.
    positions: Tensor | None = None
    has_own_positions = False  # The caller gave none, so a model made them for one of its parts.
    made: Any = None  # Masks that hold for this pass alone.

    @property
    def running(self) -> bool:
        return self.outermost is not None


forward = _Forward()


def watch(model_type: Any) -> None:
    """Makes the class keep `forward` up to date. A hook would miss direct calls of the method."""
    run = model_type.forward
    if hasattr(run, "_pagewarp_watches"):
        return
    names = inspect.getfullargspec(inspect.unwrap(run)).args[1:]

    @wraps(run)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return run(self, *args, **kwargs)
        outer = forward.outermost, forward.positions, forward.made
        forward.outermost, forward.made = self if outer[0] is None else outer[0], None
        forward.positions = (dict(zip(names, args, strict=False)) | kwargs).get("position_ids")
        if outer[0] is None:
            forward.has_own_positions = forward.positions is None
        try:
            return run(self, *args, **kwargs)
        finally:
            forward.outermost, forward.positions, forward.made = outer

    watched.__dict__["_pagewarp_watches"] = True
    model_type.forward = watched
