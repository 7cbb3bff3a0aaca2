// Reads the kinds of argument that several calls take.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/problem/prefixes.hpp"
#include "pagewarp/attention.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

void require_tree_keys(int64_t tree_keys);

Mask make_mask(Window window, int64_t chunk);

/// The given scale, or the default for keys of `width`.
float checked_scale(std::optional<float> scale, int width);

/// Holds a sequence's tokens times the heads of `q` to their limit.
void require_query_rows(const Argument& q);

/// Cuts the first `width` columns off `tensor`, and returns them.
PagedTensor cut_columns(PagedTensor& tensor, int width, DType dtype);

/// Checks `sinks` against the problem's `q`, and gives them to it.
void read_sinks(const Argument& sinks, const Argument& q, Problem& problem);

/// Checks a tensor that has a float for each row of `q`, which has been checked.
LseTensor as_lse(const Argument& lse, const Argument& q);

/// As `index_data` for a plan, whose shape it also checks.
int32_t* plan_data(const Tensor& plan, const Argument& model);

/// The same for a prefix tree.
PrefixTree* prefixes_data(const Tensor& prefixes, const Argument& model);

/// The queries of a call that sees a step's `lengths` and not its tensors: packed at `offsets`, or
/// else `queries` for each sequence.
SequenceExtents step_queries(const Argument& offsets, int64_t queries, const Argument& lengths,
                             int group);

}  // namespace pagewarp
