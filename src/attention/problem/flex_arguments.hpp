// The checks of a custom mask, ALiBi and dropout.
#pragma once

#include "attention/problem/problem.hpp"
#include "pagewarp/attention.hpp"

namespace pagewarp {

/// Adds them to a problem that is otherwise complete.
void read_flex_options(const AttentionArgs& args, Problem& problem);

}  // namespace pagewarp
