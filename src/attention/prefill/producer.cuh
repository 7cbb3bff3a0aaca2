// The producer warpgroup: a warp each for the schedule, the queries, the keys and the values. Only
// this file knows how the tensors lie in memory.
#pragma once

#include <cstdint>

#include "attention/prefill/params.cuh"
#include "attention/prefill/scheduler.cuh"
#include "pagewarp/device/paged_gather.cuh"
#include "pagewarp/device/paged_tma.cuh"

namespace pagewarp::gpu::prefill {

inline constexpr int kLoaderWarps = 3;

/// Gathers each consumer's rows. A TMA box would have to hold whole groups of heads, and would
/// leave rows of the tile idle wherever the group size does not divide it.
template <class Config>
PAGEWARP_DEVICE void load_queries(const Problem& problem, SharedMemory<Config>& shared) {
  using Gather = PagedGather<typename Config::QueryTile::View>;
  uint32_t parities = ~0U;  // A bit for each consumer.
  for_each_item(shared.queue, [&](const WorkItem& item) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kShape.consumers; ++consumer) {
      if (!has_rows_for(problem, item, consumer)) break;
      const auto rows = Gather::rows_at(problem.q.width, [&](int row) -> const char* {
        row += consumer * kFragmentRows;
        if (row >= item.used_rows(problem)) return nullptr;
        const QueryRow place = item.locate(problem, row);
        return problem.q.row(place.slot, place.head);
      });
      Pipeline<1>& pipeline = shared.query_pipelines[consumer];
      pipeline.empty[0].wait(parities >> consumer & 1);
      parities ^= 1 << consumer;
      Gather::load(shared.queries[consumer], rows, pipeline.full[0]);
    }
  });
}

enum class Operand { keys, values };

/// Streams the blocks of every item through one pipeline.
template <Operand kOperand, class Loader, class Tile>
PAGEWARP_DEVICE void stream_blocks(const Problem& problem, const Loader& loader, Tile& tile,
                                   Pipeline<Tile::kStages>& pipeline, WorkQueue& queue) {
  // Drawing and redeeming a ticket takes about as long as this many blocks.
  constexpr int kNoticeBlocks = 2;
  PipelineWriter writer(pipeline);
  for_each_item(queue, [&](const WorkItem& item) {
    const Sequence& sequence = item.sequence;
    const Range live = sequence.live_keys(problem.mask);
    TileOrigin origin{.sequence = sequence.cache_row,
                      .token = sequence.key_offset + item.blocks.begin * Tile::View::kRows,
                      .head = item.kv_head,
                      .column = 0,
                      .live = {sequence.key_offset + live.begin, sequence.key_offset + live.end}};
    auto next = loader.look_up(origin);
#pragma unroll 1
    for (int block = item.blocks.begin; block < item.blocks.end; ++block) {
      if (kOperand == Operand::keys &&
          block == greater(item.blocks.begin, item.blocks.end - kNoticeBlocks)) {
        queue.wanted.arrive_as_warp_in_cluster(1);
      }
      const auto lookup = next;
      origin.token += Tile::View::kRows;
      next = loader.look_up(origin);
      const auto [stage, full] = writer.acquire();
      loader.load(tile[stage], lookup, full);
    }
  });
}

template <Operand kOperand, class Tile>
PAGEWARP_DEVICE void load_blocks(const Params& params, Tile& tile,
                                 Pipeline<Tile::kStages>& pipeline, WorkQueue& queue) {
  using View = typename Tile::View;
  const Problem& problem = params.problem;
  if (params.path == LoadPath::gather) {
    const PagedGather<View> gather(kOperand == Operand::keys ? problem.k : problem.v,
                                   problem.page_table);
    stream_blocks<kOperand>(problem, gather, tile, pipeline, queue);
  } else {
    const PagedTensorMap& map = kOperand == Operand::keys ? params.key_map : params.value_map;
    const Multicast team{static_cast<uint16_t>((1 << params.tiling.team) - 1)};
    const PagedTmaLoader<View> tma(map, problem.page_table, team);
    stream_blocks<kOperand>(problem, tma, tile, pipeline, queue);
  }
}

template <class Config>
PAGEWARP_DEVICE void produce(const Params& params, SharedMemory<Config>& shared, int warp) {
  if (warp == 0) {
    Scheduler(params, shared.queue).run();
  } else if (warp == 1) {
    load_queries(params.problem, shared);
  } else if (warp == 2) {
    load_blocks<Operand::keys>(params, shared.keys, shared.key_pipeline, shared.queue);
  } else {
    load_blocks<Operand::values>(params, shared.values, shared.value_pipeline, shared.queue);
  }
}

}  // namespace pagewarp::gpu::prefill
