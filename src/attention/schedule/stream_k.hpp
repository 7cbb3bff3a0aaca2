// Stream-K for decoding. Sequences with few queries have one tile for each KV head: too few to fill
// a GPU, and of any length. So the key blocks of all those tiles are numbered end to end, and each
// cluster takes an equal, contiguous range of them.
//
//   blocks   | sequence 0, head 0 | sequence 0, head 1 | s1 h0 | s1 h1 |   sequence 2, head 0   |
//   ranges   |   cluster 0   |   cluster 1   |   cluster 2   |   cluster 3   |   cluster 4   |...
//
// A tile that crosses the edge of a range is cut into splits, which leave states for a merge. That
// is split-KV, as in Flash-Decoding, but with no number of splits to tune. At most one tile crosses
// each edge, so the workspace does not grow with the lengths. Every cluster can work out its range,
// and where its states go, from the total of blocks alone: nothing is counted or exchanged.
//
// Under batch invariance a tile may be cut only between its segments (segments.hpp), whose states
// are always folded from left to right. The cluster in whose range it opens folds as it goes. Every
// later segment is a split of its own, and goes to the range in which it begins.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/schedule.hpp"
#include "attention/schedule/work_item.hpp"

namespace pagewarp {

/// The stream-K blocks of a sequence, for each head group.
struct StreamKLoad {
  int blocks;        ///< Of the first tile. 0 for a sequence that goes to the tile queue.
  int later_tiles;   ///< Padding, or the rest of a sequence that the host took for a short one.
  int later_blocks;  ///< Of each of those.

  PAGEWARP_HOST_DEVICE static StreamKLoad of(const Problem& problem, const Schedule& schedule,
                                             const Sequence& sequence) {
    if (sequence.queries.reserved == 0 || !schedule.uses_stream_k(problem, sequence))
      return {0, 0, 0};
    const int blocks = schedule.blocks_of(sequence.live_keys(problem)).size();
    const bool padding = sequence.used_rows(problem) <= schedule.tiling.cluster_rows();
    return {blocks, schedule.cluster_tiles(problem, sequence) - 1, padding ? 1 : blocks};
  }

  PAGEWARP_HOST_DEVICE int64_t length() const {
    return blocks + int64_t{later_tiles} * later_blocks;
  }
};

PAGEWARP_HOST_DEVICE int64_t stream_k_length(const Problem& problem, const Schedule& schedule,
                                             const Sequence& sequence) {
  return StreamKLoad::of(problem, schedule, sequence).length() *
         schedule.in_head_groups(problem.k.heads);
}

/// A cluster's range of the stream-K blocks. The clusters of a head group have the same range, each
/// on its own KV head.
struct StreamKRange {
  int index;
  int head_in_group;
  int64_t quota;  ///< The length of every range but the last.
  int64_t begin;
  int64_t end;  ///< At or before `begin` for a cluster with no blocks.

  PAGEWARP_HOST_DEVICE static StreamKRange of(const Schedule& schedule, int64_t total,
                                              int stream_k_clusters, int cluster) {
    if (cluster >= stream_k_clusters) return {0, 0, 1, 0, 0};
    const int ranges = schedule.in_head_groups(stream_k_clusters);
    // A range takes `quota` blocks, and a merge then `total / quota * split_cost`. Below this
    // quota, which only a few short sequences come to, the sum of the two rises again.
    const auto least =
        static_cast<int64_t>(ceilf(sqrtf(static_cast<float>(total) * schedule.split_cost)));
    const int64_t even = (total + ranges - 1) / ranges;
    const int64_t quota = even < least ? least : even;
    StreamKRange range = from_start(schedule, cluster, quota);
    range.begin = range.index * quota;
    range.end = range.begin + quota < total ? range.begin + quota : total;
    return range;
  }

  PAGEWARP_HOST_DEVICE static StreamKRange from_start(const Schedule& schedule, int cluster,
                                                      int64_t blocks) {
    const int index = schedule.in_head_groups(cluster);
    return {index, cluster - index * schedule.tiling.head_group, blocks, 0, blocks};
  }

