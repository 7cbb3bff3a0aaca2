// From a caller's arguments to the expert layer that the back ends read, refusing what the host can
// see to be wrong.
#pragma once

#include "moe/problem/packing.hpp"
#include "moe/problem/problem.hpp"
#include "pagewarp/moe.hpp"

namespace pagewarp::experts {

/// The result may have no tokens, and must then not reach a back end.
Problem make_problem(const MoeArgs& args);

/// The same, without a look at `args.out`.
Problem make_problem_without_out(const MoeArgs& args);

/// Refuses weights that have no backward pass.
void require_trainable(const MoeArgs& args);

Packing make_packing(const PackArgs& args);

/// Checks every argument but `packed`, and returns a view without memory that would do for it.
Tensor layout_of_packed(const PackArgs& args);

}  // namespace pagewarp::experts
