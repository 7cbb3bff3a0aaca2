// The producer warpgroup: a warp each for the schedule, the queries, the keys and the values. Only
// this file knows how the tensors lie in memory.
#pragma once

#include <cstdint>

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

/// A loader cannot hide a miss on the page table: the loads that it has in flight share scoreboards,
/// so waiting for one block's entries means waiting for the next block's too. Instead the entries
/// are brought into L1 ahead of it, a quarter of a block to a lane.
PAGEWARP_DEVICE void prefetch_table(const PageTable& table, const TileOrigin& origin, int block_keys,
                                    bool is_first_block) {
  constexpr int kLanesPerBlock = 4;
  constexpr int kBlocksAhead = 4;
  const int lane = fresh_lane_index();
  const int ahead = 1 + lane / kLanesPerBlock;
  const int token = origin.token + (kLanesPerBlock + lane) * (block_keys / kLanesPerBlock);
  const bool due = is_first_block ? ahead <= kBlocksAhead : ahead == kBlocksAhead;
  ptx::prefetch_if(due && origin.live.contains(token), table.entry(origin.sequence, token));
}

enum class Operand { keys, values };

/// Streams the blocks of every item through one pipeline.
template <Operand kOperand, class Loader, class Tile>
PAGEWARP_DEVICE void stream_blocks(const Problem& problem, const Loader& loader, Tile& tile,
                                   Pipeline<Tile::kStages>& pipeline, WorkQueue& queue) {
  // Drawing and redeeming a ticket takes about as long as this many blocks.
  constexpr int kNoticeBlocks = 2;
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
    const int notice = item.source == Source::line ? -1 : greater(blocks.begin, blocks.end - kNoticeBlocks);
    const ptx::L2Policy policy =
        item.source == Source::ticket ? ptx::L2Policy::normal() : ptx::L2Policy::evict_first();
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      if (kOperand == Operand::keys && block == notice) queue.wanted.arrive_as_warp_in_cluster(1);
      const auto lookup = loader.look_up(origin);
      if (kOperand == Operand::keys && problem.page_table.ids != nullptr) {
        prefetch_table(problem.page_table, origin, Tile::View::kRows, block == blocks.begin);
      }
      origin.token += Tile::View::kRows;
      const auto [stage, full] = writer.acquire();
      if constexpr (requires { loader.load(tile[stage], lookup, full, policy); }) {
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
