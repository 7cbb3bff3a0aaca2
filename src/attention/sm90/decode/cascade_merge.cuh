// The end of cascade attention (schedule/cascade.hpp). Each part of a sequence's keys counts itself
// in when its states are written, and the last one merges them all. Nobody waits.
#pragma once

#include <cstdint>

#include "attention/schedule/cascade.hpp"
#include "attention/sm90/common/split_merge_last_cta.cuh"
#include "attention/sm90/decode/softmax.cuh"

namespace pagewarp::gpu::fwd::decode {

struct CascadeParams : Params {
  Cascade cascade;
  uint64_t* arrivals;  ///< For each sequence and KV head.
};

/// The query rows of a sequence, if it follows a shared prefix.
struct alignas(8) Member {
  int first_token;
  int16_t entry;
  uint8_t rows;  ///< Of one KV head, or 0 if it follows none.
  uint8_t slots;

  PAGEWARP_DEVICE static Member of(const CascadeParams& params, const Sequence& sequence,
                                   int split_blocks) {
    const Problem& problem = params.problem;
    const Cascade& cascade = params.cascade;
    const int rows = cascade.shared_keys(problem, sequence) > 0 ? sequence.used_rows(problem) : 0;
    const int slots = cascade.slots_taken(problem, sequence.entry, kMaxPrefixDepth, split_blocks);
    return {sequence.queries.offset, static_cast<int16_t>(sequence.entry),
            static_cast<uint8_t>(rows), static_cast<uint8_t>(slots)};
  }

  /// As far as it locates the rows.
  PAGEWARP_DEVICE WorkItem item(int kv_head) const {
    WorkItem item{};
    item.sequence.entry = entry;
    item.sequence.queries.offset = first_token;
    item.kv_head = kv_head;
    return item;
  }
};

struct MemberOfHead : Member {
  int kv_head;

  /// True for the last of its slots.
  PAGEWARP_DEVICE bool arrive(const CascadeParams& params) const {
    const ArrivalCounter counter(params.arrivals[entry * params.problem.k.heads + kv_head]);
    counter.prepare();
    return counter.arrive(slots);
  }
};

static_assert(Cascade::kMaxSlots <= ArrivalCounter::kMaxArrivals);
static_assert(Cascade::kMaxTileMembers == kWarpThreads && Cascade::kCandidates == kWarpThreads);

/// The same for every CTA. A whole warp makes the call, and each lane weighs one candidate.
PAGEWARP_DEVICE int choose_split_blocks(const CascadeParams& params) {
  const int own = params.cascade.candidate(params.problem, lane_index());
  const int64_t cost = params.cascade.cost(params.problem, own);
  __syncwarp();
  const int capped = cost < INT32_MAX ? static_cast<int>(cost) : INT32_MAX;
  return __reduce_max_sync(kWholeWarp, capped == __reduce_min_sync(kWholeWarp, capped) ? own : 0);
}

/// In shared memory: those for whom this CTA was the last.
struct CompleteMembers {
  MemberOfHead of[kWarpThreads];
  int count;
};

/// A CTA may have dozens of rows to merge, each of a few states. So a warp takes several at once.
inline constexpr int kLanesPerMergedRow = 8;

template <class Config>
PAGEWARP_DEVICE void merge_slots(const CascadeParams& params, const MemberOfHead& member, int row,
                                 int first_column) {
  constexpr int kBatch = 3;  // Slots that wait for memory together.
  constexpr int kStep = kLanesPerMergedRow * kMergeLaneColumns;
  constexpr int kRuns = lesser(Config::kShape.width, kMergeColumns) / kStep;
  const States& states = params.states;
  const int column = first_column + lane_index() % kLanesPerMergedRow * kMergeLaneColumns;
  const int first_state =
      params.cascade.state_of(params.problem, member.item(member.kv_head), 0) + row;

  RowTotal total = RowTotal::of_no_keys();
  float4 sums[kRuns]{};
#pragma unroll 1
  for (int first = 0; first < member.slots; first += kBatch) {
    float2 totals[kBatch];
    float4 terms[kBatch][kRuns];
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      // Past the last slot, the first is read again and given no weight.
      const bool exists = first + i < member.slots;
      const int state = first_state + (exists ? first + i : 0) * params.cascade.slot_states;
      totals[i] = *states.total(state);
      if (!exists) totals[i] = {-INFINITY, 0};
      PAGEWARP_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        terms[i][run] = *reinterpret_cast<const float4*>(states.sums(state) + column + run * kStep);
      }
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Fold fold(total.reference, totals[i].x);
      total = {fmaxf(total.reference, totals[i].x), fold(total.sum, totals[i].y)};
      PAGEWARP_UNROLL
      for (int run = 0; run < kRuns; ++run) sums[run] = fold(sums[run], terms[i][run]);
    }
  }

  const QueryRow place = member.item(member.kv_head).locate(params.problem, row);
  PAGEWARP_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    if (column + run * kStep >= states.width) break;
    finish_columns<typename Config::Out>(params.problem, place, column + run * kStep,
                                         {sums[run], total});
  }
}

/// Every merger calls it, after writing its part of the states. Each lane of the first calls
/// `finished()` for a member to count in.
template <class Config, class Finished>
PAGEWARP_DEVICE void merge_complete(const CascadeParams& params, CompleteMembers& complete,
                                    Mergers mergers, Finished finished) {
  mergers.sync();
  if (mergers.warp == 0) {
    const MemberOfHead own = finished();
    const bool is_last = own.rows > 0 && own.arrive(params);
    const unsigned last = __ballot_sync(kWholeWarp, is_last);
    if (is_last) complete.of[__popc(last & ((1U << lane_index()) - 1))] = own;
    complete.count = __popc(last);
  }
  mergers.sync();

  constexpr int kRowsPerWarp = kWarpThreads / kLanesPerMergedRow;
  const Divisor& member_rows = params.cascade.member_rows;
#pragma unroll 1
  for (int index = mergers.warp * kRowsPerWarp + lane_index() / kLanesPerMergedRow;
       index < complete.count * member_rows.value(); index += mergers.warps * kRowsPerWarp) {
    const MemberOfHead& member = complete.of[member_rows.quotient(index)];
    if (member_rows.remainder(index) >= member.rows) continue;
#pragma unroll 1
    for (int first = 0; first < params.states.width; first += kMergeColumns) {
      merge_slots<Config>(params, member, member_rows.remainder(index), first);
    }
  }
  __syncwarp();
}

}  // namespace pagewarp::gpu::fwd::decode
