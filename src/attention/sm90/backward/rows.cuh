// For the kernels before and after the main one, which go through a tensor row by row, with a few
// lanes for each row.
#pragma once

#include <cstdint>

#include "attention/problem/sequence.hpp"
#include "attention/sm90/common/runs.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::bwd {

inline constexpr int kRowWarps = 8;
inline constexpr int kRowCtaThreads = kRowWarps * kWarpThreads;

/// A thread's row of a tensor.
struct RowPlace {
  Slot slot;
  int head;
  int lane;     ///< Among the row's.
  bool exists;  ///< If not, the rest still names a row.
};

/// A CTA takes some tokens of one head, so that its rows of the scratch arrays are neighbours.
template <int kRowLanes>
class RowGrid {
 public:
  explicit RowGrid(const PagedTensor& tensor)
      : tokens_(tensor.tokens()), heads_(tensor.heads), page_size_(greater(tensor.page_size, 1)) {}

  PAGEWARP_HOST_DEVICE int ctas() const {
    return static_cast<int>((tokens_ + kCtaRows - 1) / kCtaRows) * heads_.value();
  }

  PAGEWARP_DEVICE RowPlace place(int cta) const {
    const int token = heads_.quotient(cta) * kCtaRows + threadIdx.x / kRowLanes;
    const int within = token < tokens_ ? token : 0;
    return {{page_size_.quotient(within), page_size_.remainder(within)},
            heads_.remainder(cta),
            static_cast<int>(threadIdx.x) % kRowLanes,
            token < tokens_};
  }

 private:
  static constexpr int kCtaRows = kRowCtaThreads / kRowLanes;

  int64_t tokens_;
  Divisor heads_;
  Divisor page_size_;
};

/// What a query row is to its sequence.
struct QueryStatus {
  int query;
  bool in_use;
  bool sees_keys;

  PAGEWARP_DEVICE static QueryStatus at(const Problem& problem, Slot slot) {
    const Sequence sequence = sequence_at(problem, problem.queries, slot);
    const int query = slot.token - sequence.queries.offset;
    const bool in_use = Range{0, sequence.queries.length}.contains(query);
    return {query, in_use,
            in_use && !problem.mask.visible(query, sequence.queries.length, sequence.keys).empty()};
  }
};

template <class T>
PAGEWARP_DEVICE uint4& run_at(const PagedTensor& tensor, const RowPlace& place, int column) {
  return *reinterpret_cast<uint4*>(tensor.row(place.slot, place.head) + column * sizeof(T));
}

}  // namespace pagewarp::gpu::bwd
