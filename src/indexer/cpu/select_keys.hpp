// The indexer's CPU back end as the API layer sees it.
#pragma once

#include "indexer/problem/problem.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

/// The problem's lengths and page ids are validated. A row's keys come in the order of their
/// positions.
void select_keys(const indexer::Problem& problem, InstructionSet set);

}  // namespace pagewarp::cpu
