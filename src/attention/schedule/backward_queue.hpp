// The backward pass's tile queue, which decides the order of its work so that the queries stay in
// the cache and no wait can hang. An item is one block of keys against every tile of queries that
// sees it, for some of a KV head's query heads. Where keys are very few, it may have only a range
// of those tiles. Workers fetch work ids from one counter:
//
//   sequences     by falling cost class
//     sections    of chains. A chain is all the blocks for one KV head and one part of its work.
//       blocks    first keys first, since under a causal mask the most queries see them
//         chains
//
// Every item walks its tiles backwards. So the items of a chain follow each other through the same
// queries, which stay in the cache, and they reach a tile in the order of their blocks, which is
// the order in which a deterministic call adds to its gradient. Under a window they have different
// last tiles, so each starts in the middle, at a tile that its neighbours start at too, and wraps
// round.
//
// An item only ever waits for one with a lower work id: an earlier block of its chain, or the same
// block for an earlier part. That id has been fetched, so its worker is running.
#pragma once

#include <cstdint>

#include "attention/problem/sequence.hpp"
#include "attention/schedule/tile_queue.hpp"

namespace pagewarp {

/// A step is one block against one tile, for one head.
struct BackwardTiling {
  int keys;     ///< In a block. A sequence's blocks start at its first live key.
  int queries;  ///< In a tile.
  int workers;
  int cached_queries;  ///< Rows that stay in the cache together, with their gradients.
  /// The fewest steps by which an item can trail the one before it in its chain, and not wait.
  int lag;
  int run_tiles;      ///< The most that one sum may take (runtime/long_runs.hpp).
  bool wraps = true;  ///< Whether an item may start in the middle of its tiles.
  /// Whether a head's tiles may go to several items. Every query must then see every key, so that
  /// all of a chain's items have the same tiles.
  bool cuts_queries = false;
};

/// What a block of keys does at a tile of queries, under a custom mask.
class Visit {
 public:
  /// Nothing at all.
  Visit() = default;
  PAGEWARP_HOST_DEVICE Visit(int rank, bool is_full) : code_(2 * rank + (is_full ? 3 : 2)) {}

  PAGEWARP_HOST_DEVICE bool happens() const { return code_ != 0; }
  /// How many blocks before this one add to the tile's gradient.
  PAGEWARP_HOST_DEVICE int rank() const { return (code_ >> 1) - 1; }
  /// Whether every query sees every key.
  PAGEWARP_HOST_DEVICE bool is_full() const { return (code_ & 1) != 0; }

 private:
  int code_ = 0;
};

struct BackwardItem {
  Sequence sequence;
  int kv_head;
  Range heads;  ///< Query heads.
  int part;     ///< The items before this one that add to the same keys' gradients.
  bool is_last_part;
  int first_key;
  Range tiles;  ///< Never empty for real work.
  int first_tile;
  int run_tiles;  ///< From the first on. An item with too many is worked as several runs.
  bool is_first_run;
  bool is_last_run;
  Range unmasked_tiles;  ///< Those in which every query sees every key of the block.
  const Visit* visits;   ///< By tile, under a custom mask. Null for none.

  PAGEWARP_HOST_DEVICE bool is_work() const { return !tiles.empty(); }
  PAGEWARP_HOST_DEVICE int steps() const { return run_tiles * heads.size(); }
  PAGEWARP_HOST_DEVICE bool opens_key_sums() const { return part == 0 && is_first_run; }
  PAGEWARP_HOST_DEVICE bool closes_key_sums() const { return is_last_part && is_last_run; }

  /// Of an item as `backward_item_for_work_id` gave it.
  PAGEWARP_HOST_DEVICE void narrow_to_run(const BackwardTiling& tiling, int run) {
    const int done = run * tiling.run_tiles;
    first_tile -= done;
    if (first_tile < tiles.begin) first_tile += tiles.size();
    run_tiles = lesser(tiles.size() - done, tiling.run_tiles);
    is_first_run = run == 0;
    is_last_run = done + run_tiles == tiles.size();
  }

  /// The queries that see a row of the block.
  PAGEWARP_HOST_DEVICE Range viewers(const Problem& problem, int row) const {
    const int key = first_key + row;
    return problem.mask.viewers(key, key < sequence.keys ? sequence.queries.length : 0,
                                sequence.keys);
  }

  /// How many blocks before this one add to the gradient of the tile that starts at `query`.
  PAGEWARP_HOST_DEVICE int rank_at(const Problem& problem, int block_keys, int query) const {
    const int first_seen =
        problem.mask.visible(query, sequence.queries.length, sequence.keys).begin;
    return ceil_div(greater(first_key - first_seen, 0), block_keys);
  }
};

/// The tiles that see some of the block from `first_key` on.
PAGEWARP_HOST_DEVICE Range tiles_seeing(const Problem& problem, const BackwardTiling& tiling,
                                        const Sequence& sequence, int first_key) {
  const auto viewers = [&](int key) {
    return problem.mask.viewers(key, sequence.queries.length, sequence.keys);
  };
  const int last_key = lesser(first_key + tiling.keys, sequence.keys) - 1;
  return {viewers(first_key).begin / tiling.queries,
          ceil_div(viewers(last_key).end, tiling.queries)};
}

/// The size of a sequence's work.
struct BackwardLoad {
  int blocks;
  int mean_tiles;  ///< Of a block, roughly.
  int most_tiles;

  PAGEWARP_HOST_DEVICE static BackwardLoad of(const Problem& problem, const BackwardTiling& tiling,
                                              const Sequence& sequence) {
    const Range live = sequence.live_keys(problem);
    if (live.empty()) return {0, 0, 0};
    const int blocks = ceil_div(live.size(), tiling.keys);
    const int middle =
        tiles_seeing(problem, tiling, sequence, live.begin + blocks / 2 * tiling.keys).size();
    return {blocks, middle,
            greater(middle, tiles_seeing(problem, tiling, sequence, live.begin).size())};
  }

