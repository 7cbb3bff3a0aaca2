// Cascade attention over a prefix tree (problem/prefixes.hpp), in one launch. The query rows of a
// node's members are packed into *shared tiles*, which go through the node's keys once, in a few
// even splits. Each CTA does its part of those, and then its stream-K range of the sequences' own
// keys.
//
//   slot       1         2        3           0
//   keys   | node 0, in two | node 1 | the sequence's own |
//
// Each part leaves states in a slot of its own, and whoever finishes last merges them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/problem/prefixes.hpp"
#include "attention/schedule/work_item.hpp"

namespace pagewarp {

/// One split of one shared tile, for one KV head.
struct SharedWork {
  PrefixNode node;
  int kv_head;
  Range members;  ///< In the tree's list.
  Range blocks;   ///< Counted from the node's first key.
  int split;
};

/// Whatever the tree holds, all that follows from it stays within the tensors.
struct Cascade {
  static constexpr int kMaxSlots = 64;
  static constexpr int kMaxTileMembers = 32;
  /// The lengths of a split that `cost` chooses among.
  static constexpr int kCandidates = 32;

  const PrefixTree* tree;  ///< Null for a call that shares nothing.
  Divisor member_rows;     ///< That a shared tile has for each.
  Divisor tile_members;
  Divisor block_keys;
  int ctas;
  int most_split_blocks;  ///< Over which a sum in the tensor cores stays accurate.
  int least_saved_keys;   ///< Below this, the merges cost more than sharing saves.
  int slots;
  int slot_states;  ///< One for each query row of the call.
  int first_state;

  size_t state_bytes(const Problem& problem) const {
    const size_t states = first_state + static_cast<size_t>(slots) * slot_states;
    return states * state_floats(problem) * sizeof(float);
  }

  /// A counter for each sequence and KV head follows the states.
  size_t bytes(const Problem& problem) const {
    if (tree == nullptr) return 0;
    return state_bytes(problem) + sizeof(uint64_t) * problem.batch * problem.k.heads;
  }

  PAGEWARP_HOST_DEVICE bool saves_enough() const {
    return tree != nullptr && tree->header.saved_keys >= least_saved_keys;
  }

  PAGEWARP_HOST_DEVICE bool is_on(const Problem& problem) const {
    if (!saves_enough()) return false;
    const PrefixHeader header = tree->header;
    return tree->is_for(problem) && Range{1, slots}.contains(header.depth) &&
           blocks_in(problem, {0, header.longest}) < most_split_blocks * (slots - header.depth);
  }

  /// The keys that shared tiles do for a sequence: all of its path, or none.
  PAGEWARP_HOST_DEVICE int shared_keys(const Problem& problem, const Sequence& sequence) const {
    if (!is_on(problem)) return 0;
    const int pages = tree->paths[sequence.entry].pages();
    const bool follows = sequence.used_rows(problem) <= member_rows.value() &&
                         Range{0, earlier_pages(problem, sequence) + 1}.contains(pages);
    return follows ? pages * problem.page_table.page_size.value() : 0;
  }

  /// That of the item's first row.
  PAGEWARP_HOST_DEVICE int state_of(const Problem& problem, const WorkItem& item, int slot) const {
    return first_state + slot * slot_states + prefix_state(problem, item);
  }

  /// The slots that a sequence's first `depth` nodes take, with that of its own keys.
  PAGEWARP_HOST_DEVICE int slots_taken(const Problem& problem, int entry, int depth,
                                       int split_blocks) const {
    const PrefixPath path = tree->paths[entry];
    int taken = 1;
    int begin = 0;
    for (int level = 0; level < kMaxPrefixDepth; ++level) {
      const int splits = ceil_div(blocks_in(problem, {begin, path.ends[level]}), split_blocks);
      taken += level < depth ? splits : 0;
      begin = path.ends[level];
    }
    return lesser(taken, slots);
  }

  /// The most blocks in a split. They range from a quarter of a CTA's share to over twice that.
  PAGEWARP_HOST_DEVICE int candidate(const Problem& problem, int index) const {
    int64_t blocks = 0;
    for_each_node(problem, [&](const PrefixNode&, int tiles, int node_blocks) {
      blocks += int64_t{tiles} * node_blocks;
    });
    const PrefixHeader header = tree->header;
    const int longest = blocks_in(problem, {0, header.longest});
    const int64_t wanted = blocks * (index + 4) / (int64_t{16} * ctas);
    const int most = lesser(longest, most_split_blocks - 1);
    return greater(wanted < most ? static_cast<int>(wanted) : most,
                   longest / greater(slots - header.depth, 1)) +
           1;
  }

  /// In blocks: the rounds of splits, and the merge.
  PAGEWARP_HOST_DEVICE int64_t cost(const Problem& problem, int split_blocks) const {
    constexpr int kSplitCost = 4;
    constexpr int kSlotsPerBlock = 4;
    int64_t blocks = 0;
    int64_t work = 0;
    int longest_split = 0;
    int most_splits = 0;
    for_each_node(problem, [&](const PrefixNode&, int tiles, int node_blocks) {
      const int splits = ceil_div(node_blocks, split_blocks);
      blocks += int64_t{tiles} * node_blocks;
      work += int64_t{tiles} * splits;
      longest_split = greater(longest_split, ceil_div(node_blocks, splits));
      most_splits = greater(most_splits, splits);
    });
    if (work == 0) return 0;
    return (work - 1) / ctas * (blocks / work + kSplitCost) + longest_split +
           most_splits / kSlotsPerBlock;
  }

