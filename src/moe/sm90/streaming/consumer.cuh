// A consumer warp: sums its cells over a tile's depth, and writes its eight features of each token.
#pragma once

#include "moe/sm90/gate.cuh"
#include "moe/sm90/streaming/cell.cuh"
#include "moe/sm90/streaming/tile_scheduler.cuh"
#include "runtime/sm90/named_barriers.cuh"

namespace pagewarp::experts::streaming {

inline constexpr int kSplitBarrier = gpu::NamedBarriers<0>::kConsumerSync;
inline constexpr int kPlacedBarrier = kSplitBarrier + 1;  ///< `route_at` is written.

template <class Config>
class Consumer {
  using T = typename Config::Element;

 public:
  PAGEWARP_DEVICE Consumer(const Params& params, Split split, SharedMemory<Config>& shared,
                           int warp)
      : params_(params), split_(split), shared_(shared), warp_(warp), stages_(shared.pipeline) {}

  PAGEWARP_DEVICE void run() {
    const int count = TileScheduler(params_, split_, shared_).tiles();
#pragma unroll 1
    for (int id = blockIdx.x; id < count; id += gridDim.x) {
      const int stage = stages_.wait();
      const Tile tile = shared_.tiles[stage];
      uniform(tile.tokens) > kMmaTokens ? run_tile<2>(tile, stage) : run_tile<1>(tile, stage);
    }
  }

 private:
  /// `stage` is the tile's first.
  template <int kGroups>
  PAGEWARP_DEVICE void run_tile(const Tile& tile, int stage) {
    const int split = split_.index_of(warp_);
    const int feature =
        tile.first_feature + split_.rank_of(warp_) * kCellFeatures + lane_index() / kQuadThreads;
    const Matrices& weights = params_.product.weights;
    const float2 bias{read_bias<T>(weights, tile.expert, 0, feature),
                      read_bias<T>(weights, tile.expert, 1, feature)};
    const Cell<Config, kGroups> cell(split_, shared_, warp_);

    Sums<kGroups> sums{};
#pragma unroll 1
    for (int left = weights.depth;; stage = stages_.wait()) {
      const int columns = left - split * Config::kCellDepth;
      if (columns > 0) cell.add(stage, columns, sums);
      stages_.release(stage);
      left -= split_.count() * Config::kCellDepth;
      if (left <= 0) break;
    }
    if (kGroups == 1 && split_.bits > 0) add_splits(sums[0], split);
    if (split == 0) write(tile, feature, bias, sums);
  }

  /// Into the first split's warps, in a fixed order.
  PAGEWARP_DEVICE void add_splits(float (&sums)[4], int split) const {
    ptx::named_barrier_sync(kSplitBarrier, kConsumerThreads);  // The last tile's have been read.
    shared_.split_sums[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    ptx::named_barrier_sync(kSplitBarrier, kConsumerThreads);
    if (split > 0) return;
    const int stride = kConsumerThreads >> split_.bits;
    for (int first = stride; first < kConsumerThreads; first += stride) {
      const float4 other = shared_.split_sums[first + threadIdx.x];
      sums[0] += other.x;
      sums[1] += other.y;
      sums[2] += other.z;
      sums[3] += other.w;
    }
  }

  template <int kGroups>
  PAGEWARP_DEVICE void write(const Tile& tile, int feature, float2 bias,
                             const Sums<kGroups>& sums) const {
    const Product& product = params_.product;
    const int half_rows = product.weights.half_rows;
    PAGEWARP_UNROLL
    for (int c = 0; c < 2 * kGroups; ++c) {
      const int token = fragment_column(c);
      const bool is_live = token < tile.tokens && feature < half_rows;
      const int place = tile.first_place + (is_live ? token : 0);
      const int route = shared_.route_at[place];
      const auto store = [&](char* row, int column, float value) {
        ptx::store_if(is_live, reinterpret_cast<uint16_t*>(row) + column,
                      static_cast<uint16_t>(ptx::pack<T>(value, 0)));
      };
      const float g = fmaf(sums[c / 2][c % 2], kSumFactor<Config::kFormat>, bias.x);
      const float u = fmaf(sums[c / 2][2 + c % 2], kSumFactor<Config::kFormat>, bias.y);
      const bool is_gated = product.gated.data != nullptr;
      if (is_gated) store(product.gated[route], feature, GateAt(product.gate, g, u).value());
      if (product.halves.data != nullptr) {
        char* const row = product.halves[is_gated ? place : route];
        store(row, feature, g);
        store(row, half_rows + feature, u);
      }
    }
  }

  const Params& params_;
  const Split split_;
  SharedMemory<Config>& shared_;
  const int warp_;
  PipelineReader<Config::kStages> stages_;
};

}  // namespace pagewarp::experts::streaming
