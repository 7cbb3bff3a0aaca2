// The GPU back end as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "attention/problem/cache_write.hpp"
#include "attention/problem/problem.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::gpu {

/// Enqueues the kernel that writes `kStartHints` hints. The problem needs only its lengths and
/// mask.
void find_start_hints(const Problem& problem, int32_t* hints, const Launch& launch);

/// Enqueues the kernel that writes `tree`. The problem needs only its lengths and page table.
void find_prefixes(const Problem& problem, PrefixTree* tree, const Launch& launch);

size_t forward_workspace_bytes(const Problem& problem);

/// Enqueues the planner and the kernel. Refuses a GPU that is not Hopper, and a margin that leaves
/// no SM. The problem is float16 or bfloat16 and has at least one row. `write` is one that
/// `fwd::folds_write` has accepted.
void forward(const Problem& problem, const Launch& launch, const CacheWrite& write = {});

std::string describe_forward(const Problem& problem, const Launch& launch);

}  // namespace pagewarp::gpu
