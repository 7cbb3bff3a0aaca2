// Checks on what the indexer's index arrays hold.
#pragma once

#include "indexer/problem/problem.hpp"

namespace pagewarp::indexer {

/// Refuses the first bad offset, length or page id. The arrays are the host's.
void validate_contents(const Problem& problem);

}  // namespace pagewarp::indexer
