// A float32 matrix of the layer's own, whose rows start on cache lines.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {

/// It starts with any contents.
class FloatRows {
 public:
  FloatRows(int rows, int width)
      : stride_(padded_stride(width)),
        lines_(std::make_unique_for_overwrite<Line[]>(rows * stride_ / kMaxLanes)) {}

  float* operator[](int row) const {
    return reinterpret_cast<float*>(lines_.get()) + row * stride_;
  }

  Tile tile() const { return {(*this)[0], static_cast<ptrdiff_t>(stride_)}; }

 private:
  struct alignas(64) Line {
    float floats[kMaxLanes];
  };

  size_t stride_;
  std::unique_ptr<Line[]> lines_;
};

}  // namespace pagewarp::cpu
