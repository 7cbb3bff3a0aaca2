// An attention call that has passed the host's checks, in the one form that both back ends read.
#pragma once

#include <cstdint>

#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "pagewarp/tensor.hpp"
#include "plan/mask.hpp"

namespace pagewarp {

// Within these limits, positions, rows and one sequence's tickets fit in an int.
inline constexpr int kMaxSequences = 1 << 22;
inline constexpr int kMaxTokens = 1 << 28;     ///< Of a sequence, or of a packed tensor.
inline constexpr int kMaxQueryRows = 1 << 30;  ///< The same tokens, times the query heads.
inline constexpr int kMaxHeadDim = 256;
inline constexpr int kStartHints = 128;

/// The float32 log-sum-exp of each row. Strides count elements.
struct LseTensor {
  float* data = nullptr;
  int64_t entry_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;

  PAGEWARP_HOST_DEVICE float& at(Slot slot, int head) const {
    return data[slot.page * entry_stride + head * head_stride + slot.token * token_stride];
  }
};

/// Keys that all sequences have in common. A first pass attends to them with all the batch's query
/// rows as one sequence, and the main pass goes on from its states.
struct SharedPrefix {
  int promised = 0;  ///< As the caller gave it. A sequence with fewer earlier keys shares nothing.
  int keys = 0;      ///< The part that the first pass takes, as `with_usable_prefix` settles it.
  bool is_this_pass = false;
};

struct Problem {
  DType dtype = DType::bfloat16;
  int batch = 0;
  Divisor group{};        ///< Query heads for each KV head.
  Divisor q_page_size{};  ///< Set for the prefix's pass, whose rows run on from page to page.

  // A packed tensor is one page, and a dense one has a page for each batch entry. The stride of an
  // axis of size 1 is 0. Data and strides are multiples of 16 bytes.
  PagedTensor q{};
  PagedTensor k{};
  PagedTensor v{};
  PagedTensor out{};
  LseTensor lse{};

  SequenceExtents queries{};
  SequenceExtents keys{};
  PageTable page_table{};
  const int32_t* cache_batch_idx = nullptr;
  int cache_rows = 0;  ///< Rows of the page table or of the dense cache; 1 for packed keys.

  Mask mask{};
  float scale = 1;    ///< Finite, and may be 0 or negative.
  float softcap = 0;  ///< 0 for none.
  const void* sinks = nullptr;
  DType sinks_dtype = DType::float32;  ///< float32, or `dtype`.

  int max_queries = 0;  ///< Only a hint; 0 for unknown.
  SharedPrefix prefix{};
  bool batch_invariant = false;
  const int32_t* start_hints = nullptr;  ///< [kStartHints], with any contents.
};

}  // namespace pagewarp
