// The score kernel's producers: a warp that gathers queries and weights, and three that take turns
// at the blocks of keys, so that one's trip to the page table passes under the others' copies.
#pragma once

#include <cuda/ptx>

#include "indexer/sm90/scores/tile_scheduler.cuh"

namespace pagewarp::gpu::index {

inline constexpr int kKeyChunks = indexer::kHeadDim / sizeof(uint4);
inline constexpr int kQueryArrivals = kWarpThreads;

/// Heads that a query lacks become zeros. Columns past the last query are left as they are: no
/// stored score depends on them.
template <int kHeads>
PAGEWARP_DEVICE void load_queries(const Pass& pass, ScoreMemory& shared) {
  const indexer::Problem& problem = pass.problem;
  PipelineWriter writer(shared.query_pipeline);
  TileScheduler<kTileColumns / kHeads>(pass, shared).for_each([&](const RowTile& tile, Range) {
    const auto [stage, full] = writer.acquire();
    const auto is_used = [&](int column) {
      return column < tile.rows * kHeads && column % kHeads < problem.q.heads;
    };
#pragma unroll 1
    for (int column = lane_index(); column < tile.rows * kHeads; column += kWarpThreads) {
      ptx::cp_async_4(ptx::shared_address(&shared.weights[stage][column]),
                      problem.weights[tile.token(column / kHeads).slot] + column % kHeads,
                      !is_used(column));
    }
#pragma unroll 4
    for (int chunk = lane_index(); chunk < tile.rows * kHeads * kKeyChunks; chunk += kWarpThreads) {
      const int column = chunk / kKeyChunks;
      const int byte = chunk % kKeyChunks * sizeof(uint4);
      const auto queries = shared.queries[stage];
      ptx::cp_async_16(queries.address + queries.offset(column, byte),
                       problem.q.row(tile.token(column / kHeads).slot, column % kHeads) + byte,
                       !is_used(column));
    }
    full.arrive_after_copies();
  });
}

/// Each lane brings one box of codes and their scales. Boxes past the keys are not loaded, and a
/// page outside the pool reads as page 0.
template <int kHeads>
PAGEWARP_DEVICE void load_keys(const ScoreParams& params, ScoreMemory& shared, int warp) {
  const indexer::Problem& problem = params.pass.problem;
  RingPosition<kKeyStages> ring{.stage = warp};
  int to_skip = warp;
  TileScheduler<kTileColumns / kHeads>(params.pass, shared)
      .for_each([&](const RowTile& tile, Range blocks) {
        const bool read_once = tile.rows == tile.first.length;
        const auto policy = read_once ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
        int block = blocks.begin + to_skip;
#pragma unroll 1
        for (; block < blocks.end; block += kKeyWarps) {
          const int row = lane_index() * params.box_rows;
          const bool live = row < kBlockKeys && block * kBlockKeys + row < tile.keys;
          Slot key{};
          if (live) key = problem.page_table.locate(tile.first.entry, block * kBlockKeys + row);
          if (!problem.codes.holds(key.page)) key.page = 0;
          const int boxes = __popc(__ballot_sync(kWholeWarp, live));

          Barrier& full = shared.key_pipeline.full[ring.stage];
          shared.key_pipeline.empty[ring.stage].wait(ring.parity ^ 1);
          if (ptx::elect_one())
            full.arrive_expecting(boxes * params.box_rows * indexer::kRecordBytes);
          __syncwarp();
          if (live) {
            const int32_t at[]{0, key.token, 0, key.page};
            ptx::tma_load(shared.keys[ring.stage].address + row * indexer::kHeadDim,
                          &params.key_map, at, ptx::shared_address(&full), policy);
            cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                     &shared.scales[ring.stage][row], &problem.scale(key),
                                     params.box_rows * sizeof(float), full.native());
          }
          __syncwarp();
          ring.advance(kKeyWarps);
        }
        to_skip = block - blocks.end;
      });
}

}  // namespace pagewarp::gpu::index
