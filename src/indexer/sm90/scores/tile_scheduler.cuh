// Stream-K for the scores. The blocks of all tiles are numbered end to end, and each CTA takes an
// equal range. A score depends on no other key, so a range may end anywhere and nothing is merged.
#pragma once

#include <cstdint>

#include "indexer/sm90/scores/config.cuh"

namespace pagewarp::gpu::index {

/// Neighbouring queries of one sequence, which share their keys.
struct RowTile {
  QueryToken first;
  int first_row;  ///< In the pass.
  int rows;
  int keys;  ///< That any of its rows sees.

  PAGEWARP_DEVICE QueryToken token(int row) const {
    return {
        {first.slot.page, first.slot.token + row}, first.entry, first.index + row, first.length};
  }

  PAGEWARP_DEVICE int blocks(int top) const { return keys > top ? ceil_div(keys, kBlockKeys) : 0; }
};

template <int kTileRows>
class TileScheduler {
 public:
  PAGEWARP_DEVICE TileScheduler(const Pass& pass, ScoreMemory& shared)
      : pass_(pass), shared_(shared) {}

  /// Every thread of the CTA calls it. It ends by synchronising.
  PAGEWARP_DEVICE void count_blocks() const {
    int earlier = 0;
#pragma unroll 1
    for (int first = 0; first < pass_.rows; first += blockDim.x) {
      const int row = first + threadIdx.x;
      const int blocks = row < pass_.rows ? tile_at(row).blocks(pass_.problem.top) : 0;
      __syncwarp();
      const auto [before, total] = shared_.sums.of(blocks, lesser(pass_.rows - first, blockDim.x));
      if (row < pass_.rows) shared_.ends[row] = earlier + before + blocks;
      earlier += total;
      __syncthreads();
    }
  }

  /// Calls `work(tile, blocks)` for the CTA's range. A whole warp makes the call.
  template <class Work>
  PAGEWARP_DEVICE void for_each(Work work) const {
    const int total = uniform(shared_.ends[pass_.rows - 1]);
    const auto edge = [total](unsigned cta) { return static_cast<int>(total * cta / gridDim.x); };
#pragma unroll 1
    for (int next = edge(blockIdx.x); next < edge(blockIdx.x + 1);) {
      const int row = row_of(next);
      const int start = uniform(row == 0 ? 0 : shared_.ends[row - 1]);
      const int end = lesser(uniform(shared_.ends[row]), edge(blockIdx.x + 1));
      work(tile_at(row), Range{next - start, end - start});
      next = end;
    }
  }

 private:
  /// It has no keys unless a tile begins at `row`.
  PAGEWARP_DEVICE RowTile tile_at(int row) const {
    RowTile tile{.first = pass_.token(row), .first_row = row, .rows = 0, .keys = 0};
    const int into_tile = tile.first.index % kTileRows;
    if (!tile.first.is_used() || (into_tile != 0 && row != 0)) return tile;
    tile.rows = lesser(lesser(kTileRows - into_tile, tile.first.length - tile.first.index),
                       pass_.rows - row);
    PAGEWARP_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      tile.keys = greater(tile.keys, pass_.problem.visible(tile.token(lesser(i, tile.rows - 1))));
    }
    return tile;
  }

  /// The first row that ends after `block`: the count of those that do not.
  PAGEWARP_DEVICE int row_of(int block) const {
    int rows = 0;
#pragma unroll 4
    for (int row = lane_index(); row < pass_.rows; row += kWarpThreads) {
      rows += shared_.ends[row] <= block;
    }
    return __reduce_add_sync(kWholeWarp, rows);
  }

  const Pass& pass_;
  ScoreMemory& shared_;
};

}  // namespace pagewarp::gpu::index
