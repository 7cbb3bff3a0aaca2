// The entry points of the kernels for short sequences.
#pragma once

#include <cuda_runtime.h>

#include "attention/sm90/backward/launch.hpp"

namespace pagewarp::gpu::short_seq {

void launch_forward(const Problem& problem, int sms, cudaStream_t stream);

/// Between `bwd::launch_prepare` and `bwd::launch_finish`, which is left only the sinks.
void launch_backward(const bwd::Call& call, cudaStream_t stream);

}  // namespace pagewarp::gpu::short_seq
