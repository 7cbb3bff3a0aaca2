// The launches of the forward pass.
//
//   streaming             first product, second product, combine
//   tiled       routing,  first product, second product, combine
#include "moe/sm90/moe.hpp"

#include "moe/sm90/choice.hpp"
#include "moe/sm90/launch.hpp"

namespace pagewarp::experts {
namespace {

struct Scratch {
  Scratch(WorkspaceCutter& cutter, const Problem& problem)
      : routing(take_routing(cutter, problem.choices.experts, problem.routes())) {
    const bool is_fp8 = quantises_tokens(problem.format, regime_for(problem));
    tokens = is_fp8 ? take_activations(cutter, problem.tokens, problem.hidden(), true)
                    : Activations{problem.x};
    inner = take_activations(cutter, problem.routes(), problem.inner(), is_fp8);
    results = take_activations(cutter, problem.routes(), problem.hidden());
  }

  Routing routing;
  Activations tokens;  ///< `x` itself, unless it is quantised.
  Activations inner;
  Activations results;
};

void launch_layer(const Problem& problem, const Scratch& scratch, const Site& site) {
  const auto product = [&](const Matrices& weights, const Activations& in, const Rows& halves,
                           const Activations& gated) {
    return Product{.dtype = problem.dtype,
                   .format = problem.format,
                   .experts = problem.choices.experts,
                   .routes = problem.routes(),
                   .weights = weights,
                   .in = in,
                   .halves = halves,
                   .gated = gated,
                   .gate = problem.gate};
  };
  const Product up = product(problem.gate_up, scratch.tokens, problem.preactivation, scratch.inner);
  const Product down = product(problem.down, scratch.inner, scratch.results, {});
  const Routing& routing = scratch.routing;

  const bool streams = regime_for(problem) == Regime::streaming;
  if (streams) {
    streaming::Routes routes{.choices = problem.choices,
                             .tokens = problem.tokens,
                             .per_row = problem.top_k,
                             .are_ready = false,
                             .may_split = !problem.batch_invariant};
    streaming::launch(up, routes, site);
    routes.per_row = 1;
    routes.are_ready = true;
    streaming::launch(down, routes, site);
  } else {
    launch_routing(problem, routing, scratch.tokens, site);
    tiled::launch(up, {routing.offsets, routing.token_at, &routing.counters[0]}, site);
    tiled::launch(down, {routing.offsets, nullptr, &routing.counters[1]}, site);
  }
  launch_combine(problem, scratch.results, streams ? nullptr : routing.place_of, site);
}

}  // namespace
}  // namespace pagewarp::experts

namespace pagewarp::gpu {

size_t moe_workspace_bytes(const experts::Problem& problem) {
  return bytes_for<experts::Scratch>(problem);
}

void moe(const experts::Problem& problem, const Launch& launch) {
  const auto site = experts::Site::of(launch);
  const CurrentDevice current(launch.device);
  WorkspaceCutter cutter(launch.workspace);
  experts::launch_layer(problem, {cutter, problem}, site);
}

}  // namespace pagewarp::gpu
