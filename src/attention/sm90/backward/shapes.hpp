// The one table of backward kernels. Each row is compiled for both element types, and a call runs
// the first row that is wide enough.
#pragma once

#include <array>

#include "attention/problem/problem.hpp"
#include "runtime/long_runs.hpp"
#include "runtime/max_sms.hpp"

namespace pagewarp::gpu::bwd {

inline constexpr int kConsumers = 2;

/// The rows of a warpgroup's product: keys, or columns of the queries' gradient.
inline constexpr int kSlab = 64;

inline constexpr int kBlockKeys = 2 * kSlab;

/// Up to this many, a call's blocks may not fill the GPU.
inline constexpr int kFewKeyRows = kMaxSms * kBlockKeys;

/// The most columns of dK, dV and dQ that one launch makes. Wider heads take a second, which makes
/// the weights again.
inline constexpr int kPassColumns = 4 * kSlab;

/// A call with a custom mask, ALiBi or dropout needs a row for `flex`, which serves others too.
enum class Serves { ordinary, flex };

struct Shape {
  int head_dim;
  int value_dim;
  int tile_queries;
  int query_stages;
  int logit_stages;
  int sum_stages;  ///< 1 or 2.
  /// Of V, which a consumer keeps in registers. With 64 queries a product reads shared memory as
  /// fast as that can go, and these spare it a part of the left operand.
  int held_columns;
  Serves calls = Serves::ordinary;

  bool serves(const Problem& problem) const {
    return head_dim >= problem.k.width && value_dim >= problem.v.width &&
           (calls == Serves::flex || !problem.is_flex());
  }

  constexpr int key_columns() const { return lesser(head_dim, kPassColumns); }
  constexpr int value_columns() const { return lesser(value_dim, kPassColumns); }

  int run_tiles(const Problem& problem) const {
    return run_steps(problem.dtype == DType::bfloat16, tile_queries);
  }

  bool has_long_queries(const Problem& problem) const {
    constexpr int kLeastTiles = 64;
    return ceil_div(problem.q.page_size, tile_queries) >= kLeastTiles;
  }

  /// As in cross-attention.
  bool may_cut_queries(const Problem& problem) const {
    return has_long_queries(problem) && problem.k.tokens() * problem.k.heads <= kFewKeyRows &&
           problem.mask.hides_nothing() && !problem.custom;
  }

  /// The CTAs that work on one block. Wide heads need the registers of two.
  constexpr int cluster_size() const { return head_dim > 2 * kSlab ? 2 : 1; }
};

// clang-format off
inline constexpr std::array kShapes{
    //    head value queries stages held
    Shape{  64,   64,  128,  3, 1, 1,   0},
    Shape{ 128,  128,   64,  2, 2, 2,  64},
    Shape{ 192,  128,   64,  2, 2, 1,   0},
    Shape{ 192,  192,   64,  2, 2, 1,   0},
    Shape{ 256,  256,   48,  2, 2, 1,   0},
    Shape{  64,   64,  128,  3, 1, 1,   0,  Serves::flex},
    Shape{ 128,  128,   64,  2, 2, 2,   0,  Serves::flex},
    Shape{ 256,  256,   48,  2, 2, 1,   0,  Serves::flex},
    Shape{ 512,  512,   16,  2, 2, 1,   0,  Serves::flex},
};
// clang-format on

}  // namespace pagewarp::gpu::bwd
