#include "attention/sm90/backward.hpp"

#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/narrowest_shape.hpp"
#include "runtime/cuda.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::gpu {
namespace {

int shape_index(const Problem& problem) {
  const bwd::Shape& widest = bwd::kShapes.back();
  if (!widest.serves(problem)) {
    const bool of_keys = problem.k.width > widest.head_dim;
    refuse(of_keys ? "k" : "v", " has head dimension ", (of_keys ? problem.k : problem.v).width,
           ", which has no backward pass on a GPU; expected at most ", widest.head_dim);
  }
  return narrowest_shape(bwd::kShapes, problem);
}

BackwardTiling choose_tiling(const Problem& problem, const bwd::Shape& shape,
                             const Hardware& hardware, int margin) {
  if (hardware.sms - margin < shape.cluster_size()) {
    refuse("sm_margin is ", margin, "; at widths over 128 the backward pass needs ",
           shape.cluster_size(), " of the GPU's ", hardware.sms, " SMs");
  }
  // A sum reaches L2, and its count the next block, in under this many steps. Unordered sums gain
  // from it too, up to 5% under a causal mask.
  constexpr int kLag = 3;
  const int row_bytes = 2 * (shape.head_dim + shape.value_dim) + 4 * shape.head_dim;
  return {.keys = bwd::kBlockKeys,
          .queries = shape.tile_queries,
          .workers = (hardware.sms - margin) / shape.cluster_size(),
          .cached_queries = hardware.common_l2_bytes() / row_bytes,
          .lag = kLag,
          .run_tiles = shape.run_tiles(problem)};
}

}  // namespace

size_t backward_workspace_bytes(const Problem& problem) {
  return bwd::Scratch{}.place(nullptr, problem, bwd::kShapes.at(shape_index(problem)));
}

void backward(const BackwardProblem& problem, const Launch& launch) {
  if (problem.is_flex()) refuse("mask, alibi_slopes or dropout is given; expected none on a GPU");
  const Hardware hardware = hardware_for(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);

  const int index = shape_index(problem);
  const bwd::Shape& shape = bwd::kShapes.at(index);
  bwd::Call call{.problem = problem,
                 .logits = LogitMap::of(problem.scale, problem.softcap),
                 .shape = index,
                 .tiling = choose_tiling(problem, shape, hardware, launch.sm_margin),
                 .scratch = {}};
  call.scratch.place(launch.workspace, problem, shape);

  bwd::launch_prepare(call, stream);
  if (problem.q.has_rows() && problem.k.has_rows()) {
    (problem.dtype == DType::bfloat16 ? bwd::launch_bfloat16 : bwd::launch_float16)(call, stream);
  }
  bwd::launch_finish(call, stream);
}

}  // namespace pagewarp::gpu
