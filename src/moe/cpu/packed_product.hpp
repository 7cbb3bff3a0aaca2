// The CPU back end of the grouped product by packed weights, as the API layer sees it.
#pragma once

#include <cstddef>

#include "moe/cpu/moe.hpp"
#include "moe/problem/product_problem.hpp"

namespace pagewarp::cpu {

/// The offsets have been validated. Takes as many rows at a time as have their inputs and sums in
/// `pass_bytes`, and at least one.
void packed_product(const experts::ProductProblem& problem, InstructionSet set,
                    size_t pass_bytes = kMoePassBytes);

}  // namespace pagewarp::cpu
