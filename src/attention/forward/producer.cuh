// The producer warpgroup: a warp each for the schedule, the queries, the keys and the values. Only
// this file knows how the tensors lie in memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/forward/params.cuh"
#include "attention/forward/scheduler.cuh"
#include "pagewarp/device/paged_gather.cuh"
#include "pagewarp/device/paged_tma.cuh"

namespace pagewarp::gpu::fwd {

inline constexpr int kLoaderWarps = 3;

/// Gathers each consumer's rows. A TMA box would have to hold whole groups of heads, and would
/// leave rows of the tile idle wherever the group size does not divide it.
template <class Config>
PAGEWARP_DEVICE void load_queries(const Problem& problem, SharedMemory<Config>& shared) {
  using Gather = PagedGather<typename Config::QueryTile::View>;
  uint32_t parities = ~0U;  // A bit for each consumer.
  shared.queue.for_each([&](const QueuedItem& item) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kShape.consumers; ++consumer) {
      if (!item.has_rows_for(problem, consumer)) break;
      const auto rows = Gather::rows_at(problem.q.width, [&](int row) -> const char* {
        row += consumer * kFragmentRows;
        return row < item.used_rows(problem) ? item.query(problem, row) : nullptr;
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
  // Tiles in flight on the line. More than HBM needs lets some SMs run ahead of the others, and the
  // shares then end far apart. A gather takes so long to issue that it needs a second one.
  constexpr bool kIsTma = std::is_same_v<Loader, PagedTmaLoader<typename Tile::View>>;
  constexpr int kStreamedTiles = kIsTma && Tile::Layout::kBytes > 16 * 1024 ? 1 : 2;
  PipelineWriter writer(pipeline);
  queue.for_each([&](const QueuedItem& item) {
    const Sequence& sequence = item.sequence;
    const Range blocks = item.blocks;
    const Range live = sequence.live_keys(problem);
    TileOrigin origin{.sequence = sequence.cache_row,
                      .token = sequence.key_offset + blocks.begin * Tile::View::kRows,
                      .head = item.kv_head,
                      .column = 0,
                      .live = {sequence.key_offset + live.begin, sequence.key_offset + live.end}};
    const int notice =
        item.source == Source::line ? -1 : greater(blocks.begin, blocks.end - kNoticeBlocks);
    const bool streamed = item.source != Source::ticket;
    const auto policy = streamed ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      if (kOperand == Operand::keys && block == notice) queue.desk.give_notice();
      const auto lookup = loader.look_up(origin);
      origin.token += Tile::View::kRows;
      if (streamed) writer.wait_for_all_but(kStreamedTiles - 1);
      const auto [stage, full] = writer.acquire();
      if constexpr (kIsTma) {
        loader.load(tile[stage], lookup, full, policy);
      } else {
        loader.load(tile[stage], lookup, full);
      }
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
    const Multicast team{static_cast<uint16_t>((1 << params.schedule.tiling.team) - 1)};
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

}  // namespace pagewarp::gpu::fwd
