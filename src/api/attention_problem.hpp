// From the caller's arguments to a Problem, through every check that needs no tensor's contents.
#pragma once

#include <cstdint>

#include "api/argument.hpp"
#include "pagewarp/attention.hpp"
#include "plan/problem.hpp"
#include "runtime/launch.hpp"

namespace pagewarp {

/// A question about a call may come before its output is allocated.
enum class Output { required, optional };

Problem make_problem(const AttentionArgs& args, Output output);

gpu::Launch launch_of(const AttentionArgs& args, Workspace workspace = {}, void* stream = nullptr);

/// The type of the result for queries of this type.
constexpr DType out_dtype(DType q) { return q == DType::float8_e4m3 ? DType::bfloat16 : q; }

void require_tree_keys(int64_t tree_keys);

Mask make_mask(Window window, int64_t chunk);

/// Checks a tensor that has a float for each row of `q`, which has been checked.
LseTensor as_lse(const Argument& lse, const Argument& q);

/// The entries of an int32 tensor, of a shape already checked, on the device of `model`.
int32_t* index_data(const Argument& tensor, const Argument& model);

/// The same for a plan, with its shape.
int32_t* plan_data(const Tensor& plan, const Argument& model);

}  // namespace pagewarp
