#include "attention/validate.hpp"

#include <optional>

#include "attention/problem/prefixes.hpp"
#include "attention/schedule/schedule.hpp"
#include "runtime/host_mirror.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

void validate_live_pages(const Problem& problem, const Sequence& sequence) {
  const Range live = sequence.live_keys(problem);
  const Range slots{sequence.key_offset + live.begin, sequence.key_offset + live.end};
  validate_pages(problem.page_table, sequence.cache_row, slots, problem.k, "k");
}

void validate_mask_covers(const MaskData& mask, const Sequence& sequence) {
  const auto require_at_most = [&](int length, int most, const char* things) {
    if (length <= most) return;
    refuse("mask was made for ", most, " ", things, "; expected at least ", length,
           ", as sequence ", sequence.entry, " has");
  };
  require_at_most(sequence.queries.length, mask.queries, "queries");
  require_at_most(sequence.keys, mask.keys, "keys");
}

void require_same_pages(const PageTable& table, int row, int first_row, Range columns,
                        const auto&... reason) {
  const int32_t* expected = table.entry(first_row, 0);
  const int32_t* pages = table.entry(row, 0);
  for (int column = columns.begin; column < columns.end; ++column) {
    if (pages[column] == expected[column]) continue;
    refuse("page_table[", row, ", ", column, "] is ", pages[column], "; expected ",
           expected[column], ", as row ", first_row, " has, since ", reason...);
  }
}

/// The page in which the prefix ends may be a copy of a sequence's own, so it is not compared.
void validate_prefix(const Problem& problem) {
  const Problem sharing = with_usable_prefix(problem, /*block_keys=*/1);
  const PageTable& table = problem.page_table;
  const int columns = table.page_size.quotient(sharing.prefix.keys);
  std::optional<int> first_row;
  for (int i = 0; columns > 0 && i < problem.batch; ++i) {
    const Sequence sequence = read_sequence(sharing, i);
    if (!sequence.follows_prefix(sharing)) continue;
    if (!first_row) first_row = sequence.cache_row;
    require_same_pages(table, sequence.cache_row, *first_row, {0, columns}, "shared_prefix_len is ",
                       problem.prefix.promised);
  }
}

/// Holds the tree to the table, which catches one that an earlier step found.
void validate_prefix_tree(const Problem& problem) {
  const PrefixTree& tree = *problem.prefix.tree;
  const PageTable& table = problem.page_table;
  if (!tree.is_for(problem)) {
    refuse("prefixes was not found for ", problem.batch, " sequences in pages of ",
           table.page_size.value(), "; expected this step's result of find_prefixes");
  }
  for (int index = 0; index < lesser(tree.header.nodes, problem.batch); ++index) {
    const PrefixNode node = tree.nodes[index];
    const int first = clamped(node.first_member, 0, (kMaxPrefixDepth * problem.batch));
    std::optional<int> first_row;
    for (int i = 0; i < lesser(node.members, (kMaxPrefixDepth * problem.batch) - first); ++i) {
      const int entry = clamped(tree.members[first + i], 0, problem.batch - 1);
      const Sequence sequence = read_sequence(problem, entry);
      const int pages = tree.paths[entry].pages();
      if (pages > earlier_pages(problem, sequence)) continue;
      if (!first_row) first_row = sequence.cache_row;
      require_same_pages(table, sequence.cache_row, *first_row,
                         {greater(node.pages.begin, 0), lesser(node.pages.end, pages)},
                         "prefixes says so; find them again for this step");
    }
  }
}

}  // namespace

void validate_contents(const Problem& problem) {
  const bool paged = problem.page_table.ids != nullptr;
  validate_extents(problem.queries, problem.batch,
                   {.offsets = "cu_seqlens_q", .used = "seqused_q", .storage = "q"});
  validate_extents(
      problem.keys, problem.batch,
      {.offsets = "cu_seqlens_k", .used = "seqused_k", .storage = paged ? "page_table" : "k"});

  const int32_t* rows = problem.cache_batch_idx;
  for (int i = 0; i < problem.batch; ++i) {
    if (problem.queries[i].length == 0 || problem.keys[i].length == 0) continue;
    if (rows != nullptr && !Range{0, problem.cache_rows}.contains(rows[i])) {
      refuse("cache_batch_idx[", i, "] is ", rows[i], "; expected 0 to ", problem.cache_rows - 1,
             ", a row of ", paged ? "page_table" : "k");
    }
    if (paged) validate_live_pages(problem, read_sequence(problem, i));
    if (problem.custom) validate_mask_covers(problem.custom, read_sequence(problem, i));
  }
  validate_prefix(problem);
  if (problem.prefix.tree != nullptr) validate_prefix_tree(problem);
}

void validate_device_contents(const Problem& problem, const gpu::Launch& launch) {
  Problem mirrored = problem;
  HostMirror mirror(launch);
  const auto batch = static_cast<size_t>(problem.batch);
  mirror.redirect(mirrored.queries, batch);
  mirror.redirect(mirrored.keys, batch);
  mirror.redirect(mirrored.cache_batch_idx, batch);
  mirror.redirect(mirrored.page_table, problem.cache_rows, problem.keys.capacity);
  mirror.redirect(mirrored.prefix.tree, 1);
  validate_contents(mirrored);
}

}  // namespace pagewarp