  PAGEWARP_HOST_DEVICE int64_t steps(const Problem& problem) const {
    return int64_t{blocks} * mean_tiles * problem.q.heads;
  }
};

/// A group is cut into parts where one item for all of it would be long: the finish would be
/// uneven, and a chain's items would start too far apart to share the cache. Each cut costs a few
/// steps, to carry the keys' gradients through memory. If single heads still leave workers idle,
/// each is cut into ranges of queries.
PAGEWARP_HOST_DEVICE Candidate backward_candidate(const Problem& problem,
                                                  const BackwardTiling& tiling,
                                                  const Sequence& sequence, int64_t batch_steps) {
  constexpr int kLeastSteps = 32;
  constexpr int kMostSteps = 256;
  constexpr int kMostParts = 16;  // They hand the gradients on one after another.
  const BackwardLoad load = BackwardLoad::of(problem, tiling, sequence);
  if (load.blocks == 0) return {sequence, 0, 1, {0, 0, 0}};

  // Over half a worker's share: on 132 workers, a power of two gives each just under two items.
  const int64_t share = batch_steps / tiling.workers;
  const int64_t fair = share * 2 / 3;
  const int limit = fair < kMostSteps ? greater(static_cast<int>(fair), kLeastSteps) : kMostSteps;
  // The heads of an item visit the same tiles.
  const int most_heads = problem.custom.differs_by_head() ? 1 : problem.group.value();
  const int heads = lesser(
      greater(limit / load.most_tiles, ceil_div(problem.group.value(), kMostParts)), most_heads);
  int ranges = 1;
  if (tiling.cuts_queries && heads == 1 && share < load.most_tiles) {
    const int least = greater(static_cast<int>(share), kLeastSteps);
    ranges = greater(lesser(load.most_tiles / least, kMostParts / problem.group.value()), 1);
  }
  const int parts = ceil_div(problem.group.value(), heads) * ranges;
  return {sequence,
          Candidate::class_of(load.most_tiles / ranges * heads),
          parts,
          {1, 0, int64_t{load.blocks} * problem.k.heads * parts}};
}

/// How many chains to interleave, so that an item trails the one before it by the lag. Work ids are
/// fetched a mean item's steps over the workers apart. Long items, which need few chains, gain from
/// one step more. Short ones would then trail by so much that the queries leave the cache.
PAGEWARP_HOST_DEVICE int chains_for_lag(const BackwardTiling& tiling, int mean_steps, int ranges) {
  constexpr int kFewChains = 4;
  const auto chains = [&](int lag) { return ceil_div(lag * tiling.workers * ranges, mean_steps); };
  return clamped(kFewChains, chains(tiling.lag), chains(tiling.lag + 1));
}

/// `entry` is the first whose `end_work_id` is past `work_id`.
PAGEWARP_HOST_DEVICE BackwardItem backward_item_for_work_id(const Problem& problem,
                                                            const BackwardTiling& tiling,
                                                            const PlanEntry& entry,
                                                            int64_t work_id) {
  const Sequence& sequence = entry.sequence;
  const BackwardLoad load = BackwardLoad::of(problem, tiling, sequence);
  const int group = problem.group.value();
  const int parts = entry.splits;
  const int heads = ceil_div(group, parts);
  const int ranges = greater(problem.group.quotient(parts), 1);

  const int for_lag = chains_for_lag(tiling, load.mean_tiles * heads, ranges);
  const int for_cache = tiling.cached_queries * ranges / (sequence.queries.length * heads);
  const int chains = problem.k.heads * parts;
  const int section = clamped(greater(for_lag, for_cache), 1, chains);

  // Counting back from the end puts the one narrow section first and a full one last.
  const auto from_end = static_cast<int>(entry.end_work_id - 1 - work_id);
  const int later_chains = from_end / (section * load.blocks) * section;
  const int width = lesser(section, chains - later_chains);
  const int in_section = from_end - later_chains * load.blocks;
  const int chain = chains - 1 - later_chains - in_section % width;
  const int block = load.blocks - 1 - in_section / width;

  BackwardItem item{};
  item.sequence = sequence;
  item.part = chain / problem.k.heads;
  item.is_last_part = item.part == parts - 1;
  item.kv_head = chain - item.part * problem.k.heads;
  const int first_head = item.part / ranges * heads;
  item.heads = {item.kv_head * group + first_head,
                item.kv_head * group + lesser(first_head + heads, group)};
  item.first_key = sequence.live_keys(problem).begin + block * tiling.keys;

  item.tiles = tiles_seeing(problem, tiling, sequence, item.first_key);
  if (ranges > 1) {
    const int range = item.part % ranges;
    item.tiles = {item.tiles.end * range / ranges, item.tiles.end * (range + 1) / ranges};
  }
  item.first_tile = item.tiles.end - 1;
  if (problem.mask.left != Mask::kUnbounded && tiling.wraps) {
    const int later_tiles = ceil_div(sequence.queries.length, tiling.queries) - item.tiles.end;
    const int back = (load.most_tiles - later_tiles % load.most_tiles) % load.most_tiles;
    if (back < item.tiles.size()) item.first_tile -= back;
  }
  // No query sees a row past the keys, so a short block is masked throughout.
  const Range last = item.viewers(problem, tiling.keys - 1);
  if (!last.empty()) {
    item.unmasked_tiles = {ceil_div(last.begin, tiling.queries),
                           item.viewers(problem, 0).end / tiling.queries};
  }
  return item;
}

}  // namespace pagewarp
