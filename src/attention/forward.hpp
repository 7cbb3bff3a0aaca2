// The GPU back end as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "pagewarp/tensor.hpp"
#include "plan/problem.hpp"

namespace pagewarp::gpu {

struct Launch {
  Device device;  ///< Made current for the call, and the earlier one restored.
  void* stream;
  void* workspace;
  int sm_margin;
};

/// Enqueues the kernel that writes `kStartHints` hints. The problem needs only its lengths and
/// mask.
void find_start_hints(const Problem& problem, int32_t* hints, const Launch& launch);

size_t forward_workspace_bytes(const Problem& problem);

/// Enqueues the planner and the kernel. Refuses a GPU that is not Hopper, and a margin that leaves
/// no SM. The problem is float16 or bfloat16 and has at least one row.
void forward(const Problem& problem, const Launch& launch);

std::string describe_forward(const Problem& problem, const Launch& launch);

/// Copies `rows` runs of `row_bytes`, `stride_bytes` apart, from the device into gapless host
/// memory, after the work on the stream. Refuses a stream that is capturing a graph.
void copy_to_host(void* host, const void* source, size_t row_bytes, size_t rows,
                  size_t stride_bytes, const Launch& launch);

}  // namespace pagewarp::gpu
