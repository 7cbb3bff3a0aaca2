// The loader warp: streams each tile's inputs and weights through one pipeline. In a cluster, each
// CTA reads half of the inputs and multicasts it.
#pragma once

#include <cstdint>

#include "gemm/sm90/params.cuh"

namespace pagewarp::gemm {

template <class Config>
class Loader {
  using Inputs = typename Config::InputTile::View;
  using Weights = typename Config::WeightTile::View;
  static constexpr Shape kShape = Config::kShape;
  /// A box is this wide on the contiguous axis.
  static constexpr int kPanelWidth = Inputs::Layout::kPanelWidth;
  static_assert(Weights::Layout::kPanelWidth == kPanelWidth);

 public:
  PAGEWARP_DEVICE Loader(const Params& params, SharedMemory<Config>& shared)
      : shared_(shared), cluster_size_(params.tiling.cluster_size), writer_(shared.pipeline) {}

  PAGEWARP_DEVICE void run() {
    // Fetching a work id and describing its tile take less time than multiplying this much.
    constexpr int kLookaheadBlocks = 1024 / kShape.block_depth;
    shared_.queue.for_each([&](const WorkItem& queued) {
      const WorkItem item = queued;
      const int blocks = item.blocks(kShape.block_depth);
      const int request_block =
          item.opens_run ? clamped(blocks * (1 + item.later_in_run) - kLookaheadBlocks, 0, blocks)
                         : -1;
#pragma unroll 1
      for (int block = 0;; ++block) {
        if (block == request_block) shared_.queue.mailbox.request_next();
        if (block == blocks) break;
        const auto [stage, full] = writer_.acquire();
        if (ptx::elect_one()) load_block(item, block * kShape.block_depth, stage, full);
        __syncwarp();
      }
    });
  }

 private:
  PAGEWARP_DEVICE void load_block(const WorkItem& item, int depth, int stage, Barrier& full) const {
    constexpr int kLineBytes = kShape.block_depth * sizeof(typename Config::Element);
    full.arrive_expecting((kTileFeatures + item.height) * kLineBytes);
    const uint32_t barrier = ptx::shared_address(&full);

    const auto policy =
        item.streams_weights ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
    PAGEWARP_UNROLL
    for (int slab = 0; slab < kTileSlabs; ++slab) {
      for_each_box(shared_.weights[stage * kTileSlabs + slab], 0, item.slab_features[slab], depth,
                   [&](uint32_t to, const int32_t (&at)[2]) {
                     ptx::tma_load(to, item.maps + kWeightMap, at, barrier, policy);
                   });
    }

    const int box_tokens =
        Inputs::kMajor == Major::row ? item.height >> (cluster_size_ - 1) : kPanelWidth;
#pragma unroll 1
    for (int token = cluster_rank() * box_tokens; token < item.height;
         token += cluster_size_ * box_tokens) {
      for_each_box(
          shared_.inputs[stage], token, token, depth, [&](uint32_t to, const int32_t (&at)[2]) {
            if (cluster_size_ > 1) {
              ptx::tma_multicast(to, item.maps + kInputMap, at, barrier, 0b11,
                                 ptx::L2Policy::normal());
            } else {
              ptx::tma_load(to, item.maps + kInputMap, at, barrier, ptx::L2Policy::normal());
            }
          });
    }
  }

  /// The boxes that bring a block of depth, from the matrix's `row` to the tile's `tile_row`.
  template <class View, class Issue>
  PAGEWARP_DEVICE static void for_each_box(View tile, int tile_row, int row, int depth,
                                           Issue issue) {
    if constexpr (View::kMajor == Major::row) {
      PAGEWARP_UNROLL
      for (int column = 0; column < View::kColumns; column += kPanelWidth) {
        issue(tile.address + View::offset(tile_row, column), {depth + column, row});
      }
    } else {
      issue(tile.address + View::offset(tile_row, 0), {row, depth});
    }
  }

  SharedMemory<Config>& shared_;
  const int cluster_size_;
  PipelineWriter<kShape.stages> writer_;
};

}  // namespace pagewarp::gemm
