// A call of `select_keys` that has passed the host's checks.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "runtime/query_token.hpp"

namespace pagewarp::indexer {

inline constexpr int kHeadDim = 128;
inline constexpr int kRecordBytes = kHeadDim + sizeof(float);  ///< A key's codes and its scale.
inline constexpr int kMaxHeads = 256;
inline constexpr int kMaxTop = 8192;
inline constexpr int32_t kNoKey = -1;

/// A contiguous run for each query token. Strides count elements.
template <class T>
struct TokenRows {
  T* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;

  PAGEWARP_HOST_DEVICE T* operator[](Slot query) const {
    return data + query.page * page_stride + query.token * token_stride;
  }
};

struct Problem {
  int batch = 0;
  int top = 0;
  bool return_positions = false;

  PagedTensor q{};
  TokenRows<const float> weights{};
  PagedTensor codes{};  ///< The cache, as one head of e4m3. Each page's scales follow its codes.
  TokenRows<int32_t> out{};

  SequenceExtents queries{};
  SequenceExtents keys{};
  TokenRows<const int32_t> row_lengths{};  ///< Optional, in place of the causal mask.
  PageTable page_table{};

  PAGEWARP_HOST_DEVICE QueryToken token(int64_t number) const {
    return QueryToken::at(queries, batch, number);
  }

  /// How many of its sequence's first keys a token sees. The table has room for them.
  PAGEWARP_HOST_DEVICE int visible(const QueryToken& token) const {
    if (!token.is_used()) return 0;
    if (row_lengths.data != nullptr) return clamped(*row_lengths[token.slot], 0, keys.capacity);
    return greater(keys[token.entry].length - token.length + token.index + 1, 0);
  }

  PAGEWARP_HOST_DEVICE const float& scale(Slot key) const {
    return reinterpret_cast<const float*>(codes.row({key.page, codes.page_size}, 0))[key.token];
  }

  /// What the result calls a key of a sequence.
  PAGEWARP_HOST_DEVICE int32_t name_of(int entry, int position) const {
    if (return_positions) return position;
    const Slot key = page_table.locate(entry, position);
    return key.page * codes.page_size + key.token;
  }
};

}  // namespace pagewarp::indexer
