// The launches that the expert layer's calls are made of. Each is a dependent launch (PDL).
#pragma once

#include <cuda_runtime.h>

#include "moe/problem/backward_problem.hpp"
#include "moe/problem/problem.hpp"
#include "moe/problem/product_problem.hpp"
#include "moe/sm90/scratch.hpp"
#include "pagewarp/major.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::experts {

/// Where a call's kernels run.
struct Site {
  int sms;  ///< That the products may use.
  bool has_margin;
  cudaStream_t stream;

  static Site of(const gpu::Launch& launch) {
    return {.sms = gpu::hardware_for(launch).sms - launch.sm_margin,
            .has_margin = launch.sm_margin > 0,
            .stream = static_cast<cudaStream_t>(launch.stream)};
  }
};

/// Rows of `in` times their experts' weights. Either result may be null.
struct Product {
  DType dtype;
  WeightFormat format;
  int experts;
  int routes;  ///< The rows of the results.
  Matrices weights;
  Major major = Major::row;  ///< Of the weights. Only the backward pass has them by columns.
  Activations in{};
  Rows halves{};        ///< The sums with their bias: all of one half, and then the other.
  Activations gated{};  ///< What the gate makes of the two halves.
  Gate gate{};
};

/// Sorts the routes by expert, and keeps their order within each. Quantises the tokens into
/// `quantised` if that has scales.
void launch_routing(const Problem& problem, const Routing& routing, const Activations& quantised,
                    const Site& site);

/// Stands in for the routing where the rows come sorted. Also zeroes the result past the last
/// expert's rows, and writes each row's expert to `ids` if that is not null.
void launch_dispatched(const ProductProblem& problem, const Routing& routing, int* ids,
                       const Activations& quantised, const Site& site);

/// Adds up each token's rows of `results` into `problem.out`, in the order of its choices, and by
/// `problem.weights` if there are any. With no `place_of`, the rows are in the order of the routes.
void launch_combine(const Problem& problem, const Rows& results, const int* place_of,
                    const Site& site);

namespace streaming {

/// The results have a row for each route, in their own order. Only the halves beside a gated result
/// go by places, as the backward pass reads them.
struct Routes {
  Choices choices;
  int tokens;
  int per_row;     ///< Routes that read each row of the input.
  bool are_ready;  ///< The launch before this one has waited for them.
  bool may_split;  ///< The depth may be split, which changes the order of the sums.
};

void launch(const Product& product, const Routes& routes, const Site& site);

}  // namespace streaming

namespace tiled {

/// The results have a row for each place.
struct Places {
  const int* offsets;
  const int* token_at;  ///< The input's row for each place. Null if those are in order.
  TileCounter* counter;
};

/// Takes a product's sums for the gradient of the inner activation, before the routing weights.
struct GateBackward {
  Rows preactivation{};
  const float* weight_at = nullptr;
  Rows d_preactivation{};
  Rows weighted_inner{};  ///< The activation times its routing weight, for `down`'s gradient.
  /// For each place, `parts` numbers whose sum is its routing weight's gradient, bar the bias.
  float* d_weight_parts = nullptr;
  int parts = 0;
};

/// Of the inner activation, under one of `GateBackward::d_weight_parts`.
inline constexpr int kPartFeatures = 128;

// One translation unit each.
void launch_plain(const Product& product, const Places& places, const Site& site);
void launch_fp8_block(const Product& product, const Places& places, const Site& site);
void launch_4_bits(const Product& product, const Places& places, const Site& site);

/// A product by weights that lie by columns. Without `product.halves`, `gate` takes its sums.
void launch_input_gradient(const Product& product, const GateBackward& gate, const Places& places,
                           const Site& site);

/// The product run the other way: `product.weights` is written, from `halves` and `in`.
void launch_weight_gradient(const Product& product, const Places& places, const Site& site);

inline void launch(const Product& product, const Places& places, const Site& site) {
  if (product.format == WeightFormat::plain) {
    launch_plain(product, places, site);
  } else if (product.format == WeightFormat::fp8_block) {
    launch_fp8_block(product, places, site);
  } else {
    launch_4_bits(product, places, site);
  }
}

}  // namespace tiled

/// The gradients of the routing weights and of the biases, as far as they are wanted.
void launch_reductions(const BackwardProblem& problem, const Routing& routing,
                       const tiled::GateBackward& gate, const Site& site);

}  // namespace pagewarp::experts
