#include "moe/problem/layouts.hpp"

#include <limits>

#include "runtime/refuse.hpp"

namespace pagewarp::experts {

void require_contiguous_from(const Argument& tensor, int first) {
  int64_t stride = 1;
  for (int axis = tensor.rank() - 1; axis >= first && !tensor.empty(); --axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) != stride) {
      refuse(tensor.name(), " has stride ", tensor.stride(axis), " on axis ", axis, "; expected ",
             stride, " (contiguous)");
    }
    stride *= tensor.size(axis);
  }
}

Rows gathered_rows(const Argument& tokens) {
  tokens.require_vector_rows();
  // The GPU's gather holds the stride in 32 bits.
  if (tokens.byte_stride(0) > std::numeric_limits<uint32_t>::max()) {
    refuse(tokens.name(), " has stride ", tokens.stride(0),
           " on axis 0; expected one under 2^32 bytes");
  }
  return {.data = tokens.data<char>(), .stride = tokens.byte_stride(0)};
}

Rows written_rows(const Argument& result, const Argument& x) {
  result.require_shape({x.size(0), x.size(1)}, "[tokens, H], as x");
  result.require_dtype_of(x);
  result.require_device_of(x);
  result.require_vector_rows();
  result.require_no_overlap();
  return {.data = result.data<char>(), .stride = result.byte_stride(0)};
}

int64_t expert_stride_of(const Argument& matrices) {
  // A tensor map takes strides from 1 to 2^40 bytes, even on an axis of size 1. One of its axes
  // steps over half of a matrix.
  const int64_t matrix_bytes = matrices.size(1) * matrices.byte_stride(1);
  const int64_t stride = matrices.size(0) == 1 ? matrix_bytes : matrices.byte_stride(0);
  if (matrix_bytes == 0 || stride == 0 || matrix_bytes >= kStrideLimitBytes) {
    refuse(matrices.name(), " has strides ", matrices.stride(0), " and ", matrices.stride(1),
           " on its first axes; expected positive ones, and matrices under 2^40 bytes");
  }
  return stride;
}

}  // namespace pagewarp::experts
