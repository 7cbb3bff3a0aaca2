// A grouped product by FP8 or 4-bit weights: one of the expert layer's two products alone, for
// callers who dispatch their tokens themselves. docs/grouped-mm.md has the contract.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pagewarp/export.h"
#include "pagewarp/grouped_mm.hpp"
#include "pagewarp/moe.hpp"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"

namespace pagewarp {

/// out = activation(a * transposed(b[g]) + bias[g]) on the rows of each group g.
///
/// The rows of `a` and `out` are contiguous, with addresses and strides that are multiples of 16
/// bytes. Later releases add members at the end only.
struct PackedMmArgs {
  Tensor a{};            ///< bfloat16 [M, K].
  Experts b{};           ///< [G, N, K], in any format but `plain`.
  int32_t features = 0;  ///< N, which packed data need not show.
  /// bfloat16 [M, N], or [M, N / 2] under an activation. Rows past the last offset are written as
  /// 0.
  Tensor out{};
  Tensor offs{};  ///< int32 [G]: where each group's rows end.
  Tensor bias{};  ///< Optional [G, N], bfloat16 or float32, in the order of the checkpoint's rows.
  /// `swiglu_interleaved` if `b` is interleaved, and otherwise one of the other two.
  Activation activation = Activation::none;
  int32_t sm_margin = 0;  ///< SMs to leave free for other kernels.
  bool validate = false;  ///< Synchronise, and refuse a bad offset by name.
};

/// The workspace that `grouped_mm_packed` needs. It depends on shapes and options, and is 0 on the
/// CPU. `args.out` may be absent.
PAGEWARP_EXPORT size_t grouped_mm_packed_workspace_bytes(const PackedMmArgs& args);

/// Runs on the CPU, or enqueues on `stream` (a `cudaStream_t`) without allocating or synchronising.
/// Throws `std::invalid_argument` for a call that it refuses, before anything is written, and
/// `std::runtime_error` when CUDA fails.
PAGEWARP_EXPORT void grouped_mm_packed(const PackedMmArgs& args, Workspace workspace = {},
                                       void* stream = nullptr);

}  // namespace pagewarp
