// Checks on what the indexer's index arrays hold.
#pragma once

#include "indexer/problem/problem.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::indexer {

/// Refuses the first bad offset, length or page id. The arrays are the host's.
void validate_contents(const Problem& problem);

/// The same for arrays on a GPU, and at least one row. It synchronises.
void validate_device_contents(const Problem& problem, const gpu::Launch& launch);

}  // namespace pagewarp::indexer
