#include "attention/sm90/backward.hpp"

#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/common/narrowest_shape.hpp"
#include "attention/sm90/short/launch.hpp"
#include "attention/sm90/short/shapes.hpp"
#include "runtime/cuda.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::gpu {
namespace {

static_assert(bwd::kShapes.back().head_dim == kMaxBackwardHeadDim &&
              bwd::kShapes.back().value_dim == kMaxBackwardHeadDim);

BackwardTiling choose_tiling(const Problem& problem, const bwd::Shape& shape,
                             const Hardware& hardware, int margin) {
  if (hardware.sms - margin < shape.cluster_size()) {
    refuse("sm_margin is ", margin, "; at widths over 128 the backward pass needs ",
           shape.cluster_size(), " of the GPU's ", hardware.sms, " SMs");
  }
  // A sum reaches L2, and its count the next block, in under this many steps. Unordered sums wait
  // for nothing, yet they too are faster for trailing.
  constexpr int kLag = 2;
  const int row_bytes = 2 * (shape.head_dim + shape.value_dim) + 4 * shape.key_columns();
  return {.keys = bwd::kBlockKeys,
          .queries = shape.tile_queries,
          .workers = (hardware.sms - margin) / shape.cluster_size(),
          .cached_queries = hardware.common_l2_bytes() / row_bytes,
          .lag = kLag,
          .run_tiles = shape.run_tiles(problem),
          .wraps = shape.calls != bwd::Serves::flex,
          .cuts_queries = shape.may_cut_queries(problem)};
}

}  // namespace

size_t backward_workspace_bytes(const Problem& problem) {
  return bwd::Scratch{}.place(nullptr, problem,
                              bwd::kShapes.at(narrowest_shape(bwd::kShapes, problem)));
}

void backward(const BackwardProblem& problem, const Launch& launch) {
  const Hardware hardware = hardware_for(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);

  const int index = narrowest_shape(bwd::kShapes, problem);
  const bwd::Shape& shape = bwd::kShapes.at(index);
  bwd::Call call{.problem = problem,
                 .logits = LogitMap::of(problem.scale, problem.softcap),
                 .shape = index,
                 .tiling = choose_tiling(problem, shape, hardware, launch.sm_margin),
                 .scratch = {},
                 .first_column = 0};
  call.scratch.place(launch.workspace, problem, shape);

  if (short_seq::serves(problem, hardware.sms, launch.sm_margin) &&
      short_seq::suits_backward(problem)) {
    bwd::launch_prepare(call, stream);
    short_seq::launch_backward(call, stream);
    bwd::launch_finish(call, bwd::QuerySums::none, stream);
    return;
  }

  bwd::launch_visits(call, stream);
  for (; call.first_column < shape.head_dim; call.first_column += bwd::kPassColumns) {
    bwd::launch_prepare(call, stream);
    if (problem.q.has_rows() && problem.k.has_rows()) {
      (problem.dtype == DType::bfloat16 ? bwd::launch_bfloat16 : bwd::launch_float16)(call, stream);
    }
  }
  bwd::launch_finish(call, bwd::QuerySums::in_scratch, stream);
}

}  // namespace pagewarp::gpu
