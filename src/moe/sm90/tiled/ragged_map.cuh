// A TMA descriptor whose boxes can end at any row, as an expert's do, and that never changes.
//
// TMA clips a box only at the tensor's end. So the rows are presented as overlapping windows, one
// ending at each row. A box that starts n rows before its window's end then has n live rows: loads
// get zeros after them, and stores stop there. Triton's ragged descriptors work this way.
//
//   axis      0        1        2           3       4
//   is        column   row      window      part    a step back
//   extent    width    2^30     count + 1   parts   2^30 + 1
//   stride             stride   stride      width   2^34 - stride
//
// Window 0 must end where the array begins. Every box is at 2^30 on the last axis, which makes 2^64
// bytes less one window, and addresses wrap. Moving the base back instead would not do. A load that
// is wholly out of bounds, as an idle CTA's is, touches the base, and faults if that is unmapped.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"
#include "pagewarp/device/tensor_map.cuh"

namespace pagewarp::experts::tiled {

inline constexpr int kWindowRows = 1 << 30;  ///< More than a call may have routes.

/// Of `count` rows that have `parts` runs of `width` elements each. Null rows give no descriptor.
template <class Layout>
CUtensorMap encode_ragged_map(const Rows& rows, int count, int width, int parts, int box_rows) {
  if (rows.data == nullptr) return {};
  constexpr int64_t kWrapStride = int64_t{1} << 34;
  const int64_t part_stride = width * int64_t{sizeof(typename Layout::Element)};
  return encode_tensor_map<Layout>(
      rows.data, {width, kWindowRows, count + 1, parts, kWindowRows + 1},
      {rows.stride, rows.stride, part_stride, kWrapStride - rows.stride}, box_rows);
}

/// The coordinates of a box.
struct RaggedBox {
  int32_t at[5];

  /// It starts at the first of `rows`, of which there is at least one, and ends with them at most.
  PAGEWARP_DEVICE RaggedBox(Range rows, int column, int part = 0)
      : at{column, kWindowRows - rows.size(), rows.end, part, kWindowRows} {}
};

}  // namespace pagewarp::experts::tiled
