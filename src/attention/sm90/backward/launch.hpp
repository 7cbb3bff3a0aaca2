// The launches of a backward call, in order.
#pragma once

#include <cuda_runtime.h>

#include "attention/problem/backward_problem.hpp"
#include "attention/schedule/backward_queue.hpp"
#include "attention/sm90/backward/scratch.hpp"
#include "attention/sm90/common/logits.hpp"

namespace pagewarp::gpu::bwd {

/// What they are all given.
struct Call {
  BackwardProblem problem;
  LogitMap logits;
  int shape;  ///< Its row in `kShapes`.
  BackwardTiling tiling;
  Scratch scratch;
  int first_column;  ///< Of the gradients, a multiple of `kPassColumns`.
};

/// Launches nothing without a custom mask.
void launch_visits(const Call& call, cudaStream_t stream);

/// Plans the tile queue, works out each query row's LSE and delta, clears the counts, and zeroes
/// the gradients of keys that no item will visit.
void launch_prepare(const Call& call, cudaStream_t stream);

/// There are queries and keys. One translation unit for each element type.
void launch_bfloat16(const Call& call, cudaStream_t stream);
void launch_float16(const Call& call, cudaStream_t stream);

enum class QuerySums { in_scratch, none };

/// Scales and rounds the queries' gradient, and sums that of the sinks.
void launch_finish(const Call& call, QuerySums sums, cudaStream_t stream);

}  // namespace pagewarp::gpu::bwd
