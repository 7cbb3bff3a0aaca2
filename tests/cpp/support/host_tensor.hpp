// A tensor that owns its memory. Every byte starts as 0xff: NaN in each float type, and -1.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "pagewarp/tensor.hpp"

namespace pagewarp::test {

enum class Strides {
  contiguous,
  scattered,  ///< A gap after every row, and the outer axes in reverse order.
};

class HostTensor {
 public:
  using Index = std::initializer_list<int64_t>;

  HostTensor() = default;
  HostTensor(DType dtype, Index shape, Strides strides = Strides::contiguous);
  explicit HostTensor(const std::vector<int32_t>& values);

  Tensor view() const;

  /// A view without the first axis, whose size is 1.
  Tensor squeezed() const;

  double get(Index index) const;
  void set(Index index, double value);

  /// Elements of the whole allocation, with its gaps and guards, that are no longer all 0xff.
  int64_t written() const;

 private:
  int64_t byte_offset(Index index) const;

  Tensor layout_;
  std::vector<uint8_t> bytes_;
};

}  // namespace pagewarp::test
