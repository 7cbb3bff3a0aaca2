// The forward kernels' entry points, one translation unit for each type of queries.
#pragma once

#include <cuda_runtime.h>

#include "attention/forward/choice.hpp"
#include "plan/device_plan.hpp"
#include "plan/problem.hpp"

namespace pagewarp::gpu::fwd {

void launch_bfloat16(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                     cudaStream_t stream);
void launch_float16(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                    cudaStream_t stream);
void launch_float8(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                   cudaStream_t stream);

}  // namespace pagewarp::gpu::fwd
