// Within these limits, the positions and rows of a ragged batch fit in an int.
#pragma once

namespace pagewarp {

inline constexpr int kMaxSequences = 1 << 22;
inline constexpr int kMaxTokens = 1 << 28;  ///< Of a sequence, or of a packed tensor.

}  // namespace pagewarp
