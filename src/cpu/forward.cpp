// Threads draw tickets from one counter, as a GPU's thread blocks do.
#include "cpu/forward.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu/attention_tile.hpp"
#include "cpu/plan.hpp"

namespace pagewarp::cpu {
namespace {

// With no cached keys, each section is one KV head: a core's own cache seldom holds more.
constexpr Tiling kTiling{.rows = kTileRows, .keys = kBlockKeys, .team = 1, .cached_keys = 0};

}  // namespace

void forward(const Problem& problem, InstructionSet set) {
  // All that can throw comes before the parallel region, which no exception may leave.
  const Plan plan(problem, kTiling);
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(plan.tickets(), 1, omp_get_max_threads()));
  const auto storage = std::make_unique_for_overwrite<TileStorage[]>(threads);
  std::atomic<int64_t> next_ticket = 0;

#pragma omp parallel num_threads(threads)
  run_with(set, [&]<class Machine>(Machine) {
    AttentionTile<Machine> tile(problem, storage[omp_get_thread_num()]);
    for (int64_t ticket = next_ticket++; ticket < plan.tickets(); ticket = next_ticket++) {
      tile.run(plan.redeem(ticket));
    }
  });
}

std::string describe_forward(InstructionSet set) {
  return std::string("CPU tiles of ") + std::to_string(kTiling.rows) + " x " +
         std::to_string(kTiling.keys) + ", " + instruction_set_name(set) + ", " +
         std::to_string(omp_get_max_threads()) + " threads";
}

}  // namespace pagewarp::cpu