  PAGEWARP_HOST_DEVICE bool empty() const { return end <= begin; }
};

/// In place of equal ranges, each sequence may have one to itself. At MLA's width the states of the
/// splits take as long as several blocks, which a batch of like lengths does better to spend on
/// waiting for its longest sequence.
struct WholeSequences {
  PAGEWARP_HOST_DEVICE static bool fit(const Schedule& schedule, int sequences) {
    return schedule.tiling.saturating_clusters > 0 && schedule.route == Route::stream_k &&
           sequences <= schedule.in_head_groups(schedule.clusters);
  }

  /// Whether a sequence of `blocks` and `rows` would end before equal ranges and their merge.
  PAGEWARP_HOST_DEVICE static bool is_in_time(const Schedule& schedule, int64_t total,
                                              int64_t blocks, int rows) {
    // In blocks, as measured on an H100. The second is for a batch that has splits in every range.
    constexpr float kMergeCost = 2;
    constexpr float kRowCost = 0.125F;
    const auto all = static_cast<float>(total * schedule.tiling.head_group);
    const float busy_share = fminf(all / static_cast<float>(schedule.clusters), 1);
    const float ranges = all / static_cast<float>(schedule.tiling.saturating_clusters);
    const float states = kRowCost * static_cast<float>(lesser(rows, schedule.tiling.rows));
    return static_cast<float>(blocks) <= ranges + kMergeCost + states * busy_share;
  }

  /// That of the cluster's sequence, counted from the sequence's start.
  PAGEWARP_HOST_DEVICE static StreamKRange range(const Schedule& schedule, int64_t blocks,
                                                 int cluster) {
    return StreamKRange::from_start(schedule, cluster, blocks);
  }
};

/// A tile whose splits lie in several ranges. Each of them works out the same values.
struct Crossing {
  Merge merge;
  int opener;  ///< The cluster in whose range the tile begins.
  int ranges;  ///< 0 if there is no such tile.
};

/// A tile that covers the whole range counts as entering it.
struct RangeEdges {
  Crossing entering;
  Crossing leaving;
};

/// Turns a range into work items, one after another:
///
///   for (auto iterator = StreamKIterator::at(...); !iterator.done();) {
///     read `iterator.sequence()`; call `next` if it uses stream-K, and else `skip(1)`
///   }
///
/// It is plain data and only counts onwards, because a GPU runs it on one warp with few registers.
class StreamKIterator {
 public:
  /// `sequence`, number `index`, is the one that holds the range's first block, and begins at
  /// `start`.
  PAGEWARP_HOST_DEVICE static StreamKIterator at(const Problem& problem, const Schedule& schedule,
                                                 const StreamKRange& range, int index,
                                                 const Sequence& sequence, int64_t start) {
    StreamKIterator iterator{};
    iterator.range_ = range.index;
    iterator.head_in_group_ = range.head_in_group;
    iterator.quota_ = range.quota < kMaxTokens ? static_cast<int>(range.quota) : kMaxTokens;
    iterator.room_ = range.end - range.begin;
    iterator.sequence_ = index;

    const StreamKLoad load = StreamKLoad::of(problem, schedule, sequence);
    const int64_t group_index = (range.begin - start) / load.length();
    int64_t offset = range.begin - start - group_index * load.length();
    iterator.head_ = static_cast<int>(group_index) * schedule.tiling.head_group;
    int blocks = load.blocks;
    if (offset >= blocks) {
      offset -= blocks;
      blocks = load.later_blocks;
      iterator.tile_ = 1 + static_cast<int>(offset / blocks);
      offset -= int64_t{iterator.tile_ - 1} * blocks;
    }
    iterator.block_ = static_cast<int>(offset);
    iterator.opener_ = range.index - iterator.ranges_over(iterator.block_);
    iterator.opener_blocks_ =
        iterator.block_ - (range.index - iterator.opener_ - 1) * iterator.quota_;

    // What cannot be cut belongs to the range in which it begins.
    if (iterator.block_ > 0 && !iterator.cuts_anywhere(problem, schedule, sequence)) [[unlikely]] {
      const int cut = iterator.next_cut(problem, schedule, sequence, blocks, iterator.block_);
      iterator.move_to(problem, schedule, cut, blocks, load.later_tiles);
    }
    return iterator;
  }

