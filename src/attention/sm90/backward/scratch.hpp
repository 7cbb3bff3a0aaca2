// The backward pass's workspace. Its arrays have a row for each token and head, and no padding, so
// very many short sequences need no more than one long one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/schedule/backward_queue.hpp"
#include "attention/sm90/backward/shapes.hpp"
#include "runtime/workspace_cutter.hpp"

namespace pagewarp::gpu::bwd {

/// For each head that a custom mask tells apart and each block of keys, a column with a `Visit` for
/// each tile of the batch's queries (visits.cuh).
struct VisitMatrix {
  Visit* cells;
  int heads;
  int blocks;
  int tiles;
};

/// Whatever is read here was written earlier in the same call.
struct Scratch {
  QueueCounters* counters;
  PlanEntry* entries;
  /// `kMarked` if a row has a peak. Nothing clears it beforehand: a mark by chance costs only time.
  uint32_t* far_mark;
  static constexpr uint32_t kMarked = 0x5CA1AB1E;

  // For each query row.
  float* peaks;     ///< The greatest score of a row whose LSE is far from 0, and else 0.
  float* lse_log2;  ///< Less that peak's logit. Infinite for a row whose weights are all 0.
  float* delta;
  float* query_sums;  ///< The gradient before the scale, slab after slab.
  int* tile_adds;     ///< At a tile's first row: the CTAs that are known to be in its sums.

  // For each key row, if a block's work can be cut into parts, or items into runs.
  float* key_sums;  ///< Both gradients so far, at the shape's widths.
  int* key_adds;    ///< Two, at the first row of a warp: the parts that are in its sums.

  VisitMatrix visits;

  PAGEWARP_HOST_DEVICE bool has_far_rows() const { return *far_mark == kMarked; }

  /// Rows are ordered by head and then by token, so a tile's are neighbours.
  PAGEWARP_HOST_DEVICE static int64_t row(const PagedTensor& tensor, Slot slot, int head) {
    return (int64_t{head} * tensor.pages + slot.page) * tensor.page_size + slot.token;
  }

  PAGEWARP_HOST_DEVICE float* slab_sums(const Problem& problem, int slab, int64_t query_row) const {
    return query_sums + (row(problem.q, {}, slab * problem.q.heads) + query_row) * kSlab;
  }

  /// Where a slab's column lies in the sums of a sequence's `query`. A tile of sums is copied from
  /// shared memory as it is, so both are permuted to spread the consumers' stores over the banks.
  PAGEWARP_HOST_DEVICE static int sum_column(int query, int column) {
    return column ^ (query & 6) << 2;
  }

  /// Lays the arrays out from `workspace` on, and returns the bytes that they take.
  size_t place(void* workspace, const Problem& problem, const Shape& shape) {
    WorkspaceCutter cutter(workspace);
    const size_t queries = row(problem.q, {}, problem.q.heads);
    const bool carries = problem.group.value() > 1 || shape.may_cut_queries(problem) ||
                         problem.q.page_size > shape.run_tiles(problem) * shape.tile_queries;
    size_t keys = row(problem.k, {}, problem.k.heads);
    // A workspace also serves the same call with fewer keys, whose queries may be cut.
    if (!carries) keys = shape.has_long_queries(problem) ? std::min<size_t>(keys, kFewKeyRows) : 0;
    cutter.take(counters, 1);
    cutter.take(entries, problem.batch);
    cutter.take(far_mark, 1);
    cutter.take(peaks, queries);
    cutter.take(lse_log2, queries);
    cutter.take(delta, queries);
    cutter.take(query_sums, queries * ceil_div(problem.q.width, kSlab) * kSlab);
    cutter.take(tile_adds, queries);
    cutter.take(key_sums, keys * (shape.key_columns() + shape.value_columns()));
    cutter.take(key_adds, keys * kConsumers);
    if (!carries) key_adds = nullptr;
    if (problem.custom && problem.batch > 0) {
      visits.heads = problem.custom.differs_by_head() ? problem.q.heads : 1;
      visits.blocks = ceil_div(lesser(problem.custom.keys, problem.keys.capacity), kBlockKeys);
      visits.tiles = static_cast<int>(problem.q.tokens() / shape.tile_queries) + problem.batch;
    }
    cutter.take(visits.cells, size_t{1} * visits.heads * visits.blocks * visits.tiles);
    return cutter.bytes();
  }
};

}  // namespace pagewarp::gpu::bwd
