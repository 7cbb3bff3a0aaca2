// The checks on a tensor that an append or a merge walks in strips.
#pragma once

#include "pagewarp/device/paged_layout.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

/// Requires the rank of a dense or of a packed tensor.
void require_token_rank(const Argument& tensor);

/// Checks the sizes and memory of a tensor of rank 3 or 4. A packed one becomes a single page.
PagedTensor as_strip_tensor(const Argument& tensor, bool takes_odd_widths = false);

/// As `as_strip_tensor`, with few enough tokens for a StripGrid to number.
PagedTensor as_token_tensor(const Argument& tensor);

}  // namespace pagewarp
