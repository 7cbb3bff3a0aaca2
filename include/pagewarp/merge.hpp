// Merges results of attention over disjoint sets of keys into the result over all of them: the last
// step of split-KV, cascade attention and ring attention.
#pragma once

#include <span>

#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"

namespace pagewarp {

/// The most parts that one call merges.
inline constexpr int kMaxMergeParts = 256;

/// What `attention` writes.
struct AttentionState {
  Tensor out{};  ///< Dense [batch, tokens, heads, dim], or packed [tokens, heads, dim].
  Tensor lse{};  ///< float32: [batch, heads, tokens], or [heads, tokens] if `out` is packed.
};

/// The arguments of `merge_states`. Later releases add members at the end only, so designated
/// initialisers keep compiling.
struct MergeArgs {
  /// Of one shape and one type: float32, float16 or bfloat16. Each has strides of its own.
  std::span<const AttentionState> parts{};
  Tensor out{};  ///< In any of those types. It may be the `out` of a part.
  Tensor lse{};  ///< Optional. It shares no memory with a part.
};

/// Sums in float32, in a fixed order. Where a part's LSE is -inf its `out` is not read,
/// and a row that is empty in every part gives 0 and -inf. Runs on the CPU, or enqueues on `stream`
/// (a `cudaStream_t`) without allocating device memory or synchronising. Throws as `attention`
/// does.
PAGEWARP_EXPORT void merge_states(const MergeArgs& args, void* stream = nullptr);

}  // namespace pagewarp
