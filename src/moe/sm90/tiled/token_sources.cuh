// The ways in which a loader warp brings its share of a tile's tokens, block after block. Gathers
// read straight from the rows of the input, so no permuted copy of the tokens is ever made.
//
// In a cluster each CTA brings half of the tokens for both: TMA by multicast, and a gather through
// the forwarder. Rows of a stage past the tile's may hold anything, as their sums are never stored.
#pragma once

#include <cstdint>

#include "moe/sm90/tiled/config.cuh"
#include "moe/sm90/tiled/ragged_map.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::experts::tiled {

/// Rows that lie in the order of their places, by TMA.
template <class Config>
class TokenBoxes {
  static constexpr int kRows = Config::kBoxTokens;

 public:
  PAGEWARP_DEVICE TokenBoxes(const Params& params, SharedMemory<Config>& shared, const Tile& tile,
                             int loader)
      : params_(params),
        shared_(shared),
        loader_(loader),
        places_(gpu::from_lane(tile.places, 0)) {}

  PAGEWARP_DEVICE void copy(int stage, int block, Barrier& full, int other_bytes) const {
    if (!ptx::elect_one()) return;
    const int boxes = ceil_div(places_.size(), kRows);
    // Those of this loader and of its twin in the other CTA.
    full.arrive_expecting(other_bytes +
                          (boxes + kLoaders - 1 - loader_) / kLoaders * kRows * kLineBytes);
#pragma unroll 1
    for (int box = cluster_rank() * kLoaders + loader_; box < boxes;
         box += params_.cluster_size * kLoaders) {
      const RaggedBox from({places_.begin + box * kRows, places_.end}, block * Config::kDepth);
      const uint32_t to = shared_.tokens[stage][0].address + box * kRows * kLineBytes;
      const uint32_t barrier = ptx::shared_address(&full);
      if (params_.cluster_size > 1) {
        ptx::tma_multicast(to, &params_.token_map, from.at, barrier, 0b11, ptx::L2Policy::normal());
      } else {
        ptx::tma_load(to, &params_.token_map, from.at, barrier, ptx::L2Policy::normal());
      }
    }
  }

 private:
  const Params& params_;
  SharedMemory<Config>& shared_;
  const int loader_;
  const Range places_;
};

/// A gather's lines of 128 bytes. One instruction copies four, and the two loaders take turns, so
/// all of a lane's copies have the same place in the swizzle's period of eight.
struct GatherLanes {
  static constexpr int kLineLanes = kLineBytes / 16;
  static constexpr int kLines = kWarpThreads / kLineLanes;
  static constexpr int kPeriod = kLoaders * kLines;
  /// The copies whose rows one load of indices covers.
  static constexpr int kBatch = kWarpThreads / kLines;

  /// The lines of a stage that this CTA brings, out of so many.
  PAGEWARP_DEVICE static Range share(const Params& params, int lines) {
    const int own = lines >> (params.cluster_size - 1);
    return {cluster_rank() * own, (cluster_rank() + 1) * own};
  }

  /// The line, within a batch, whose index this lane holds.
  PAGEWARP_DEVICE static int held_line(int loader) {
    return lane_index() / kLines * kPeriod + loader * kLines + lane_index() % kLines;
  }

  PAGEWARP_DEVICE static uint32_t row_for(int copy, int held) {
    return __shfl_sync(kWholeWarp, held, copy % kBatch * kLines + lane_index() / kLineLanes);
  }

  PAGEWARP_DEVICE static int own_byte() { return lane_index() % kLineLanes * 16; }

  PAGEWARP_DEVICE static uint32_t target(int first_line, int loader) {
    using Period = SwizzledLayout<char, kPeriod, kLineBytes>;
    return first_line * kLineBytes +
           Period::offset(loader * kLines + lane_index() / kLineLanes, own_byte());
  }
};

/// A row of the input for each of the tile's places. The last is repeated up to the tile's height.
template <class Config>
class RowGather : GatherLanes {
  static constexpr int kCopies = Config::kTileTokens / kPeriod;
  static constexpr int kBatches = ceil_div(kCopies, kBatch);

