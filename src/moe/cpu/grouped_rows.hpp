// Rows in float32, grouped by expert, and one product over them on all threads.
#pragma once

#include <span>
#include <vector>

#include "moe/cpu/float_rows.hpp"
#include "moe/cpu/strip.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

/// An expert that has routes in a pass, and their rows.
struct Group {
  int expert;
  std::vector<RouteRows> routes;
};

/// Of `problem` it reads the types, the gate and the weights of `product`.
void multiply_groups(const experts::Problem& problem, MoeProduct product,
                     std::span<const Group> groups, InstructionSet set);

}  // namespace pagewarp::cpu
