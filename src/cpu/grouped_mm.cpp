// Threads take the tiles of all groups from one counter.
#include "cpu/grouped_mm.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/grouped_tile.hpp"

namespace pagewarp::cpu {
namespace {

/// The number of each group's first tile, and then the number of tiles.
std::vector<int64_t> first_tiles(const gemm::Problem& problem) {
  std::vector<int64_t> firsts(problem.group_count() + 1);
  for (int group = 0; group < problem.group_count(); ++group) {
    firsts[group + 1] = firsts[group] + tile_count(problem.extents(group));
  }
  return firsts;
}

}  // namespace

void grouped_mm(const gemm::Problem& problem, InstructionSet set) {
  // All that can throw comes before the parallel region, which no exception may leave.
  const std::vector<int64_t> firsts = first_tiles(problem);
  const int64_t tiles = firsts.back();
  const auto threads = static_cast<int>(std::clamp<int64_t>(tiles, 1, omp_get_max_threads()));
  const auto storage = std::make_unique_for_overwrite<GroupedStorage[]>(threads);
  std::atomic<int64_t> next_tile = 0;

#pragma omp parallel num_threads(threads)
  run_with(set, [&]<class Machine>(Machine) {
    GroupedTile<Machine> tile(problem, storage[omp_get_thread_num()]);
    int group = 0;
    for (int64_t number = next_tile++; number < tiles; number = next_tile++) {
      while (firsts[group + 1] <= number) ++group;
      tile.run(group, number - firsts[group]);
    }
  });
}

}  // namespace pagewarp::cpu