 public:
  PAGEWARP_DEVICE RowGather(const Params& params, SharedMemory<Config>& shared, const Tile& tile,
                            int loader)
      : params_(params), shared_(shared) {
    const Range lines = share(params, uniform(tile.height));
    copies_ = lines.size() / kPeriod;
    target_ = target(lines.begin, loader);
    PAGEWARP_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      const int line = lines.begin + batch * kBatch * kPeriod + held_line(loader);
      rows_[batch] = shared.rows[lesser(line, Config::kTileTokens - 1)];
    }
  }

  PAGEWARP_DEVICE void copy(int stage, int block, Barrier& full, int other_bytes) const {
    if (ptx::elect_one()) full.arrive_expecting(other_bytes);
    __syncwarp();
    const Product& product = params_.product;
    const int byte = block * kLineBytes + own_byte();
    const bool is_past = byte >= product.weights.depth * int{sizeof(typename Config::Operand)};
    // In a uniform register, it would cost each address two more instructions.
    uint32_t stride = product.in.stride;
    ptx::pin(stride);
    constexpr int kTogether = 4;  // Whose shuffles overlap.
    PAGEWARP_UNROLL
    for (int first = 0; first < kCopies; first += kTogether) {
      if (first >= copies_) break;
      uint32_t rows[kTogether];
      PAGEWARP_UNROLL
      for (int i = 0; i < kTogether; ++i) rows[i] = row_for(first + i, rows_[first / kBatch]);
      PAGEWARP_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (first + i >= copies_) continue;
        ptx::cp_async_16(
            shared_.tokens[stage][0].address + target_ + (first + i) * kPeriod * kLineBytes,
            ptx::row_address(product.in.data + byte, rows[i], stride), is_past);
      }
    }
  }

 private:
  const Params& params_;
  SharedMemory<Config>& shared_;
  int copies_;
  uint32_t target_;
  int rows_[kBatches];
};

/// For a weight gradient: the tile's columns of a row for each of a block's places, and zeros past
/// the expert's last. Each stage's copies also bring the rows for that stage's next lap.
template <class Config>
class DepthGather : GatherLanes {
  using Layout = typename Config::TokenStage::Layout;

 public:
  PAGEWARP_DEVICE DepthGather(const Params& params, SharedMemory<Config>& shared, const Tile& tile,
                              int loader)
      : params_(params),
        shared_(shared),
        places_(gpu::from_lane(tile.places, 0)),
        first_line_(share(params, Config::kDepth).begin + loader * kLines),
        target_(target(share(params, Config::kDepth).begin, loader)),
        start_(params.product.in.data + 2 * tile.first_column + own_byte()),
        bytes_(2 * lesser(params.product.weights.depth - tile.first_column, tile.height) -
               own_byte()) {}

  PAGEWARP_DEVICE void copy(int stage, int block, Barrier& full, int other_bytes) const {
    if (ptx::elect_one()) full.arrive_expecting(other_bytes);
    __syncwarp();
    int* const later_rows = shared_.later_rows + stage * Config::kDepth;
    const int* rows = block < Config::kStages ? shared_.rows + block * Config::kDepth : later_rows;
    const int lines = Config::kDepth >> (params_.cluster_size - 1);
    const int places = places_.size() - block * Config::kDepth;
    constexpr int kTogether = Config::kDepth / kMostClusterSize / kPeriod;
#pragma unroll 1
    for (int first = 0; first < lines; first += kTogether * kPeriod) {
      const int line = first_line_ + first + lane_index() / kLineLanes;
      const uint32_t to = shared_.tokens[stage][0].address + target_ + first * kLineBytes;
      // Past the last place a row may be anything, since a copy of zeros reads nothing.
      const char* sources[kTogether];
      PAGEWARP_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        sources[i] = ptx::row_address(start_, rows[line + i * kPeriod], params_.product.in.stride);
      }
      PAGEWARP_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        PAGEWARP_UNROLL
        for (int panel = 0; panel < Layout::kPanels; ++panel) {
          if (panel * kLineBytes >= bytes_) continue;
          ptx::cp_async_16(to + panel * Layout::kPanelBytes + i * kPeriod * kLineBytes,
                           sources[i] + panel * kLineBytes, /*zeros=*/line + i * kPeriod >= places);
        }
      }
    }

    __syncwarp();
    const int line = first_line_ + held_line(0);
    const int later = (block + Config::kStages) * Config::kDepth + line;
    if (held_line(0) < lines && later < places_.size()) {
      ptx::cp_async_4(ptx::shared_address(later_rows + line),
                      params_.places.token_at + places_.begin + later, /*zeros=*/false);
    }
  }

 private:
  const Params& params_;
  SharedMemory<Config>& shared_;
  const Range places_;
  const int first_line_;  ///< Of this warp.
  const uint32_t target_;
  const char* const start_;
  const int bytes_;  ///< From there to the tile's end.
};

}  // namespace pagewarp::experts::tiled
