#include "indexer/sm90/select_keys.hpp"

#include <algorithm>

#include "indexer/sm90/launch.hpp"
#include "runtime/cuda.hpp"
#include "runtime/workspace_cutter.hpp"

namespace pagewarp::gpu {

size_t select_keys_workspace_bytes(const indexer::Problem& problem) {
  WorkspaceCutter cutter(nullptr);
  indexer::Grade* unused = nullptr;
  cutter.take(unused, indexer::Passes::of(problem).grades());
  return cutter.bytes();
}

void select_keys(const indexer::Problem& problem, const Launch& launch) {
  const Hardware hardware = hardware_for(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  const auto passes = indexer::Passes::of(problem);
  index::Pass pass{.problem = problem,
                   .first_token = 0,
                   .rows = 0,
                   .row_grades = passes.row_grades,
                   .grades = nullptr,
                   .sms = hardware.sms - launch.sm_margin,
                   .has_margin = launch.sm_margin > 0,
                   .is_scored = passes.row_grades > 0 && problem.codes.has_rows()};
  WorkspaceCutter(launch.workspace).take(pass.grades, passes.grades());

  for (; pass.first_token < problem.q.tokens(); pass.first_token += passes.rows) {
    pass.rows =
        static_cast<int>(std::min<int64_t>(passes.rows, problem.q.tokens() - pass.first_token));
    if (pass.is_scored) index::launch_scores(pass, stream);
    index::launch_top_k(pass, stream);
  }
}

}  // namespace pagewarp::gpu
