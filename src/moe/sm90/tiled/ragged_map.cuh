// A TMA descriptor whose boxes can end at any row, as an expert's do, and that never changes.
//
// TMA clips a box only at the tensor's end. So the rows are presented as overlapping windows, one
// ending at each row. A box that starts n rows before its window's end then has n live rows: loads
// get zeros after them, and stores stop there. Triton's ragged descriptors have such windows.
// Ours are `kWindowRows` tall, as is the tallest box, and the first ends where the array begins.
#pragma once

#include <cstdint>

#include "moe/sm90/scratch.hpp"
#include "pagewarp/device/tensor_map.cuh"

namespace pagewarp::experts::tiled {

/// Of `count` rows that have `parts` runs of `width` elements each. Null rows give no descriptor.
template <class Layout>
CUtensorMap encode_ragged_map(const Rows& rows, int count, int width, int parts, int box_rows) {
  if (rows.data == nullptr) return {};
  return encode_tensor_map<Layout>(
      rows[-kWindowRows], {width, kWindowRows, count + 1, parts},
      {rows.stride, rows.stride, width * int64_t{sizeof(typename Layout::Element)}}, box_rows);
}

/// The coordinates of a box.
struct RaggedBox {
  int32_t at[4];

  /// It starts at the first of `rows`, of which there is at least one, and ends with them at most.
  PAGEWARP_DEVICE RaggedBox(Range rows, int column, int part = 0)
      : at{column, kWindowRows - lesser(rows.size(), kWindowRows),
           rows.begin + lesser(rows.size(), kWindowRows), part} {}
};

}  // namespace pagewarp::experts::tiled