  /// True of a value-initialised one too.
  PAGEWARP_HOST_DEVICE bool done() const { return room_ <= 0; }
  PAGEWARP_HOST_DEVICE int sequence() const { return sequence_; }
  PAGEWARP_HOST_DEVICE void skip(int sequences) { sequence_ += sequences; }

  /// Writes the next item of the cluster's CTA `rank`, and notes in the cluster's `edges` if its
  /// tile crosses one.
  PAGEWARP_HOST_DEVICE void next(const Problem& problem, const Schedule& schedule,
                                 const Sequence& sequence, int rank, WorkItem& item,
                                 RangeEdges& edges) {
    item = make_work_item(problem, schedule, sequence, head_ + head_in_group_,
                          tile_ * schedule.tiling.cluster_rows(), rank);
    const StreamKLoad load = StreamKLoad::of(problem, schedule, sequence);
    const int blocks = tile_ == 0 ? load.blocks : load.later_blocks;
    const int within_range = static_cast<int>(room_ < blocks ? room_ : blocks);
    Range part{block_, lesser(block_ + within_range, blocks)};
    if (!cuts_anywhere(problem, schedule, sequence)) [[unlikely]] {
      part.end = next_cut(problem, schedule, sequence, blocks, block_ + 1);
    }

    if (part.size() < blocks) {
      Crossing& crossing = opener_ == range_ ? edges.leaving : edges.entering;
      if (rank != 0) {
        item.prior_state = kNoState;  // No row is in use, and each split writes the same padding.
      } else if (problem.batch_invariant) [[unlikely]] {
        place_segment(problem, schedule, item, part, crossing);
      } else {
        place_split(problem, schedule, item, part, crossing);
      }
      item.blocks = {item.blocks.begin + part.begin, item.blocks.begin + part.end};
    }
    move_to(problem, schedule, part.end, blocks, load.later_tiles);
  }

 private:
  PAGEWARP_HOST_DEVICE int ranges_over(int blocks) const { return ceil_div(blocks, quota_); }

  PAGEWARP_HOST_DEVICE int opening_cluster(const Schedule& schedule) const {
    return opener_ * schedule.tiling.head_group + head_in_group_;
  }

  /// That of its opener's region. The regions of one head's ranges lie side by side.
  PAGEWARP_HOST_DEVICE int first_state_of_tile(const Schedule& schedule) const {
    const int region = head_in_group_ * schedule.in_head_groups(schedule.clusters) + opener_;
    return schedule.stream_k_states + region * schedule.region_states;
  }

  /// The range that holds `block` of the current tile, counted from its opener.
  PAGEWARP_HOST_DEVICE int range_of(int block) const {
    return block < opener_blocks_ ? 0 : 1 + (block - opener_blocks_) / quota_;
  }

  PAGEWARP_HOST_DEVICE bool may_split(const Problem& problem, const Schedule& schedule,
                                      const Sequence& sequence) const {
    const int rows = sequence.used_rows(problem);
    return tile_ == 0 && rows > 0 && rows <= schedule.tiling.rows;
  }

  PAGEWARP_HOST_DEVICE bool cuts_anywhere(const Problem& problem, const Schedule& schedule,
                                          const Sequence& sequence) const {
    return !problem.batch_invariant && may_split(problem, schedule, sequence);
  }

  /// The segments of a tile of `blocks` that are splits of their own: those that begin past its
  /// opener's range, or the last of them that there is room for. A tile has the regions of all its
  /// ranges but the last, where the next may open.
  PAGEWARP_HOST_DEVICE Range split_segments(const Schedule& schedule, Range blocks,
                                            int rows) const {
    const int end = schedule.segments.index_of(blocks.end - 1) + 1;
    const int room = range_of(blocks.size() - 1) * schedule.region_states / rows;
    const int openers_last = blocks.begin + lesser(opener_blocks_, blocks.size()) - 1;
    return {greater(schedule.segments.index_of(openers_last) + 1, end - greater(room - 1, 0)), end};
  }

