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

/// What the choice of a kernel needs to know of the GPU.
struct Hardware {
  int sms;
  int l2_bytes;
  int hbm_gb_per_s;  ///< At its peak.

  /// For data that all SMs read. L2 is two halves, and each keeps a copy of such a line.
  int common_l2_bytes() const { return l2_bytes / 2; }
};

/// Whether a launch runs at once, or becomes part of a CUDA graph.
enum class Submission { eager, captured };

/// Copies `rows` runs of `row_bytes`, `stride_bytes` apart, from the device into gapless host
/// memory, after the work on the stream. Refuses a stream that is capturing a graph.
void copy_to_host(void* host, const void* source, size_t row_bytes, size_t rows,
                  size_t stride_bytes, const Launch& launch);

/// Enqueues zeros for `rows` runs of `row_bytes`, `stride_bytes` apart.
void zero_rows(void* target, size_t row_bytes, size_t rows, size_t stride_bytes,
               const Launch& launch);

}  // namespace pagewarp::gpu
