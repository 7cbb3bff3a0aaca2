// From a caller's arguments to the product by packed weights that the back ends read, refusing what
// the host can see to be wrong.
#pragma once

#include "moe/problem/product_problem.hpp"
#include "pagewarp/grouped_mm_packed.hpp"

namespace pagewarp::experts {

/// The result may have no rows, and must then not reach a back end.
ProductProblem make_product(const PackedMmArgs& args);

/// The same, without a look at `args.out`.
ProductProblem make_product_without_out(const PackedMmArgs& args);

/// N, or N / 2 under an activation.
int result_width(const PackedMmArgs& args);

}  // namespace pagewarp::experts
