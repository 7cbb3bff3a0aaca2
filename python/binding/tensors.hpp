// PyTorch's tensors, allocator and streams, as the C++ API wants them.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string_view>

#include "pagewarp/tensor.hpp"

namespace pagewarp::binding {

using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

/// Throws `std::invalid_argument`, with `name`, for a tensor that a view cannot describe.
Tensor view_of(const TorchTensor& tensor, std::string_view name);
Tensor view_of(const OptionalTensor& tensor, std::string_view name);

/// As `view_of`, after replacing a vector that has gaps by a copy that has none.
Tensor gapless_view_of(OptionalTensor& vector, std::string_view name);

/// Allocates what `view` describes from PyTorch's allocator, and points `view` at it.
TorchTensor allocate(Tensor& view);

/// PyTorch's current `cudaStream_t` on `device`, or null for the CPU.
void* current_stream(Device device);

}  // namespace pagewarp::binding
