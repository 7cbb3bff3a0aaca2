// The launches of the backward pass, in SonicMoE's order of operations (Guo et al., 2025). With s a
// route's weight, A the inner activation and dY its token's gradient:
//
//   dA' = dY down          and in its epilogue  ds = dA' . A,  dPre = gate'(s dA'),  A' = s A
//   d_down = dY^T A'       dx = the sum of dPre gate_up over the choices       d_gate_up = dPre^T x
//
// So the forward pass need keep nothing as wide as H for a route, and no product is repeated. The
// sort is stable, and gives the places that the forward pass had.
#include <algorithm>
#include <cstdint>

#include "moe/sm90/launch.hpp"
#include "moe/sm90/moe.hpp"

namespace pagewarp::experts {
namespace {

/// `d_gate_up`'s memory, if it has so many bytes without a gap, or else null.
char* borrow_last_gradient(const BackwardProblem& backward, int64_t bytes) {
  const Problem& problem = backward.forward;
  const MatrixGradients& gradient = backward.d_gate_up;
  const int64_t row_bytes = int64_t{2} * problem.hidden();
  const int64_t matrix_bytes = row_bytes * 2 * problem.inner();
  const bool is_dense = gradient.row_stride == row_bytes && gradient.expert_stride == matrix_bytes;
  return is_dense && problem.choices.experts * matrix_bytes >= bytes ? gradient.data : nullptr;
}

struct BackwardScratch {
  BackwardScratch(WorkspaceCutter& cutter, const BackwardProblem& backward) {
    const Problem& problem = backward.forward;
    const int64_t routes = problem.routes();
    routing = take_routing(cutter, problem.choices.experts, problem.routes());
    cutter.take(routing.weight_at, routes);

    // A' and then the routes' dx take turns in one array, and both are done with before the last
    // product. So the array may lie where that will write.
    const int64_t inner_bytes = int64_t{2} * problem.inner();
    const int64_t hidden_bytes = backward.d_x.data != nullptr ? int64_t{2} * problem.hidden() : 0;
    const int64_t bytes = routes * std::max(inner_bytes, hidden_bytes);
    char* passing = borrow_last_gradient(backward, bytes);
    if (passing == nullptr) cutter.take(passing, bytes);
    d_rows = {passing, hidden_bytes};

    gate = {.preactivation = problem.preactivation,
            .weight_at = routing.weight_at,
            .d_preactivation = take_activations(cutter, routes, 2 * problem.inner()),
            .weighted_inner = {passing, inner_bytes},
            .parts = ceil_div(problem.inner(), tiled::kPartFeatures)};
    cutter.take(gate.d_weight_parts, routes * gate.parts);
  }

  Routing routing;
  tiled::GateBackward gate;
  Rows d_rows;  ///< Each place's share of its token's gradient.
};

/// A matrix of the shape of `weights`, in other memory.
Matrices shaped_as(const Matrices& weights, const MatrixGradients& memory) {
  return {.data = memory.data,
          .expert_stride = memory.expert_stride,
          .row_stride = memory.row_stride,
          .half_rows = weights.half_rows,
          .depth = weights.depth};
}

/// The same memory with the depth for its features, to be read by columns.
Matrices transposed(const Matrices& weights) {
  return {.data = weights.data,
          .expert_stride = weights.expert_stride,
          .row_stride = weights.row_stride,
          .half_rows = weights.depth / 2,
          .depth = 2 * weights.half_rows};
}

void launch_backward(const BackwardProblem& backward, const BackwardScratch& scratch,
                     const Site& site) {
  const Problem& problem = backward.forward;
  const Routing& routing = scratch.routing;
  const tiled::GateBackward& gate = scratch.gate;
  const auto product = [&](const Matrices& weights, Major major, const Rows& in, const Rows& out) {
    return Product{.dtype = problem.dtype,
                   .format = WeightFormat::plain,
                   .experts = problem.choices.experts,
                   .routes = problem.routes(),
                   .weights = weights,
                   .major = major,
                   .in = {in},
                   .halves = out,
                   .gate = problem.gate};
  };
  TileCounter* counter = routing.counters;
  const auto gathered = [&] { return tiled::Places{routing.offsets, routing.token_at, counter++}; };

  launch_routing(problem, routing, {}, site);
  tiled::launch_input_gradient(product(transposed(problem.down), Major::column, backward.d_out, {}),
                               gate, gathered(), site);
  if (backward.d_down.data != nullptr) {
    tiled::launch_weight_gradient(product(transposed(shaped_as(problem.down, backward.d_down)),
                                          Major::column, backward.d_out, gate.weighted_inner),
                                  gathered(), site);
  }
  if (backward.d_x.data != nullptr) {
    tiled::launch_input_gradient(
        product(transposed(problem.gate_up), Major::column, gate.d_preactivation, scratch.d_rows),
        {}, {routing.offsets, nullptr, counter++}, site);
    Problem plain_sum = problem;
    plain_sum.weights = {};
    plain_sum.out = backward.d_x;
    launch_combine(plain_sum, scratch.d_rows, routing.place_of, site);
  }
  if (backward.d_gate_up.data != nullptr) {
    tiled::launch_weight_gradient(product(shaped_as(problem.gate_up, backward.d_gate_up),
                                          Major::row, problem.x, gate.d_preactivation),
                                  gathered(), site);
  }
  launch_reductions(backward, routing, gate, site);
}

}  // namespace
}  // namespace pagewarp::experts

namespace pagewarp::gpu {

size_t moe_backward_workspace_bytes(const experts::BackwardProblem& problem) {
  return bytes_for<experts::BackwardScratch>(problem);
}

void moe_backward(const experts::BackwardProblem& problem, const Launch& launch) {
  const auto site = experts::Site::of(launch);
  const CurrentDevice current(launch.device);
  WorkspaceCutter cutter(launch.workspace);
  experts::launch_backward(problem, {cutter, problem}, site);
}

}  // namespace pagewarp::gpu
