// From a caller's arguments to the backward pass that the back ends read, refusing what the host
// can see to be wrong.
#pragma once

#include "moe/problem/backward_problem.hpp"
#include "pagewarp/moe_backward.hpp"

namespace pagewarp::experts {

/// The result may have no tokens, and must then not reach a back end.
BackwardProblem make_backward_problem(const MoeBackwardArgs& args);

}  // namespace pagewarp::experts
