// From a caller's arguments to the expert layer that the back ends read, refusing what the host can
// see to be wrong.
#pragma once

#include <cstdint>
#include <string>

#include "moe/problem/packing.hpp"
#include "moe/problem/problem.hpp"
#include "pagewarp/moe.hpp"
#include "runtime/argument.hpp"

namespace pagewarp::experts {

// What the layer's checks share with those of a product alone.

inline constexpr int kHalfRowStep = 16;  ///< The rows that one warp multiplies.

/// What refusals call one product's tensors and their axes.
struct ProductNames {
  const char* data;
  const char* scale;
  const char* bias;
  const char* axes;
  const char* bias_axes;
};

std::string format_text(WeightFormat format);

/// Returns `size`, which counts `things` of `tensor`.
int require_multiple(const Argument& tensor, int64_t size, const char* things, int step, int most);

/// Checks weights of [experts, rows, depth] in a known format, and their bias, against the tokens.
Matrices read_matrices(const ProductNames& names, const Experts& given, const Tensor& bias,
                       const Argument& x, int experts, int rows, int depth);

// The layer, and packing.

/// The result may have no tokens, and must then not reach a back end.
Problem make_problem(const MoeArgs& args);

/// The same, without a look at `args.out`.
Problem make_problem_without_out(const MoeArgs& args);

/// Refuses weights that have no backward pass.
void require_trainable(const MoeArgs& args);

Packing make_packing(const PackArgs& args);

/// Checks every argument but `packed`, and returns a view without memory that would do for it.
Tensor layout_of_packed(const PackArgs& args);

}  // namespace pagewarp::experts
