// Sparse attention on the CPU. A row's bits depend on its own list and on the instruction set
// alone.
#pragma once

#include "attention/problem/sparse_problem.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

void attend_slots(const SparseProblem& problem, InstructionSet set);

/// The problem's offsets and page ids are validated.
void attend_blocks(const Problem& problem, const BlockLists& blocks, InstructionSet set);

}  // namespace pagewarp::cpu
