// What every GPU call is given, as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>

#include "pagewarp/tensor.hpp"

namespace pagewarp::gpu {

struct Launch {
  Device device;  ///< Made current for the call, and the earlier one restored.
  void* stream;
  void* workspace;
  int sm_margin;
};

/// Copies `rows` runs of `row_bytes`, `stride_bytes` apart, from the device into gapless host
/// memory, after the work on the stream. Refuses a stream that is capturing a graph.
void copy_to_host(void* host, const void* source, size_t row_bytes, size_t rows,
                  size_t stride_bytes, const Launch& launch);

}  // namespace pagewarp::gpu
