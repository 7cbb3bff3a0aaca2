// What the decode kernel's warps do about shared prefixes. A call without a prefix tree has a
// kernel of its own, since a small one would lose half a microsecond to jumping over this code.
#pragma once

#include "attention/sm90/decode/consumer.cuh"
#include "attention/sm90/decode/mask.cuh"
#include "attention/sm90/decode/output.cuh"
#include "attention/sm90/decode/own_parts.cuh"
#include "attention/sm90/decode/queries.cuh"
#include "attention/sm90/decode/shared_consumer.cuh"
#include "attention/sm90/decode/shared_tiles.cuh"

namespace pagewarp::gpu::fwd::decode {

template <class Config>
struct NoPrefixes {
  static constexpr bool kHasTree = false;

  PAGEWARP_DEVICE static void init() {}
  PAGEWARP_DEVICE static void schedule(const auto&...) {}
  PAGEWARP_DEVICE static void redirect(const auto&...) {}
  PAGEWARP_DEVICE static void finish(const auto&...) {}

  PAGEWARP_DEVICE static void load_queries(const Params& params, const WorkQueue&,
                                           const WorkItem& item, QueryLoader<Config>& loader) {
    loader.load(item, [&](int row) { return used_query(params.problem, item, row); });
  }

  PAGEWARP_DEVICE static void attend(const Params& params, const WorkQueue&, const WorkItem& item,
                                     Consumer<Config>& consumer) {
    consumer.attend(
        item, [&](auto& scores, int block) { mask_range(scores, params.problem, item, block); },
        [&](auto& output, const auto& totals) {
          write_output<Config>(params, item, item.result_state, output, totals);
        });
  }
};

/// In shared memory.
template <class Config>
class FoundPrefixes {
  static constexpr bool kTall = Config::kTallSharedTiles;

 public:
  static constexpr bool kHasTree = true;

  PAGEWARP_DEVICE void init() { own_parts_.init(); }

  /// Queues the CTA's shared tiles.
  PAGEWARP_DEVICE void schedule(const CascadeParams& params, WorkQueue& queue,
                                PipelineWriter<WorkQueue::kStages>& writer) {
    if (!params.cascade.is_on(params.problem)) return;
    const int split_blocks = own_parts_.choose_splits(params);
    params.cascade.for_each_work(
        params.problem, split_blocks, blockIdx.x,
        [&](const SharedWork& work) { tiles_.publish(params, work, split_blocks, queue, writer); });
  }

  PAGEWARP_DEVICE void redirect(const CascadeParams& params, RangeEdges& edges) const {
    own_parts_.redirect(params, edges);
  }

  PAGEWARP_DEVICE void load_queries(const CascadeParams& params, const WorkQueue& queue,
                                    const QueuedItem& item, QueryLoader<Config>& loader) const {
    if (kTall && is_shared(item)) return;
    loader.load(item, [&](int row) {
      return !kTall && is_shared(item)
                 ? tiles_.rows_of(queue, item).query(params, item.kv_head, row)
                 : used_query(params.problem, item, row);
    });
  }

  PAGEWARP_DEVICE void attend(const CascadeParams& params, const WorkQueue& queue,
                              const QueuedItem& item, Consumer<Config>& consumer) {
    if (!kTall || !is_shared(item)) [[likely]] {
      attend_transposed(params, queue, item, consumer);
    } else if constexpr (kTall) {
      attend_tall<Config>(params, item, tiles_.rows_of(queue, item), consumer.keys(),
                          consumer.values());
    }
    if (!is_shared(item)) [[likely]]
      return;
    const Mergers mergers{.warp = warp_index() % kWarpgroupWarps,
                          .warps = kWarpgroupWarps,
                          .barrier = Barriers::kConsumerSync};
    merge_complete<Config>(params, complete_, mergers, [&] {
      return MemberOfHead{tiles_.rows_of(queue, item).members[lane_index()], item.kv_head};
    });
  }

  PAGEWARP_DEVICE void finish(const CascadeParams& params, RangeEdges& edges, Mergers mergers) {
    own_parts_.finish<Config>(params, edges, complete_, mergers);
  }

 private:
  PAGEWARP_DEVICE static bool is_shared(const QueuedItem& item) {
    return item.source == kSharedTile;
  }

  /// The kernel's usual loop, for a sequence's own keys or for a shared tile of as few rows.
  PAGEWARP_DEVICE void attend_transposed(const CascadeParams& params, const WorkQueue& queue,
                                         const QueuedItem& item, Consumer<Config>& consumer) {
    const auto mask = [&](auto& scores, int block) {
      !kTall&& is_shared(item) ? mask_past_keys(scores, item, block)
                               : mask_range(scores, params.problem, item, block);
    };
    consumer.attend(item, mask, [&](auto& output, const PerQuery<RowTotal>& totals) {
      if (!kTall && is_shared(item)) [[unlikely]] {
        PAGEWARP_UNROLL
        for (int c = 0; c < kOwnQueries; ++c) {
          const int state =
              tiles_.rows_of(queue, item).state(params, item.kv_head, fragment_column(c));
          write_state<Config>(params.states, state, state != kNoState, c, output, totals.of[c]);
        }
      } else {
        write_output<Config>(params, item, own_parts_.result_state(params, item), output, totals);
      }
    });
  }

  SharedTiles tiles_;
  OwnParts own_parts_;
  CompleteMembers complete_;
};

}  // namespace pagewarp::gpu::fwd::decode
