// The TMA descriptors of a product's weights. Their axes are the contiguous one, the other one of a
// half's matrix, the half and the expert. Whatever lies past a half comes as zeros.
#pragma once

#include <cstdint>

#include "moe/problem/packing.hpp"
#include "moe/sm90/elements.cuh"
#include "moe/sm90/launch.hpp"
#include "pagewarp/device/tensor_map.cuh"

namespace pagewarp::experts {

/// What `encode_tensor_map` needs to know of a run of chunks, which has no swizzle. A box's side is
/// at most 256 elements, so they are large ones.
template <WeightFormat kFormat, int kChunks>
struct ChunkLayout {
  using Element = uint64_t;
  static constexpr int kPanelWidth = kChunks * chunk_words(kFormat) / 2;
  static constexpr int kSpanBytes = 0;
};

/// A box has `kChunks` along the depth, and `box.lines` rows of them.
template <WeightFormat kFormat, int kChunks>
CUtensorMap encode_chunk_map(const Product& product, Box box) {
  const Matrices& weights = product.weights;
  const int chunk_rows = weights.half_rows / kChunkRows;
  const int width = ceil_div(weights.depth, kChunkDepth) * ChunkLayout<kFormat, 1>::kPanelWidth;
  return encode_tensor_map<ChunkLayout<kFormat, kChunks>>(
      weights.data, {width, chunk_rows, kHalves, product.experts},
      {weights.row_stride, chunk_rows * weights.row_stride, weights.expert_stride}, box,
      L2Fetch::bytes_256);
}

template <class Layout>
CUtensorMap encode_weight_map(const Product& product, Box box) {
  const Matrices& weights = product.weights;
  const int64_t line = weights.row_stride;
  if (product.major == Major::column) {
    const int64_t half = weights.half_rows * int64_t{sizeof(typename Layout::Element)};
    return encode_tensor_map<Layout>(weights.data,
                                     {weights.half_rows, weights.depth, kHalves, product.experts},
                                     {line, half, weights.expert_stride}, box, L2Fetch::bytes_256);
  }
  return encode_tensor_map<Layout>(
      weights.data, {weights.depth, weights.half_rows, kHalves, product.experts},
      {weights.row(0, 1) * line, weights.row(1, 0) * line, weights.expert_stride}, box,
      L2Fetch::bytes_256);
}

}  // namespace pagewarp::experts
