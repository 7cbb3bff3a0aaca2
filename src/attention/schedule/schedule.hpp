// How a call's work is divided among clusters, so that all finish together whatever the lengths
// are. A cluster is one CTA or two on a GPU, and a job for one thread on the CPU. A sequence takes
// one of two routes:
//
//   stream-K (stream_k.hpp)      if its queries fit one tile. Each key is then read once, and
//                                memory is the limit. The blocks of all such sequences are laid end
//                                to end, and each cluster takes an equal range.
//   tile queue (tile_queue.hpp)  otherwise. Many tiles read the same keys, and arithmetic is the
//                                limit. A dynamic tile scheduler hands the tiles out, in an order
//                                that suits the cache.
//
// In a mixed batch some clusters run stream-K while the others work through the queue, so that
// memory and the tensor cores are busy at the same time. A cluster that has finished its range
// joins the queue.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/problem/problem.hpp"
#include "attention/problem/sequence.hpp"
#include "attention/schedule/segments.hpp"
#include "runtime/max_sms.hpp"

namespace pagewarp {

/// How a back end cuts the problem.
struct Tiling {
  int rows;              ///< Query rows in a tile.
  int keys;              ///< Keys in a block. Block n starts at key n * keys.
  int cluster_size = 1;  ///< Neighbouring tiles that walk the same key blocks together.
  /// Keys, with their values, that stay in the back end's cache together.
  int cached_keys = 0;
  /// The size of a head group: neighbouring KV heads whose clusters walk the same stream-K range in
  /// step. It is a power of two that divides the KV heads, and has nothing to do with GQA's group.
  int head_group = 1;
  /// The splits that a merge folds in the time of one block, or 0 to take merges as free.
  int splits_per_block = 0;
  /// The most blocks that the back end may add up in one go.
  int longest_segment = 1 << 24;
  /// In the tile queue, in blocks. A shorter one would not repay writing and merging its states.
  int shortest_split = 8;
  /// How many clusters keep memory busy, or 0 if stream-K is always to cut. See `WholeSequences`.
  int saturating_clusters = 0;

  PAGEWARP_HOST_DEVICE int cluster_rows() const { return cluster_size * rows; }
};

/// From one state to the next. The total takes a whole 32-byte sector, so that the sums stay
/// aligned to them.
inline int state_floats(const Problem& problem) { return problem.v.width + 8; }

/// The routes that are open. The host picks from shapes and hints. Either can serve any sequence.
enum class Route { stream_k, tile_queue, both };

/// Against wave quantisation when MLA decodes in the tile queue. Where like sequences leave a few
/// tiles over for a last round, the batch's last sequences are split to fill it.
struct LastRound {
  int first_entry;
  int tiles;  ///< That each is expected to have. One with more is not split on this account.
  int splits;
  int work_ids;  ///< The most that they take of `queue_splits`.
};

/// What the host settles, without seeing a length.
struct Schedule {
  /// The most tiles that may be splits in the tile queue.
  static constexpr int kMaxQueueSplits = 2 * kMaxSms;
  static constexpr int kMaxMerges = kMaxSms + kMaxQueueSplits;

  Tiling tiling;
  int clusters;
  Route route;
  Divisor block_keys;  ///< The tiling's, for quick division.
  Divisor cluster_rows;
  Segments segments;
  int head_group_log2;
  float split_cost;  ///< In blocks, over stream-K's tiles. See `StreamKRange`.

  // The array of states: the prefix's, then a stream-K region for each cluster, then the queue's.
  int state_floats;     ///< From one state to the next: the sums, the total, and padding.
  int stream_k_states;  ///< The first of stream-K's.
  int split_states;     ///< What a split of stream-K may need.
  int region_states;    ///< What each cluster has for stream-K.
  int queue_states;     ///< The first of the tile queue's.
  int states;

  int queue_splits;  ///< Work ids that may be splits.
  LastRound last_round;

  /// One that can measure sequences, but has no clusters and no states yet.
  PAGEWARP_HOST_DEVICE static Schedule of(const Tiling& tiling, Route route) {
    Schedule schedule{};
    schedule.tiling = tiling;
    schedule.route = route;
    schedule.block_keys = Divisor(tiling.keys);
    schedule.cluster_rows = Divisor(tiling.cluster_rows());
    while (2 << schedule.head_group_log2 <= tiling.head_group) ++schedule.head_group_log2;
    return schedule;
  }

  PAGEWARP_HOST_DEVICE int in_head_groups(int count) const { return count >> head_group_log2; }

  PAGEWARP_HOST_DEVICE bool is_mostly_stream_k(int stream_k_clusters) const {
    return 2 * stream_k_clusters > clusters;
  }

  /// The blocks that hold some of `keys`; one block if there are none.
  PAGEWARP_HOST_DEVICE Range blocks_of(Range keys) const {
    const int begin = block_keys.quotient(keys.begin);
    return {begin, greater(block_keys.quotient_up(keys.end), begin + 1)};
  }

  /// Each cluster has a merge for stream-K, and each tile that is a split in the queue has one.
  PAGEWARP_HOST_DEVICE int merges() const { return clusters + queue_splits * tiling.cluster_size; }
  bool may_split() const { return route != Route::tile_queue || queue_splits > 0; }
  size_t state_bytes() const { return sizeof(float) * states * state_floats; }

  PAGEWARP_HOST_DEVICE bool uses_stream_k(const Problem& problem, const Sequence& sequence) const {
    return route == Route::stream_k ||
           (route == Route::both && sequence.used_rows(problem) <= tiling.rows);
  }

  /// The cluster tiles, of `cluster_rows` each, that cover a sequence's rows for one KV head.
  PAGEWARP_HOST_DEVICE int cluster_tiles(const Problem& problem, const Sequence& sequence) const {
    return cluster_rows.quotient_up(sequence.queries.reserved * problem.group.value());
  }
};

/// `clusters` is at least the head group, and at most `kMaxSms` tiles. The array of states depends
/// on neither it nor the sizes of cluster and head group, and takes under 64 MiB plus eight tokens'
/// states a sequence.
Schedule make_schedule(const Problem& problem, const Tiling& tiling, int clusters);

/// The most query rows that a sequence is expected to have for one KV head.
int expected_rows(const Problem& problem);

/// Whether all are expected to have that many.
bool expects_equal_queries(const Problem& problem);

/// Past their budget, the states of a shared prefix may take this many tokens' for each sequence.
inline constexpr int kPrefixTokensPerSequence = 8;

/// False if an option makes a prefix's keys, or a row's bits, depend on the sequence.
bool prefix_is_same_for_all(const Problem& problem);

/// Rounds the prefix down to whole blocks, or drops it where sharing cannot be right or cannot pay.
/// Schedule only what this returns.
Problem with_usable_prefix(const Problem& problem, int block_keys);

/// The first pass of cascade attention. Run it, merges and all, before a problem whose prefix has
/// keys.
Problem prefix_pass(const Problem& problem);

/// Calls `run(pass)` for the one or two problems that make up a call, in order.
template <class Run>
void for_each_pass(const Problem& problem, int block_keys, Run run) {
  const Problem usable = with_usable_prefix(problem, block_keys);
  if (usable.prefix.keys > 0) run(prefix_pass(usable));
  run(usable);
}

}  // namespace pagewarp
