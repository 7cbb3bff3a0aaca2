// A dense tensor whose batch entries lie end to end can be read as one sequence.
#pragma once

#include <utility>

#include "pagewarp/device/paged_layout.hpp"

namespace pagewarp {

/// Whether one stride leads through all the tensor's tokens.
inline bool pages_run_on(const PagedTensor& tensor) {
  return tensor.pages <= 1 || tensor.page_size == 1 ||
         tensor.page_stride == tensor.page_size * tensor.token_stride;
}

inline PagedTensor as_one_page(PagedTensor tensor) {
  if (tensor.page_size == 1) tensor.token_stride = tensor.page_stride;
  tensor.page_size *= std::exchange(tensor.pages, 1);
  tensor.page_stride = 0;
  return tensor;
}

}  // namespace pagewarp
