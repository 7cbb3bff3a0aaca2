"""FlashAttention-3's functions, with its argument names, order, defaults and returns.

`pagewarp.attention` documents the layouts and the options. What goes beyond FlashAttention-3, such
as `s_aux` (attention sinks) and `out`, is keyword-only. That includes the keywords of vLLM's and
SGLang's forks, and FlashAttention-2's `dropout_p` and `alibi_slopes`. Those for what pagewarp
lacks, such as `score_mod`, are accepted only with the value that turns the feature off. Unpaged
inputs may have any head dimension, at the cost of a padded copy if the kernels do not take it.

`num_splits`, `pack_gqa` and the maximum lengths are only hints. In particular `num_splits=1` does
not keep a request's bits independent of its batch; `batch_invariant=True` does. `deterministic`
concerns only the gradient of `q`: all else always is. As in FlashAttention-3, descales are
dropped unless the keys are FP8. A call that is refused raises ValueError, which names the argument.
"""

from pagewarp.flash_attn._attention import flash_attn_func, flash_attn_varlen_func
from pagewarp.flash_attn._combine import flash_attn_combine
from pagewarp.flash_attn._kvcache import flash_attn_with_kvcache, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
