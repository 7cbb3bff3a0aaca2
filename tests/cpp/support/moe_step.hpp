// A training step of the expert layer, all in one block of bytes that can be copied to any device.
// What is not an input is 0xff, and so NaN: the results, the gaps between rows, and the guards
// between tensors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "pagewarp/moe_backward.hpp"

namespace pagewarp::test {

struct StepShape {
  int tokens = 0;
  int choices = 3;
  int experts = 5;  ///< Expert 1 is idle, and some ids name none.
  int hidden = 96;
  int inner = 48;
  DType dtype = DType::bfloat16;
};

inline constexpr std::array kMoeGradients{&MoeBackwardArgs::grad_x,
                                          &MoeBackwardArgs::grad_gate_up,
                                          &MoeBackwardArgs::grad_down,
                                          &MoeBackwardArgs::grad_weights,
                                          &MoeBackwardArgs::grad_gate_up_bias,
                                          &MoeBackwardArgs::grad_down_bias};

class MoeStep {
 public:
  explicit MoeStep(const StepShape& shape);

  /// For a copy of `bytes` that begins at `start`.
  MoeBackwardArgs args_at(uint8_t* start, Device device) const;
  MoeBackwardArgs args() { return args_at(bytes.data(), kCpu); }

  /// Whether every byte is as it began, but for the elements of the results that `call` has.
  /// `call` is one of `args()`.
  bool wrote_only(const MoeBackwardArgs& call) const;

  std::vector<uint8_t> bytes;

 private:
  enum class Rows { contiguous, apart };

  Tensor place(DType dtype, std::initializer_list<int64_t> shape, Rows rows);

  std::vector<uint8_t> untouched_;
  MoeBackwardArgs layout_;
  std::vector<size_t> offsets_;  ///< Of the tensors, in the order in which they were placed.
};

/// The elements of a tensor on the host.
std::vector<float> values_of(const Tensor& tensor);

/// In the Euclidean norm. It is 0 if both are all zeros, and NaN if either has a NaN.
double relative_error(const Tensor& got, const Tensor& want);

}  // namespace pagewarp::test
