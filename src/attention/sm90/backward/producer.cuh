// The warps that feed the consumers: a dynamic tile scheduler, and a loader of its items' tiles.
#pragma once

#include <cstdint>

#include "attention/sm90/backward/params.cuh"
#include "attention/sm90/backward/steps.cuh"
#include "attention/sm90/planner/queue_sort.cuh"
#include "pagewarp/device/paged_tma.cuh"

namespace pagewarp::gpu::bwd {

/// Even the first work id is fetched. One assigned to a CTA that is not yet running could be waited
/// for.
template <class Config>
PAGEWARP_DEVICE void schedule_tiles(const Params& params, WorkQueue& queue) {
  const Scratch& scratch = params.scratch;
  const bool has_far_rows = scratch.has_far_rows();
  PipelineWriter writer(queue.pipeline);
  TileFetcher fetcher(queue.mailbox);
  for (int entry = 0;;) {
    const int64_t work_id = fetcher.fetch_next(scratch.counters->fetched, Config::kClusterSize);
    if (work_id >= scratch.counters->count) {
      const auto [stage, full] = writer.acquire();
      queue.items[stage].tiles = {};
      full.arrive_as_warp();
      return;
    }
    entry = seek_entry(scratch.entries, params.problem.batch, entry, work_id);
#pragma unroll 1
    for (int run = 0;; ++run) {
      const auto [stage, full] = writer.acquire();
      BackwardItem& item = queue.items[stage];
      if (lane_index() == 0) {
        item = backward_item_for_work_id(params.problem, params.tiling, scratch.entries[entry],
                                         work_id);
      }
      if (Config::kFlex && params.problem.custom) {
        __syncwarp();
        trim_to_visits(params, item);
        __syncwarp();
      }
      if (lane_index() == 0) {
        item.narrow_to_run(params.tiling, run);
        // Only a masked step looks for far rows, so that the others pay nothing for them.
        if (has_far_rows) item.unmasked_tiles = {};
      }
      __syncwarp();
      full.arrive_as_warp();
      if (item.is_last_run) break;
    }
    fetcher.expect_request();
  }
}

template <class Config>
class Loader {
  static constexpr Shape kShape = Config::kShape;

 public:
  static constexpr int kKeyArrivals = 1 + Config::kClusterSize;
  static constexpr int kQueryArrivals = 2 + kWarpThreads;

  PAGEWARP_DEVICE Loader(const Params& params, SharedMemory<Config>& shared)
      : params_(params),
        shared_(shared),
        has_far_rows_(uniform(params.scratch.has_far_rows())),
        keys_(shared.key_pipeline),
        queries_(shared.query_pipeline) {}

  /// An item's keys wait for the end of the item before, so its first queries go ahead of them.
  PAGEWARP_DEVICE void run() {
    shared_.queue.for_each([&](const BackwardItem& item) {
      bool is_first = true;
      for_each_step<Config>(params_, item, [&](const StepPlace& step) {
        // The consumers are still some steps behind, which is time enough for the next fetch.
        if (step.is_last && item.is_last_run) shared_.queue.mailbox.request_next();
        load_queries(item.sequence, step.tile * Config::kQueries, step.head);
        if (is_first) load_keys(item);
        is_first = false;
      });
    });
  }

 private:
  PAGEWARP_DEVICE void load_keys(const BackwardItem& item) {
    const Sequence& sequence = item.sequence;
    const auto origin = [&](int cta, int column) {
      const int first = sequence.key_offset + item.first_key + cta * Config::kCtaKeys;
      return TileOrigin{.sequence = sequence.cache_row,
                        .token = first,
                        .head = item.kv_head,
                        .column = column,
                        .live = {first, sequence.key_offset + sequence.keys}};
    };
    Barrier& full = keys_.acquire().full;
    const int rank = cluster_rank();
    load(params_.key_map, shared_.keys[0], origin(rank, 0), full);
    load(params_.value_map, shared_.values[0], origin(rank, 0), full);
    if constexpr (Config::kClusterSize > 1) {
      load(params_.key_map, shared_.partner_keys[0],
           origin(rank ^ 1, first_column<Config>(params_) + rank * Config::kCtaSlabs * kSlab),
           full);
    }
  }

  PAGEWARP_DEVICE void load_queries(const Sequence& sequence, int query, int head) {
    const int first = sequence.queries.offset + query;
    const int count = sequence.queries.length - query;
    const TileOrigin origin{.sequence = sequence.q_page(params_.problem),
                            .token = first,
                            .head = head,
                            .column = 0,
                            .live = {first, first + count}};
    constexpr Multicast kWholeCluster{(1 << Config::kClusterSize) - 1};
    const auto [stage, full] = queries_.acquire();
    load(params_.query_map, shared_.queries[stage], origin, full, kWholeCluster);
    load(params_.grad_out_map, shared_.grad_outs[stage], origin, full, kWholeCluster);

    const int64_t row = Scratch::row(params_.problem.q, {origin.sequence, first}, head);
    auto& statistics = shared_.statistics[stage];
    const auto copy = [&](float* target, const float* source, int i) {
      ptx::cp_async_4(ptx::shared_address(target + i), source + row + i, i >= count);
    };
#pragma unroll 1
    for (int i = lane_index(); i < Config::kQueries; i += kWarpThreads) {
      copy(statistics.lse_log2, params_.scratch.lse_log2, i);
      copy(statistics.delta, params_.scratch.delta, i);
    }
    if (has_far_rows_) [[unlikely]] {
#pragma unroll 1
      for (int i = lane_index(); i < Config::kQueries; i += kWarpThreads) {
        copy(shared_.peaks[stage], params_.scratch.peaks, i);
      }
    }
    full.arrive_after_copies();
  }

  template <class View>
  PAGEWARP_DEVICE void load(const PagedTensorMap& map, View tile, const TileOrigin& origin,
                            Barrier& full, Multicast multicast = {}) const {
    const PageTable no_table{};
    const PagedTmaLoader<View> loader(map, no_table, multicast);
    loader.load(tile, loader.look_up(origin), full);
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const bool has_far_rows_;
  PipelineWriter<1> keys_;
  PipelineWriter<kShape.query_stages> queries_;
};

}  // namespace pagewarp::gpu::bwd
