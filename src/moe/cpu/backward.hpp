// The CPU back end of the expert layer's backward pass, as the API layer sees it.
#pragma once

#include "moe/problem/backward_problem.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

/// The bits depend on the instruction set, and not on the threads or on which gradients are wanted.
void moe_backward(const experts::BackwardProblem& problem, InstructionSet set);

}  // namespace pagewarp::cpu
