// The gradients of attention over dense and packed keys. docs/attention.md has the contract.
#pragma once

#include <cstddef>

#include "pagewarp/attention.hpp"

namespace pagewarp {

/// The arguments of `attention_backward`. Each gradient has the shape and type of its tensor, and
/// strides of its own. Every element is written: those of padding, and of keys that no query sees,
/// are 0.
///
/// Later releases add members at the end only, so designated initialisers keep compiling.
struct AttentionBackwardArgs {
  /// The forward call, with the `out` and `lse` that it wrote. It has no `page_table`,
  /// `cache_batch_idx`, `qv` or `tree_mask`, nothing in FP8, and no width over 512. With
  /// dropout, its seed must still hold what the forward call read.
  AttentionArgs forward{};
  Tensor grad_out{};  ///< Read: the gradient of `forward.out`.
  Tensor grad_lse{};  ///< Optional. Absent counts as 0.

  Tensor grad_q{};      ///< Written: the gradient of `forward.q`.
  Tensor grad_k{};      ///< Written. Under GQA it is the sum over a KV head's query heads.
  Tensor grad_v{};      ///< Written, as `grad_k` is.
  Tensor grad_sinks{};  ///< Optional, and only with `forward.sinks`.

  /// Sums `grad_q` in a fixed order. The other gradients always are.
  bool deterministic = false;
};

/// The workspace that `attention_backward` needs. It depends on the forward call's shapes only, is
/// linear in its tokens and sequences, and is 0 on the CPU.
PAGEWARP_EXPORT size_t attention_backward_workspace_bytes(const AttentionArgs& forward);

/// Runs, refuses and throws as `attention` does.
PAGEWARP_EXPORT void attention_backward(const AttentionBackwardArgs& args, Workspace workspace = {},
                                        void* stream = nullptr);

}  // namespace pagewarp
