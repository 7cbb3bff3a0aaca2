// The table of general kernels. A pass runs the first row that serves it. Each row is compiled for
// both 16-bit types. One of `Form::fp8` is compiled once for both, and once more for FP8 queries,
// unless it is for `flex`.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "attention/problem/problem.hpp"

namespace pagewarp::gpu::fwd::general {

/// Where the score product reads its queries. Registers halve its shared-memory traffic, and free
/// the buffer for the next tile's queries at once, but wide heads leave no room for them.
enum class QueryHome { registers, shared };

/// Keys are late if they come from HBM, as under stream-K, or through a cluster's gather. A row for
/// those spends on a stage of keys what the next spends on staging its output.
///
/// Tall tiles have a third consumer, and half the keys to make room for it. Each key is loaded for
/// more rows, and two softmaxes hide under each product, but a call has fewer tiles to share out.
///
/// A call that `is_flex` runs only a row of the last two kinds, and no other call does.
enum class Serves { any_keys, late_keys, tall_tiles, flex, tall_flex };

inline constexpr int kOrdinaryRows = 128;
inline constexpr int kTallRows = 192;

enum class Form {
  plain,
  fp8,         ///< The same loop, behind a warpgroup that widens the cache's tiles.
  wide,        ///< The consumers share 64 rows, and each has half of the output's columns.
  latent,      ///< MLA: the same, and the values join in the scores.
  fp8_latent,  ///< MLA behind a widener.
};

/// The rows that share a translation unit.
enum class Unit { ordinary, flex, fp8 };

struct Shape {
  Form form;
  int head_dim;
  int value_dim;
  int consumers;  ///< Warpgroups.
  int block_keys;
  int key_stages;
  int value_stages;
  QueryHome query_home;
  Serves calls = Serves::any_keys;

  constexpr bool is_latent() const { return form == Form::latent || form == Form::fp8_latent; }
  constexpr bool is_flex() const { return calls == Serves::flex || calls == Serves::tall_flex; }
  constexpr bool is_tall() const {
    return calls == Serves::tall_tiles || calls == Serves::tall_flex;
  }
  constexpr bool has_dropout() const { return calls == Serves::flex && !has_fp8_cache(); }
  constexpr bool has_fp8_cache() const { return form == Form::fp8 || form == Form::fp8_latent; }
  constexpr bool splits_columns() const { return form == Form::wide || is_latent(); }
  constexpr Unit unit() const {
    if (form == Form::fp8) return Unit::fp8;
    return is_flex() ? Unit::flex : Unit::ordinary;
  }
  constexpr int tile_rows() const { return splits_columns() ? 64 : 64 * consumers; }
  /// With two stages, the products would wait for the trip through the partner.
  constexpr bool can_share_gathers() const {
    return key_stages > 2 && value_stages > 2 && !splits_columns() && !is_flex();
  }

  bool serves(const Problem& problem) const {
    return has_fp8_cache() == problem.fp8_cache && is_latent() == problem.is_latent() &&
           is_flex() == problem.is_flex() && (has_dropout() || !problem.dropout) &&
           head_dim >= problem.k.width && value_dim >= problem.v.width;
  }
};

// clang-format off
inline constexpr std::array kShapes{
    //                     head value consumers keys  stages
    Shape{Form::plain,       64,   64,    3,    128,  4, 4,  QueryHome::shared},
    Shape{Form::plain,       96,   96,    2,    128,  3, 3,  QueryHome::registers},
    Shape{Form::plain,      128,  128,    3,     64,  4, 4,  QueryHome::shared,    Serves::tall_tiles},
    Shape{Form::plain,      128,  128,    2,    128,  3, 3,  QueryHome::registers, Serves::late_keys},
    Shape{Form::plain,      128,  128,    2,    128,  2, 3,  QueryHome::registers},
    Shape{Form::plain,      192,  128,    2,    128,  2, 2,  QueryHome::shared},
    Shape{Form::plain,      192,  192,    2,     96,  2, 2,  QueryHome::shared},
    Shape{Form::plain,       64,  256,    2,     80,  3, 3,  QueryHome::shared},
    Shape{Form::plain,      256,  256,    2,     80,  2, 2,  QueryHome::shared},
    Shape{Form::wide,        64,  512,    2,     64,  2, 2,  QueryHome::shared},
    Shape{Form::plain,      320,  320,    2,     48,  2, 2,  QueryHome::shared},
    Shape{Form::wide,       512,  512,    2,     64,  1, 1,  QueryHome::shared},
    Shape{Form::latent,      64,  512,    2,     64,  2, 2,  QueryHome::shared},
    Shape{Form::fp8,         64,   64,    2,    128,  4, 4,  QueryHome::registers},
    Shape{Form::fp8,        128,  128,    2,    128,  2, 2,  QueryHome::registers},
    Shape{Form::fp8,        256,  256,    2,     48,  2, 2,  QueryHome::shared},
    Shape{Form::fp8_latent,  64,  512,    2,     32,  4, 4,  QueryHome::shared},
    Shape{Form::plain,       64,   64,    3,     64,  4, 4,  QueryHome::registers, Serves::tall_flex},
    Shape{Form::plain,       64,   64,    2,    128,  4, 4,  QueryHome::registers, Serves::flex},
    Shape{Form::plain,      128,  128,    3,     64,  4, 4,  QueryHome::shared,    Serves::tall_flex},
    Shape{Form::plain,      128,  128,    2,    128,  2, 3,  QueryHome::registers, Serves::flex},
    Shape{Form::plain,      256,  256,    2,     64,  2, 2,  QueryHome::shared,    Serves::flex},
    Shape{Form::wide,       512,  512,    2,     64,  1, 1,  QueryHome::shared,    Serves::flex},
    Shape{Form::fp8,        128,  128,    2,     64,  4, 4,  QueryHome::shared,    Serves::flex},
    Shape{Form::fp8,        256,  256,    2,     32,  2, 2,  QueryHome::shared,    Serves::flex},
};
// clang-format on

/// Batch invariance rests on this: which of two such rows runs depends on the batch and its pages.
consteval bool late_rows_have_the_next_rows_tiles() {
  const auto tiles = [](const Shape& shape) {
    return std::tuple(shape.form, shape.head_dim, shape.value_dim, shape.consumers,
                      shape.block_keys);
  };
  return std::ranges::adjacent_find(kShapes, [&](const Shape& row, const Shape& next) {
           return row.calls == Serves::late_keys && tiles(row) != tiles(next);
         }) == kShapes.end();
}
static_assert(late_rows_have_the_next_rows_tiles());

}  // namespace pagewarp::gpu::fwd::general
