// The two producer warps. One brings the weights by TMA. The other gathers the tile's tokens by
// cp.async, straight from their rows. Only that one has to wait for the grid before.
#pragma once

#include <cstdint>

#include "moe/sm90/streaming/tile_scheduler.cuh"
#include "moe/sm90/weight_map.cuh"

namespace pagewarp::experts::streaming {

template <class Config>
inline constexpr int kFillArrivals = 1 + (Config::kIsFp8 ? 2 : 1) * kWarpThreads;

/// A stage's cells, from `first_cell` along the depth: a box for each split. One thread calls it.
/// HBM is about a tenth faster under evict-first, even where a second tile reads the same lines.
template <class Config>
PAGEWARP_DEVICE void copy_cells(const Params& params, Split split, uint32_t target,
                                const Tile& tile, int first_cell, Barrier& full) {
  constexpr int kCellWidth = Config::kIsPacked
                                 ? ChunkLayout<Config::kFormat, Config::kCellChunks>::kPanelWidth
                                 : Config::kCellDepth;
  const int line = Config::kIsPacked ? tile.first_feature / kChunkRows : tile.first_feature;
  const int box_bytes = split.warps() * kHalves * Config::kHalfCellBytes;
  const int boxes = lesser(split.count(), params.cells - first_cell);
  full.arrive_expecting(boxes * box_bytes);
#pragma unroll 1
  for (int box = 0; box < boxes; ++box) {
    ptx::tma_load(target + box * box_bytes, &params.weight_maps[split.bits],
                  {(first_cell + box) * kCellWidth, line, 0, tile.expert},
                  ptx::shared_address(&full), ptx::L2Policy::evict_first());
  }
}

template <class Config>
PAGEWARP_DEVICE void load_weights(const Params& params, Split split, SharedMemory<Config>& shared) {
  const Matrices& weights = params.product.weights;
  const int lane = lane_index();
  const int warp = lane / kHalves;  // Whose FP8 scale this lane brings.
  PipelineWriter writer(shared.pipeline);
  TileScheduler(params, split, shared).for_each([&](const Tile& tile) {
    const int feature = tile.first_feature + split.rank_of(warp) * kCellFeatures;
    const float* scales = weights.scales_of(
        tile.expert, weights.row(lane % kHalves, lesser(feature, weights.half_rows - 1)));
#pragma unroll 1
    for (int cell = 0; cell < params.cells; cell += split.count()) {
      const auto [stage, full] = writer.acquire();
      if (ptx::elect_one()) {
        if (cell == 0) shared.tiles[stage] = tile;
        copy_cells<Config>(params, split, ptx::shared_address(shared.weights[stage]), tile, cell,
                           full);
      }
      __syncwarp();
      if constexpr (Config::kIsFp8) {
        if (warp < kConsumerWarps) {
          ptx::cp_async_4(ptx::shared_address(shared.scales[stage]) + lane * sizeof(float),
                          scales + lesser(cell + split.index_of(warp), params.cells - 1),
                          /*zeros=*/false);
        }
        full.arrive_after_copies();
      }
    }
  });
  ptx::cp_async_wait_all();  // The arrivals are this warp's own.
}

/// Calls `work(i)` for each i below `count`, and perhaps one more. It is unrolled, and in pairs so
/// that their latencies overlap.
template <int kMost, class Work>
PAGEWARP_DEVICE void for_each_copy(int count, Work work) {
  PAGEWARP_UNROLL
  for (int i = 0; i < kMost; ++i) {
    if (i % 2 == 0 && i >= count) break;
    work(i);
  }
}

/// A tile mostly has a token or two, and only those are copied, with zeros past the depth. The rest
/// of the buffer may hold anything, since its columns of the product are never stored.
template <class Config>
PAGEWARP_DEVICE void load_tokens(const Params& params, Split split, SharedMemory<Config>& shared) {
  // The lanes take the stage's vectors in order, so one instruction may copy several tokens.
  constexpr int kCellVectors = Config::kCellDepth / kVectorFeatures;
  constexpr int kMostCopies = kStreamingTokens * kCellVectors / kWarpThreads;
  const auto vector = [](int copy) { return copy * kWarpThreads + lane_index(); };
  const auto token = [&](int copy) { return vector(copy) / kCellVectors >> split.bits; };
  const int stage_depth = Config::kCellDepth << split.bits;
  const Rows& in = params.product.in;
  const int depth = params.product.weights.depth;

  PipelineWriter writer(shared.pipeline);
  TileScheduler(params, split, shared).for_each([&](const Tile& tile) {
    const int copies = ceil_div(tile.tokens * kCellVectors << split.bits, kWarpThreads);
    uint32_t rows[kMostCopies];
    for_each_copy<kMostCopies>(copies, [&](int copy) {
      const int place = tile.first_place + lesser(token(copy), tile.tokens - 1);
      rows[copy] = params.per_row.quotient(shared.route_at[place]);
    });
#pragma unroll 1
    for (int first = 0; first < depth; first += stage_depth) {
      const auto [stage, full] = writer.acquire();
      for_each_copy<kMostCopies>(copies, [&](int copy) {
        const int column = first + (vector(copy) * kVectorFeatures & (stage_depth - 1));
        const uint32_t offset = vector(copy) * 16 + token(copy) * Config::kTokenPadding;
        ptx::cp_async_16(ptx::shared_address(shared.tokens[stage]) + offset,
                         ptx::row_address(in.data + 2 * column, rows[copy], in.stride),
                         /*zeros=*/column >= depth || token(copy) >= tile.tokens);
      });
      full.arrive_after_copies();
    }
  });
  ptx::cp_async_wait_all();
}

}  // namespace pagewarp::experts::streaming
