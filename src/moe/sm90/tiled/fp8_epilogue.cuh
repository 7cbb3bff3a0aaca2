// From an FP8 consumer's sums to memory: the bias, the gate, and the next product's quantisation.
//
// A quad has a token's whole block of features, so its scale takes two shuffles. Each warp sends
// out its own 16 tokens by TMA, and waits for no other.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "moe/sm90/gate.cuh"
#include "moe/sm90/quantise.cuh"
#include "moe/sm90/tiled/config.cuh"
#include "moe/sm90/tiled/ragged_map.cuh"

namespace pagewarp::experts::tiled {

/// The same bytes as a 16-bit subtile, which hold all of a tile's features in FP8.
using Fp8Subtile = SharedTile<Fp8, kWarpRows, kScaleBlock>::View;

template <class Config>
class Fp8Epilogue {
  using T = typename Config::Element;
  using Subtile = typename Config::Subtiles::View;
  using Half = Accumulator<Config::kTileFeatures>;

 public:
  using Sums = Half[kHalves];

  PAGEWARP_DEVICE Fp8Epilogue(const Params& params, SharedMemory<Config>& shared)
      : params_(params), shared_(shared) {}

  PAGEWARP_DEVICE void run(const Tile& tile, Sums& sums) {
    const Product& product = params_.product;
    const int feature = uniform(tile.first_feature);
    const Range places{uniform(tile.places.begin) + warp_ * kWarpRows, uniform(tile.places.end)};
    if (places.empty() || feature >= product.weights.half_rows) return;
    if (product.weights.bias.data != nullptr) add_bias(tile, sums);

    if (product.halves.data != nullptr) {
      PAGEWARP_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        send_16_bits(params_.halves_map, places, feature, half, sums[half]);
      }
      return;
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < Half::kValues; ++i) {
      sums[0].values[i] = GateAt(product.gate, sums[0].values[i], sums[1].values[i]).value();
    }
    product.gated.scales != nullptr ? send_quantised(places, feature, sums[0])
                                    : send_16_bits(params_.gated_map, places, feature, 0, sums[0]);
  }

  /// Shared memory must outlive the stores that read it.
  PAGEWARP_DEVICE void finish() const {
    if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

 private:
  /// Each lane reads a few features' biases, and passes them on.
  PAGEWARP_DEVICE void add_bias(const Tile& tile, Sums& sums) const {
    PAGEWARP_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      PAGEWARP_UNROLL
      for (int first = 0; first < Config::kTileFeatures; first += kWarpThreads) {
        const float own = read_bias<T>(params_.product.weights, tile.expert, half,
                                       tile.first_feature + first + lane_index());
        PAGEWARP_UNROLL
        for (int c = 0; c < kWarpThreads / kQuadThreads; ++c) {
          const float bias = __shfl_sync(kWholeWarp, own, fragment_column(c));
          PAGEWARP_UNROLL
          for (int r = 0; r < kRowsPerThread; ++r) sums[half](r, first / kQuadThreads + c) += bias;
        }
      }
    }
  }

  PAGEWARP_DEVICE void send_16_bits(const CUtensorMap& map, Range places, int feature, int half,
                                    const Half& sums) {
    PAGEWARP_UNROLL
    for (int first = 0; first < Config::kTileFeatures; first += Subtile::kColumns) {
      send(map, RaggedBox(places, feature + first, half), [&](uint32_t subtile) {
        const int lane = fresh_lane_index();
        const uint32_t own = Subtile::offset(lane % 16, lane / 16 * 8);
        PAGEWARP_UNROLL
        for (int column = 0; column < Subtile::kColumns; column += 16) {
          const float* values = &sums.values[(first + column) / 2];
          const auto pair = [&](int i) { return ptx::pack<T>(values[2 * i], values[2 * i + 1]); };
          const uint32_t pairs[]{pair(0), pair(1), pair(2), pair(3)};
          ptx::stmatrix_x4(subtile + Subtile::Layout::offset_after(own, column), pairs);
        }
      });
    }
  }

  PAGEWARP_DEVICE void send_quantised(Range places, int feature, const Half& inner) {
    const Activations& gated = params_.product.gated;
    send(params_.gated_map, RaggedBox(places, feature), [&](uint32_t subtile) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        float largest = 0;
        PAGEWARP_UNROLL
        for (int c = 0; c < Half::kColumnsPerThread; ++c)
          largest = fmaxf(largest, fabsf(inner(r, c)));
        const float scale = fp8_scale(quad_max(largest));
        const float factor = ptx::reciprocal(scale);

        const int row = fresh_fragment_row(r) % kWarpRows;
        const int64_t place = places.begin + row;
        ptx::store_if(place < places.end && lane_index() % kQuadThreads == 0,
                      gated.scales + place * gated.row_scales + feature / kScaleBlock, scale);
        const uint32_t own = Fp8Subtile::offset(row, fragment_column(0));
        PAGEWARP_UNROLL
        for (int c = 0; c < Half::kColumnsPerThread; c += 2) {
          const uint32_t address =
              subtile + Fp8Subtile::Layout::offset_after(own, c * kQuadThreads);
          ptx::shared_at<uint16_t>(address) =
              to_fp8(inner(r, c) * factor, inner(r, c + 1) * factor);
        }
      }
    });
  }

  template <class Write>
  PAGEWARP_DEVICE void send(const CUtensorMap& map, const RaggedBox& box, Write write) {
    const uint32_t subtile = shared_.subtiles[warp_][next_.stage].address;
    next_.advance();
    if (ptx::elect_one()) {
      cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Config::kSubtileStages - 1>{});
    }
    __syncwarp();
    write(subtile);
    fence_tile_writes();
    __syncwarp();
    if (ptx::elect_one()) {
      ptx::tma_store(&map, box.at, subtile);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int warp_ = warp_index() - kWarpgroupWarps;  ///< Among both consumers'.
  RingPosition<Config::kSubtileStages> next_;
};

}  // namespace pagewarp::experts::tiled
