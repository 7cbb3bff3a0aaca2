// The CPU's cache writes and merges as the API layer sees them.
#pragma once

#include <span>

#include "attention/cache/append_problem.hpp"
#include "attention/cache/merge.hpp"

namespace pagewarp::cpu {

void append(const AppendProblem& problem);

void merge(const MergeProblem& problem, std::span<const MergeOperand> parts);

}  // namespace pagewarp::cpu
