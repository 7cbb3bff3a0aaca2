// An append that has passed the host's checks, in the one form that both back ends read.
#pragma once

#include <cstdint>

#include "attention/problem/problem.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "rowwise/problem/rotary.hpp"
#include "rowwise/problem/strip.hpp"

namespace pagewarp {

/// An int32 or int64 for each token of a dense or packed tensor. Strides count elements.
struct TokenIndices {
  const void* data = nullptr;
  DType dtype = DType::int32;
  int64_t entry_stride = 0;
  int64_t token_stride = 0;

  PAGEWARP_HOST_DEVICE int64_t operator[](Slot slot) const {
    const int64_t offset = slot.page * entry_stride + slot.token * token_stride;
    return dtype == DType::int64 ? static_cast<const int64_t*>(data)[offset]
                                 : static_cast<const int32_t*>(data)[offset];
  }
};

/// One tensor of new tokens, and the tensor that receives them. The default has no tokens.
struct Transfer {
  PagedTensor source{};
  PagedTensor target{};           ///< If its width is odd, that of `source` is padded.
  StripGrid grid{};               ///< Of `source`.
  SequenceExtents extents{};      ///< Of `source`.
  DType dtype = DType::bfloat16;  ///< Of `source`, and of `target` unless it `quantises`.
  bool quantises = false;  ///< A 16-bit `source` is divided by `descale` into an FP8 `target`.
  Descale descale{};
};

enum class Operand { keys, values, queries };

struct AppendProblem {
  int batch = 0;
  Transfer keys{};
  Transfer values{};

  TokenIndices slots{};              ///< Where the tokens go, unless `lengths` says so.
  const int32_t* lengths = nullptr;  ///< [batch] slots in use before the append.
  PageTable page_table{};
  const int32_t* cache_batch_idx = nullptr;
  int cache_rows = 0;  ///< Rows of the page table or of the dense cache.
  int capacity = 0;    ///< Slots in each of those rows.

  Rotary rotary{};
  TokenIndices positions{};                  ///< Of each key, or else:
  const int32_t* first_positions = nullptr;  ///< [batch], of each sequence's first new token.

  // For the attention call that follows, if one does.
  Transfer queries{};            ///< Rotated into a copy.
  bool queries_advance = false;  ///< If not, all of a sequence's queries are at its first position.
  int32_t* new_lengths = nullptr;  ///< [batch]

  PAGEWARP_HOST_DEVICE const Transfer& transfer(Operand operand) const {
    if (operand == Operand::queries) return queries;
    return operand == Operand::keys ? keys : values;
  }
};

}  // namespace pagewarp
