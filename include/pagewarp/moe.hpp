// A whole layer of routed experts (MoE): from tokens and their top-k choices to the combined
// output. docs/moe.md has the formats and the contract.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"

namespace pagewarp {

/// How a stack of experts' matrices, [E, N, K], is stored.
enum class WeightFormat : int32_t {
  plain = 0,      ///< In the type of the tokens.
  fp8_block = 1,  ///< e4m3, with a float32 scale for each block of 128 x 128.
  mxfp4 = 2,      ///< e2m1, with a power of two for each 32 of K.
  int4 = 3,       ///< Codes less 8, with a bfloat16 scale for each 32 of K.
};

/// What joins the two halves of the first product. `g` and `u` are those halves, after any limit.
enum class Gating : int32_t {
  swiglu = 0,      ///< g * sigmoid(g) * u
  swiglu_oai = 1,  ///< g * sigmoid(1.702 g) * (u + 1), as in gpt-oss. Its default limit is 7.
  geglu = 2,       ///< gelu(g) * u, in GELU's tanh form.
};

/// One matrix for each expert.
struct Experts {
  WeightFormat format = WeightFormat::plain;  ///< Of `data`.
  /// [E, N, K] with K contiguous, or for a 4-bit format what `pack_experts` wrote.
  Tensor data{};
  Tensor scale{};  ///< For `fp8_block` alone: float32 [E, ceil(N / 128), ceil(K / 128)].
  /// The gates are the even rows of the checkpoint's matrix and bias, and not their first half.
  bool interleaved = false;
};

/// With e = ids[t, j], out[t] is the sum over j of
///
///     weights[t, j] * (down[e] * gating(gate_up[e] * x[t] + gate_up_bias[e]) + down_bias[e])
///
/// Later releases add members at the end only.
struct MoeArgs {
  /// [tokens, H]: bfloat16, or with plain weights also float16, or float32 on the CPU.
  Tensor x{};
  Tensor out{};       ///< As `x`, which it may be. Every row is written.
  Experts gate_up{};  ///< N is 2 I, and K is H.
  Experts down{};     ///< N is H, and K is I. In the format of `gate_up`.
  Tensor ids{};       ///< [tokens, k], int32 or int64. One that names no expert here adds nothing.
  Tensor weights{};   ///< [tokens, k], float32 or as `x`.
  Tensor gate_up_bias{};  ///< Optional [E, 2 I], float32 or as `x`.
  Tensor down_bias{};     ///< Optional [E, H], float32 or as `x`.
  /// Optional int32 [all experts], for expert parallelism: each id's index here, or -1.
  Tensor expert_map{};
  Gating activation = Gating::swiglu;  ///< Between the two products.
  std::optional<float> limit{};  ///< Clamps the gate from above, and the other half on both sides.
  bool batch_invariant = false;  ///< A token gets the same bits whatever else is in the batch.
  int32_t sm_margin = 0;         ///< SMs that the products leave free for other kernels.
  /// Optional and written, for `moe_backward`: contiguous [tokens * k, 2 I], as `x`. It takes plain
  /// weights that are not interleaved. The order of its rows is the back end's own, so it is good
  /// only with the same ids on the same kind of device. Some rows stay unwritten if an id names no
  /// expert here.
  Tensor preactivation{};
};

/// 4-bit weights as a checkpoint holds them. The lower index is in the lower nibble.
struct PackArgs {
  WeightFormat format = WeightFormat::mxfp4;  ///< That, or `int4`.
  Tensor data{};             ///< `mxfp4`: uint8 [E, N, K / 2]. `int4`: int32 [E, N, K / 8].
  Tensor scale{};            ///< [E, N, K / 32]: uint8 for `mxfp4`, and bfloat16 for `int4`.
  Tensor packed{};           ///< Written. `packed_layout` gives all of it but its address.
  bool interleaved = false;  ///< As in `Experts`, which must say the same.
};

/// The type, shape and strides of `args.packed`, which need not be set.
PAGEWARP_EXPORT Tensor packed_layout(const PackArgs& args);

/// Puts 4-bit weights in the order in which the kernels read them, once, at load time. That order
/// may change with each release, so do not store the result.
PAGEWARP_EXPORT void pack_experts(const PackArgs& args, void* stream = nullptr);

/// The workspace that `moe` needs. It depends on shapes and options, and is 0 on the CPU.
/// `args.out` may be absent.
PAGEWARP_EXPORT size_t moe_workspace_bytes(const MoeArgs& args);

/// Runs on the CPU, or enqueues on `stream` (a `cudaStream_t`) without allocating or synchronising.
/// Throws `std::invalid_argument` for a call that it refuses, before anything is written, and
/// `std::runtime_error` when CUDA fails.
PAGEWARP_EXPORT void moe(const MoeArgs& args, Workspace workspace = {}, void* stream = nullptr);

}  // namespace pagewarp
