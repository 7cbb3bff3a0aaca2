// The expert layer's GPU back end as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>

#include "moe/problem/backward_problem.hpp"
#include "moe/problem/packing.hpp"
#include "moe/problem/problem.hpp"
#include "moe/problem/product_problem.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::gpu {

size_t moe_workspace_bytes(const experts::Problem& problem);

/// Enqueues the layer. Refuses a GPU that is not Hopper, and a margin that leaves no SM.
void moe(const experts::Problem& problem, const Launch& launch);

size_t moe_backward_workspace_bytes(const experts::BackwardProblem& problem);

/// Enqueues the backward pass, which wants at least one gradient. Refuses as `moe` does.
void moe_backward(const experts::BackwardProblem& problem, const Launch& launch);

/// There is at least one chunk.
void pack_experts(const experts::Packing& packing, const Launch& launch);

size_t packed_product_workspace_bytes(const experts::ProductProblem& problem);

/// Enqueues the product, and refuses what `moe` does. The offsets may hold anything.
void packed_product(const experts::ProductProblem& problem, const Launch& launch);

}  // namespace pagewarp::gpu