  /// The first place from `block` on where a tile is cut that cannot be cut anywhere, or its end.
  PAGEWARP_HOST_DEVICE int next_cut(const Problem& problem, const Schedule& schedule,
                                    const Sequence& sequence, int blocks, int block) const {
    if (!problem.batch_invariant || !may_split(problem, schedule, sequence)) return blocks;
    const int first = schedule.blocks_of(sequence.live_keys(problem)).begin;
    const Range splits =
        split_segments(schedule, {first, first + blocks}, sequence.used_rows(problem));
    const int segment = greater(schedule.segments.index_of(first + block - 1) + 1, splits.begin);
    return lesser(schedule.segments.first_block(segment) - first, blocks);
  }

  /// Goes on to `block` of the current tile, or to the next tile if that is its end.
  PAGEWARP_HOST_DEVICE void move_to(const Problem& problem, const Schedule& schedule, int block,
                                    int blocks, int later_tiles) {
    room_ -= block - block_;
    block_ = block;
    if (block < blocks) return;
    block_ = 0;
    opener_ = range_;
    opener_blocks_ = room_ < kMaxTokens ? static_cast<int>(room_) : kMaxTokens;
    if (++tile_ <= later_tiles) return;
    tile_ = 0;
    head_ += schedule.tiling.head_group;
    if (head_ < problem.k.heads) return;
    head_ = 0;
    ++sequence_;
  }

  /// A tile that opens in range a has its split of range r in slot a + r. Its splits are thus side
  /// by side, and no two tiles meet.
  PAGEWARP_HOST_DEVICE void place_split(const Problem& problem, const Schedule& schedule,
                                        WorkItem& item, Range part, Crossing& crossing) const {
    const int first_state = first_state_of_tile(schedule);
    const int splits = 1 + range_of(item.blocks.size() - 1);
    crossing = {{splits, first_state, schedule.split_states,
                 item.reserved_tile(problem, schedule.tiling), item},
                opening_cluster(schedule),
                splits};
    if (part.begin > 0) item.prior_state = kNoState;
    item.result_state = first_state + (range_ - opener_) * schedule.split_states;
  }

  /// The opener's state comes first, and then one for each of `split_segments`.
  PAGEWARP_HOST_DEVICE void place_segment(const Problem& problem, const Schedule& schedule,
                                          WorkItem& item, Range part, Crossing& crossing) const {
    // The GPU's scheduler warp has no registers to hold the item here, so it reads it back.
    asm volatile("" ::: "memory");
    const int rows = item.used_rows(problem);
    const int first_state = first_state_of_tile(schedule);
    const Range splits = split_segments(schedule, item.blocks, rows);
    crossing = {
        {1 + splits.size(), first_state, rows, item.reserved_tile(problem, schedule.tiling), item},
        opening_cluster(schedule),
        0};
    const int own = schedule.segments.index_of(item.blocks.begin + part.begin);
    item.result_state = first_state + greater(own - splits.begin + 1, 0) * rows;
    crossing.ranges = 1 + ranges_with(schedule.segments, splits, item.blocks.begin);
  }

  /// How many ranges hold the start of one of `splits`, in a tile that begins at `first_block`.
  PAGEWARP_HOST_DEVICE int ranges_with(const Segments& segments, Range splits,
                                       int first_block) const {
    // Up to this segment no range is passed over. Later ones each have a range to themselves.
    const int first_long =
        greater(segments.first_longer_than(quota_, splits.end - 1), splits.begin);
    const int from = segments.first_block(splits.begin);
    const int in_range = (from - first_block - opener_blocks_) % quota_;
    return (in_range + segments.first_block(first_long) - from) / quota_ + splits.end - first_long;
  }

  int64_t room_;  ///< Blocks from here to the range's end.
  int quota_;     ///< Capped at more than any tile has.
  int range_;
  int head_in_group_;
  int opener_;         ///< The range in which the current tile begins.
  int opener_blocks_;  ///< From that beginning to the end of that range.

  // The next block to cut.
  int sequence_;
  int head_;  ///< The head group's first.
  int tile_;
  int block_;
};

}  // namespace pagewarp
