// An attention call that has passed the host's checks, in the one form that both back ends read.
#pragma once

#include <cstdint>

#include "attention/problem/dropout.hpp"
#include "attention/problem/mask.hpp"
#include "attention/problem/mask_data.hpp"
#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "pagewarp/tensor.hpp"
#include "runtime/batch_limits.hpp"

namespace pagewarp {

/// Up to `kMaxTokens` tokens, times the query heads. One sequence's work ids then fit in an int.
inline constexpr int kMaxQueryRows = 1 << 30;
/// Of a `Problem`'s k and v. Latent keys are split into `k` and `v`, and so may be wider.
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxLatentKeyDim = 64;  ///< Of `k`, beside a `qv`.
inline constexpr int kMaxFp8HeadDim = 256;   ///< Except in latent attention.
inline constexpr int kMaxBackwardHeadDim = 512;
inline constexpr int kMaxTreeKeys = 64;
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

/// What stored FP8 values are multiplied by. Strides count elements, and are 0 for one scale.
struct Descale {
  const float* data = nullptr;  ///< Null stands for 1.
  int64_t entry_stride = 0;
  int64_t head_stride = 0;

  PAGEWARP_HOST_DEVICE const float* at(int entry, int kv_head) const {
    return data + entry * entry_stride + kv_head * head_stride;
  }
};

/// A word for each query. A clear bit i hides key `first_key + i`. Strides count elements.
struct TreeMask {
  const uint64_t* words = nullptr;  ///< Null for no such mask.
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  // It covers as many of a sequence's last keys as that has queries, within these bounds. Both are
  // 0 without words, which spares the planner a test.
  int least_keys = 0;
  int most_keys = 0;

  PAGEWARP_HOST_DEVICE uint64_t word(Slot slot) const {
    return words[slot.page * page_stride + slot.token * token_stride];
  }

  /// It is negative if the sequence has too few keys. Bits past the last key mean nothing.
  PAGEWARP_HOST_DEVICE int first_key(int queries, int sequence_keys) const {
    return sequence_keys - clamped(queries, least_keys, most_keys);
  }
};

/// ALiBi's slopes. Strides count elements.
struct Alibi {
  const float* slopes = nullptr;  ///< Null for none.
  int64_t entry_stride = 0;
  int64_t head_stride = 0;

  PAGEWARP_HOST_DEVICE explicit operator bool() const { return slopes != nullptr; }
  PAGEWARP_HOST_DEVICE float slope(int entry, int head) const {
    return slopes[entry * entry_stride + head * head_stride];
  }
};

struct PrefixTree;

/// Keys that all sequences have in common, which cascade attention reads once for the batch. A
/// first pass attends to them with all the batch's query rows as one sequence, and the main pass
/// goes on from its states.
struct SharedPrefix {
  int promised = 0;  ///< As the caller gave it. A sequence with fewer earlier keys shares nothing.
  int keys = 0;      ///< The part that the first pass takes, as `with_usable_prefix` settles it.
  bool is_this_pass = false;
  /// Several prefixes, as found on the device, with any contents. See schedule/cascade.hpp.
  const PrefixTree* tree = nullptr;
};

/// The columns by which an odd width was rounded up. They count as zeros, and are not in memory.
struct CachePadding {
  int keys = 0;
  int values = 0;

  PAGEWARP_HOST_DEVICE explicit operator bool() const { return keys + values > 0; }
};

struct Problem {
  DType dtype = DType::bfloat16;  ///< Of `out`, and of whatever is not FP8.
  bool fp8_cache = false;         ///< k and v are e4m3, with widths that are multiples of 16.
  bool fp8_queries = false;  ///< So is q. Only with such a cache, and `dtype` is then bfloat16.
  /// The caller's `v` is the first columns of its `k`, so qv·v takes `k_descale`.
  bool keys_hold_values = false;
  int batch = 0;
  Divisor group{};        ///< The GQA group size: query heads for each KV head.
  Divisor q_page_size{};  ///< Set for the prefix's pass, whose rows run on from page to page.

  // A packed tensor is one page, and a dense one has a page for each batch entry. The stride of an
  // axis of size 1 is 0. Data and strides are multiples of 16 bytes, except under `padding`.
  PagedTensor q{};
  PagedTensor k{};
  PagedTensor v{};
  PagedTensor out{};
  LseTensor lse{};
  /// Latent attention (MLA) adds qv·v to the scores. Its width is that of `v`, or 0 without it.
  /// The queries are then not FP8.
  PagedTensor qv{};
  Descale q_descale{};  ///< The three are set only with an FP8 cache.
  Descale k_descale{};
  Descale v_descale{};

  SequenceExtents queries{};
  SequenceExtents keys{};
  PageTable page_table{};
  const int32_t* cache_batch_idx = nullptr;
  int cache_rows = 0;  ///< Rows of the page table or of the dense cache; 1 for packed keys.

  Mask mask{};
  TreeMask tree{};
  float scale = 1;    ///< Finite, and may be 0 or negative.
  float softcap = 0;  ///< 0 for none.
  const void* sinks = nullptr;
  DType sinks_dtype = DType::float32;  ///< float32, or `dtype`.

  int max_queries = 0;  ///< Only a hint; 0 for unknown.
  SharedPrefix prefix{};
  bool batch_invariant = false;
  const int32_t* start_hints = nullptr;  ///< [kStartHints], with any contents.

  MaskData custom{};
  Alibi alibi{};
  Dropout dropout{};
  CachePadding padding{};

  PAGEWARP_HOST_DEVICE bool is_latent() const { return qv.width > 0; }
  /// Whether it has what FlexAttention calls a mask or score modification, or dropout, or a cache
  /// of odd width. Such calls have kernels of their own, so that the others pay nothing for them.
  PAGEWARP_HOST_DEVICE bool is_flex() const { return custom || alibi || dropout || padding; }
};

}  // namespace pagewarp
