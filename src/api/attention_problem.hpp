// From the caller's arguments to a Problem, through every check that needs no tensor's contents.
#pragma once

#include "pagewarp/attention.hpp"
#include "plan/problem.hpp"

namespace pagewarp {

/// A question about a call may come before its output is allocated.
enum class Output { required, optional };

Problem make_problem(const AttentionArgs& args, Output output);

}  // namespace pagewarp
