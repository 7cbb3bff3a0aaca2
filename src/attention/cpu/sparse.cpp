// Each token has keys of its own, so an item's rows are the heads of one token and one KV head.
// Lists are short, and are not split.
#include "attention/cpu/sparse.hpp"

#include <cstdint>

#include "attention/cpu/attention_tile.hpp"
#include "attention/cpu/listed_keys.hpp"
#include "attention/problem/listed_token.hpp"
#include "runtime/cpu/crew.hpp"

namespace pagewarp::cpu {
namespace {

/// `keys_of(item, query, visible)` makes each item's source of tiles.
template <class KeysOf>
void attend_lists(const Problem& problem, InstructionSet set, KeysOf keys_of) {
  const int tiles = ceil_div(problem.group.value(), kTileRows);
  const int token_items = problem.k.heads * tiles;
  const States no_states{};
  Crew<TileStorage> crew(problem.q.tokens() * token_items);

#pragma omp parallel num_threads(crew.threads())
  run_with(set, [&]<class Machine>(Machine) {
    AttentionTile<Machine> tile(problem, no_states, crew.storage());
    crew.take_jobs([&](int64_t job) {
      const auto query = QueryToken::at(problem.queries, problem.batch, job / token_items);
      const auto part = static_cast<int>(job % token_items);
      const auto token = ListedToken::read(problem, query);
      const WorkItem item{.sequence = token.sequence,
                          .kv_head = part / tiles,
                          .first_row = part % tiles * kTileRows,
                          .blocks = {},
                          .unmasked_blocks = {},
                          .prior_state = kNoState,
                          .result_state = kNoState};
      tile.run(item, keys_of(item, query.slot, token.visible));
    });
  });
}

}  // namespace

void attend_slots(const SparseProblem& problem, InstructionSet set) {
  attend_lists(problem.rows, set, [&](const WorkItem& /*item*/, Slot query, Range /*visible*/) {
    return ListedSlots(problem, query);
  });
}

void attend_blocks(const Problem& problem, const BlockLists& blocks, InstructionSet set) {
  attend_lists(problem, set, [&](const WorkItem& item, Slot query, Range visible) {
    return ListedBlocks(problem, item, blocks, query, visible);
  });
}

}  // namespace pagewarp::cpu
