"""A position that sees no key gives 0 on pagewarp, and the mean of all values under eager."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import transformers
from packaging.version import Version
from torch.nn.functional import softmax
from torch.overrides import TorchFunctionMode

# They return or pool such positions.
READERS = {"blt", "pe_audio", "pe_audio_video", "pe_video", "timesfm"}
if Version(transformers.__version__) < Version("5.27"):  # Its indexer scores padded keys.
    READERS |= {"minimax_m3_vl", "minimax_m3_vl_text"}


class BlindRowsAreZero(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result * (args[0] > -1e30).any(-1, keepdim=True) if function is softmax else result


def same_blind_rows(model_type: str) -> AbstractContextManager[Any]:
    """Gives eager attention pagewarp's result there, in a model whose real tokens depend on it."""
    return BlindRowsAreZero() if model_type in READERS else nullcontext()
