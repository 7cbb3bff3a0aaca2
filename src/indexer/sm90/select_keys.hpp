// The indexer's GPU back end, as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>

#include "indexer/problem/problem.hpp"
#include "indexer/problem/queries.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::gpu {

// The problem has at least one row.

size_t select_keys_workspace_bytes(const indexer::Problem& problem);
void select_keys(const indexer::Problem& problem, const Launch& launch);
void quantise_queries(const indexer::QueryProblem& problem, Device device, void* stream);

}  // namespace pagewarp::gpu
