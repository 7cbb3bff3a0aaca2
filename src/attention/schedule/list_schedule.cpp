#include "attention/schedule/list_schedule.hpp"

#include <algorithm>

namespace pagewarp {
namespace {

/// A merge folds a row's splits one after another, so beyond this it costs what they save.
constexpr int kMaxSplits = 32;

int count_tiles(const Problem& problem, const ListTiling& tiling) {
  return ceil_div(static_cast<int>(problem.q.tokens()), tiling.tokens) * problem.k.heads *
         ceil_div(problem.group.value(), tiling.rows);
}

int split_states(const Problem& problem, const ListTiling& tiling) {
  return std::min(problem.group.value() * tiling.tokens, tiling.rows);
}

/// How many CTAs should share the last wave's `tiles`. Costs count blocks.
int choose_sharers(const Problem& problem, const ListTiling& tiling, int tiles) {
  if (problem.batch_invariant || tiles == 0) return tiles;
  // Loading the queries again, and the states' trip through L2, which grows with their rows.
  constexpr int kRowsPerBlock = 16;
  const int split_cost = 2 + split_states(problem, tiling) / kRowsPerBlock;

  const int splits = std::clamp(std::min(tiling.ctas / tiles, tiling.blocks), 1, kMaxSplits);
  const int even_cost = ceil_div(tiling.blocks, splits) + split_cost;
  // With every CTA at work, most have parts of two tiles.
  const int stream_k_cost = ceil_div(tiling.blocks * tiles, tiling.ctas) + 2 * split_cost;
  if (splits < kMaxSplits && stream_k_cost < std::min(even_cost, tiling.blocks)) return tiling.ctas;
  return even_cost < tiling.blocks ? tiles * splits : tiles;
}

}  // namespace

ListSchedule make_list_schedule(const Problem& problem, const ListTiling& tiling) {
  const int tiles = count_tiles(problem, tiling);
  const int last_wave = tiles % tiling.ctas;
  const int sharers = choose_sharers(problem, tiling, last_wave);
  const int shared_tiles = sharers > last_wave ? last_wave : 0;
  return {.tile_rows = tiling.rows,
          .tile_tokens = tiling.tokens,
          .row_tiles = Divisor(ceil_div(problem.group.value(), tiling.rows)),
          .kv_heads = Divisor(problem.k.heads),
          .page_tokens = Divisor(problem.q.page_size),
          .ctas = tiles < tiling.ctas ? sharers : tiling.ctas,
          .whole_tiles = tiles - shared_tiles,
          .shared_tiles = shared_tiles,
          .sharers = Divisor(shared_tiles > 0 ? sharers : 1),
          .split_states = split_states(problem, tiling)};
}

int most_list_states(const Problem& problem, const ListTiling& tiling) {
  if (problem.batch_invariant) return 0;
  const int shared_tiles = std::min(count_tiles(problem, tiling), tiling.ctas);
  return (tiling.ctas + shared_tiles) * split_states(problem, tiling);
}

}  // namespace pagewarp