  /// Calls `run(work)` for what falls to `cta`. The work is dealt round robin, so the tiles of one
  /// node go through the same keys at the same time, and all but the first find them in L2.
  template <class Run>
  PAGEWARP_HOST_DEVICE void for_each_work(const Problem& problem, int split_blocks, int cta,
                                          Run run) const {
    int next = cta;
    for_each_node(problem, [&](const PrefixNode& node, int tiles, int blocks) {
      const int splits = lesser(ceil_div(blocks, split_blocks), slots);
      const int head_tiles = tile_members.quotient_up(node.members);
      const auto edge = [&](int split) {
        return split * (blocks / splits) + lesser(split, blocks % splits);
      };
      for (; next < tiles * splits; next += ctas) {
        const int split = next / tiles;
        const int first = next % head_tiles * tile_members.value();
        run(SharedWork{node,
                       next % tiles / head_tiles,
                       {node.first_member + first,
                        node.first_member + lesser(first + tile_members.value(), node.members)},
                       {edge(split), edge(split + 1)},
                       split});
      }
      next -= tiles * splits;
    });
  }

  /// The work as an item, whose sequence is the node as `member` has it.
  PAGEWARP_HOST_DEVICE WorkItem item_for(const Problem& problem, const SharedWork& work,
                                         const Sequence& member) const {
    const int page_size = problem.page_table.page_size.value();
    const int keys = work.node.pages.size() * page_size;
    // The loaders tell from the queries whether other tiles read the same keys.
    const bool is_only_tile = work.members.size() == work.node.members;
    const int queries = is_only_tile ? 1 : work.node.members * member_rows.value();
    return {.sequence = {.entry = member.entry,
                         .queries = {.offset = 0, .length = queries, .reserved = 0},
                         .cache_row = member.cache_row,
                         .key_offset = work.node.pages.begin * page_size,
                         .keys = keys},
            .kv_head = work.kv_head,
            .first_row = 0,
            .blocks = work.blocks,
            .unmasked_blocks = {0, block_keys.quotient(keys)},
            .prior_state = kNoState,
            .result_state = kNoState};
  }

 private:
  PAGEWARP_HOST_DEVICE static Range in_table(const Problem& problem, Range pages) {
    const int columns = problem.page_table.page_size.quotient(problem.keys.capacity);
    const int begin = clamped(pages.begin, 0, columns);
    return {begin, clamped(pages.end, begin, columns)};
  }

  PAGEWARP_HOST_DEVICE int blocks_in(const Problem& problem, Range pages) const {
    return block_keys.quotient_up(in_table(problem, pages).size() *
                                  problem.page_table.page_size.value());
  }

  /// Calls `visit(node, tiles, blocks)`, with the tiles of all KV heads.
  template <class Visit>
  PAGEWARP_HOST_DEVICE void for_each_node(const Problem& problem, Visit visit) const {
    const int nodes = lesser(tree->header.nodes, problem.batch);
    for (int index = 0; index < nodes; ++index) {
      PrefixNode node = tree->nodes[index];
      node.members = clamped(node.members, 0, problem.batch);
      node.first_member =
          clamped(node.first_member, 0, kMaxPrefixDepth * problem.batch - node.members);
      node.pages = in_table(problem, node.pages);
      if (node.pages.empty()) continue;
      visit(node, tile_members.quotient_up(node.members) * problem.k.heads,
            blocks_in(problem, node.pages));
    }
  }
};

/// For a call that stream-K serves under `schedule`, with shared tiles of `tile_rows` on `ctas`. It
/// has no tree where sharing cannot be right, or its states do not fit.
Cascade make_cascade(const Problem& problem, const Schedule& schedule, int tile_rows, int ctas);

/// A call as the decode kernel's stream-K sees it. A sequence begins after its shared keys, as if
/// they were a left pad. Rows that see no key take no part, so that a graph's padding costs no work
/// items: see `empty_rows`.
struct OwnKeys : Problem {
  Cascade cascade;

  /// Whether shared tiles have done an item's first keys.
  PAGEWARP_HOST_DEVICE static bool follow_prefix(const Cascade& cascade, const WorkItem& item) {
    return cascade.tree != nullptr && item.sequence.key_offset > 0;
  }
};

/// Whether a range that begins in `sequence` waits until the CTA's shared tiles are done. A short
/// item goes first, while those are planned. A long one would keep tiles from meeting in L2.
PAGEWARP_HOST_DEVICE bool waits_for_shared_tiles(const OwnKeys& problem, const Sequence& sequence) {
  constexpr int kShortKeys = 1024;
  return sequence.keys > kShortKeys && problem.cascade.is_on(problem);
}

PAGEWARP_HOST_DEVICE int sequence_count(const OwnKeys& problem) {
  return problem.prefix.is_this_pass ? 1 : problem.batch;
}

PAGEWARP_HOST_DEVICE Sequence read_sequence(const OwnKeys& problem, int index) {
  if (problem.prefix.is_this_pass) return detail::read_prefix(problem);
  const bool may_share = problem.cascade.saves_enough();  // In one trip with the lengths.
  Sequence sequence = read_entry(problem, index);
  sequence.queries.reserved = sequence.keys > 0 ? sequence.queries.length : 0;
  const int shared = may_share ? problem.cascade.shared_keys(problem, sequence) : 0;
  sequence.key_offset += shared;
  sequence.keys -= shared;
  return sequence;
}

/// The tokens of a sequence, or of the padding around them all, that `OwnKeys` leaves out.
PAGEWARP_HOST_DEVICE Range empty_rows(const Sequence& sequence) {
  const Extent& queries = sequence.queries;
  return {queries.offset + (sequence.keys > 0 ? queries.length : 0),
          queries.offset + queries.reserved};
}

}  // namespace pagewarp
