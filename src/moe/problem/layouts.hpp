// What both passes of the expert layer ask of a tensor's memory.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"
#include "runtime/argument.hpp"

namespace pagewarp::experts {

/// The axes from `first` on have no gaps. The tensor is addressable.
void require_contiguous_from(const Argument& tensor, int first);

/// Checks the memory of a row for each token that is read by its routes.
Rows gathered_rows(const Argument& tokens);

/// Checks all of a result that has a row for each one of `x`.
Rows written_rows(const Argument& result, const Argument& x);

/// In bytes, of a stack of matrices whose rows are checked. It is positive even for one expert.
int64_t expert_stride_of(const Argument& matrices);

}  // namespace pagewarp::experts
