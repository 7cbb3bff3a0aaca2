// The launches of a grouped product by packed weights: the layer's own, for rows that come sorted.
#include "moe/sm90/choice.hpp"
#include "moe/sm90/launch.hpp"
#include "moe/sm90/moe.hpp"

namespace pagewarp::experts {
namespace {

struct ProductScratch {
  ProductScratch(WorkspaceCutter& cutter, const ProductProblem& problem)
      : routing(take_routing(cutter, problem.experts, /*routes=*/0)), rows{problem.x} {
    const Regime regime = regime_for(problem.rows, problem.experts);
    if (regime == Regime::streaming) cutter.take(ids, problem.rows);
    if (quantises_tokens(problem.format, regime)) {
      rows = take_activations(cutter, problem.rows, problem.weights.depth, true);
    }
  }

  Routing routing;
  Activations rows;    ///< `x` itself, unless it is quantised.
  int* ids = nullptr;  ///< Of the streaming regime.
};

void launch_product(const ProductProblem& problem, const ProductScratch& scratch,
                    const Site& site) {
  launch_dispatched(problem, scratch.routing, scratch.ids, scratch.rows, site);
  const Product product{.dtype = DType::bfloat16,
                        .format = problem.format,
                        .experts = problem.experts,
                        .routes = problem.rows,
                        .weights = problem.weights,
                        .in = scratch.rows,
                        .halves = problem.is_gated ? Rows{} : problem.out,
                        .gated = {problem.is_gated ? problem.out : Rows{}},
                        .gate = problem.gate};
  if (scratch.ids == nullptr) {
    tiled::launch(product, {scratch.routing.offsets, nullptr, scratch.routing.counters}, site);
    return;
  }
  streaming::launch(
      product,
      {.choices = {.ids = scratch.ids, .known = problem.experts, .experts = problem.experts},
       .tokens = problem.rows,
       .per_row = 1,
       .are_ready = false,
       .may_split = true},
      site);
}

}  // namespace
}  // namespace pagewarp::experts

namespace pagewarp::gpu {

size_t packed_product_workspace_bytes(const experts::ProductProblem& problem) {
  return bytes_for<experts::ProductScratch>(problem);
}

void packed_product(const experts::ProductProblem& problem, const Launch& launch) {
  const auto site = experts::Site::of(launch);
  const CurrentDevice current(launch.device);
  WorkspaceCutter cutter(launch.workspace);
  experts::launch_product(problem, {cutter, problem}, site);
}

}  // namespace pagewarp::gpu
