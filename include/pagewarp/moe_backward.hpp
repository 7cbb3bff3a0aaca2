// The gradients of the expert layer (MoE). docs/moe.md has the contract.
#pragma once

#include <cstddef>

#include "pagewarp/moe.hpp"

namespace pagewarp {

/// The arguments of `moe_backward`. Every gradient is optional, and only those given are computed.
/// Each has the shape and type of its tensor, overlaps no other argument, and is written whole: it
/// is 0 for an expert without routes, and for the weight of an id that names no expert here.
///
/// Later releases add members at the end only, so designated initialisers keep compiling.
struct MoeBackwardArgs {
  /// The forward call, with the `preactivation` that it wrote. Its `out` is not read.
  MoeArgs forward{};
  Tensor grad_out{};  ///< Read: the gradient of `forward.out`, under the rules for `x`.

  Tensor grad_x{};             ///< With rows as `forward.out` has them.
  Tensor grad_gate_up{};       ///< With contiguous rows that are aligned to 16 bytes.
  Tensor grad_down{};          ///< Likewise.
  Tensor grad_weights{};       ///< Contiguous.
  Tensor grad_gate_up_bias{};  ///< Contiguous, and only with `forward.gate_up_bias`.
  Tensor grad_down_bias{};     ///< Contiguous, and only with `forward.down_bias`.
};

/// The workspace that `moe_backward` needs. It depends on shapes, options and which gradients are
/// given, and is 0 on the CPU.
PAGEWARP_EXPORT size_t moe_backward_workspace_bytes(const MoeBackwardArgs& args);

/// Runs, refuses and throws as `moe` does. The same inputs give the same bits.
PAGEWARP_EXPORT void moe_backward(const MoeBackwardArgs& args, Workspace workspace = {},
                                  void* stream = nullptr);

}  // namespace pagewarp
