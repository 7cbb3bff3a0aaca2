// The CPU runs the GPU's schedule, with a job in the place of each cluster. Threads take the
// stream-K ranges and then the tile queue's work ids from one counter, and merge last.
#include "attention/cpu/forward.hpp"

#include <omp.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "attention/cpu/attention_tile.hpp"
#include "attention/cpu/key_range.hpp"
#include "attention/cpu/output.hpp"
#include "attention/cpu/plan.hpp"
#include "runtime/cpu/crew.hpp"

namespace pagewarp::cpu {
namespace {

// With no cached keys, each section is one KV head: a core's own cache seldom holds more.
constexpr Tiling kTiling{.rows = kTileRows, .keys = kBlockKeys};

constexpr int kMaxClusters = 64;
/// A split reads its queries again and leaves states to merge, which fewer blocks would not repay.
constexpr int kMinClusterBlocks = 8;

/// The clusters decide where keys are split, and so the bits. Their number follows the work, never
/// the threads.
Plan make_plan(const Problem& pass) {
  const Schedule widest = make_schedule(pass, kTiling, kMaxClusters);
  const int64_t blocks = survey_batch(pass, widest).cost(widest);
  const auto clusters =
      static_cast<int>(std::clamp<int64_t>(blocks / kMinClusterBlocks, 1, kMaxClusters));
  return {pass, make_schedule(pass, kTiling, clusters)};
}

void run_pass(Plan& plan, const States& states, InstructionSet set) {
  Crew<TileStorage> crew(plan.stream_k_clusters() + plan.work_ids());

#pragma omp parallel num_threads(crew.threads())
  {
    run_with(set, [&]<class Machine>(Machine) {
      AttentionTile<Machine> tile(plan.problem(), states, crew.storage());
      const auto run = [&](const WorkItem& item) {
        const Segments& segments = plan.schedule().segments;
        Range blocks = segments.front_of(item.blocks);
        tile.begin(item);
        for (; blocks.end < item.blocks.end;
             blocks = segments.front_of({blocks.end, item.blocks.end})) {
          tile.set_aside(KeyRange(plan.problem(), item, blocks));
        }
        tile.finish(KeyRange(plan.problem(), item, blocks));
      };
      crew.take_jobs([&](int64_t job) {
        if (job < plan.stream_k_clusters()) {
          plan.walk_range(static_cast<int>(job), 0, run);
        } else {
          run(plan.item_at(job - plan.stream_k_clusters(), 0));
        }
      });
    });
#pragma omp barrier
#pragma omp for schedule(static, 1) nowait
    for (const Merge& merge : plan.merges()) run_merge(plan.problem(), states, merge);
  }
}

}  // namespace

void forward(const Problem& problem, InstructionSet set) {
  std::vector<Plan> passes;
  for_each_pass(problem, kTiling.keys,
                [&](const Problem& pass) { passes.push_back(make_plan(pass)); });

  const int stride = passes.front().schedule().state_floats;
  const size_t count = std::max(passes.front().states(), passes.back().states());
  const auto floats = std::make_unique_for_overwrite<float[]>(count * stride);
  const States states{.data = floats.get(), .stride = stride, .width = problem.v.width};
  for (Plan& pass : passes) run_pass(pass, states, set);
}

std::string describe_forward(InstructionSet set) {
  return std::string("CPU tiles of ") + std::to_string(kTiling.rows) + " x " +
         std::to_string(kTiling.keys) + ", " + instruction_set_name(set) + ", " +
         std::to_string(omp_get_max_threads()) + " threads";
}

}  // namespace pagewarp::cpu
