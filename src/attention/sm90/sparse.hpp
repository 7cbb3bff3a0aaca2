// The GPU back end of sparse attention, as the API layer sees it. No CUDA header is needed here.
#pragma once

#include <cstddef>
#include <string>

#include "attention/problem/sparse_problem.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::gpu {

// Each problem has at least one row.

size_t slots_workspace_bytes(const SparseProblem& problem);
void attend_slots(const SparseProblem& problem, const Launch& launch);

size_t blocks_workspace_bytes(const Problem& problem);
void attend_blocks(const Problem& problem, const BlockLists& blocks, const Launch& launch);
std::string describe_blocks(const Problem& problem, const Launch& launch);

}  // namespace pagewarp::gpu
