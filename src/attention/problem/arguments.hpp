// From the caller's arguments to a Problem, through every check that needs no tensor's contents.
#pragma once

#include "attention/problem/problem.hpp"
#include "pagewarp/attention.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

Problem make_problem(const AttentionArgs& args, Output output);

/// The type of the result for queries of this type.
constexpr DType out_dtype(DType q) { return q == DType::float8_e4m3 ? DType::bfloat16 : q; }

}  // namespace pagewarp
