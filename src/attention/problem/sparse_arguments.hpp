// From the arguments of sparse attention to its problems, through every check that it has.
#pragma once

#include "attention/problem/arguments.hpp"
#include "attention/problem/key_lists.hpp"
#include "attention/problem/sparse_problem.hpp"
#include "pagewarp/sparse_attention.hpp"

namespace pagewarp {

SparseProblem make_sparse_problem(const SparseAttentionArgs& args, Output output);

/// The blocks that a call of `attention` selects, if it does. `problem` is that of `args`.
BlockLists make_block_lists(const AttentionArgs& args, const Problem& problem);

}  // namespace pagewarp
