// From a consumer's sums to memory, where the weights are on the M axis: the bias, the gate, and
// the way out through subtiles that TMA stores. The sums have features on their rows, and stmatrix
// turns them round for free.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "moe/sm90/gate.cuh"
#include "moe/sm90/tiled/config.cuh"
#include "moe/sm90/tiled/ragged_map.cuh"
#include "moe/sm90/widen.cuh"
#include "runtime/sm90/named_barriers.cuh"

namespace pagewarp::experts::tiled {

PAGEWARP_DEVICE void sync_consumer(int index) {
  ptx::named_barrier_sync(gpu::NamedBarriers<kConsumers>::kConsumerSync + index, kWarpgroupThreads);
}

/// Writes a consumer's part of a subtile whose rows are tokens. `pair(r, c)` gives the thread's
/// columns c and c + 1 of its row r, counted within the subtile and packed.
template <class View, class Pair>
PAGEWARP_DEVICE void write_subtile(View subtile, Pair pair) {
  constexpr bool kTransposes = View::kMajor == Major::row;
  const int lane = fresh_lane_index();
  const int feature = warp_first_row() + (lane & 8) + (kTransposes ? 0 : lane % 8);
  PAGEWARP_UNROLL
  for (int token = 0; token < View::kRows; token += 16) {
    const int c = token / kQuadThreads;
    const uint32_t pairs[]{pair(0, c), pair(1, c), pair(0, c + 2), pair(1, c + 2)};
    const uint32_t address =
        subtile.address +
        View::offset(token + lane / 16 * 8 + (kTransposes ? lane % 8 : 0), feature);
    kTransposes ? ptx::stmatrix_x4_transposed(address, pairs) : ptx::stmatrix_x4(address, pairs);
  }
}

/// The subtile of a weight gradient whose columns are contiguous.
template <class Config>
using SubtileByColumns = typename SharedTile<typename Config::Element, Config::kSubtileTokens,
                                             kFragmentRows, 1, Major::column>::View;

template <class Config>
class Epilogue {
  using T = typename Config::Element;
  using Subtile = typename Config::Subtiles::View;

 public:
  using Sums = Accumulator<Config::kTileTokens>[kHalves];

  struct Biases {
    float of[kHalves][kRowsPerThread]{};
  };

  PAGEWARP_DEVICE Epilogue(const Params& params, SharedMemory<Config>& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer) {}

  /// Ahead of the main loop, which hides their latency.
  PAGEWARP_DEVICE Biases read_biases(const Tile& tile) const {
    Biases biases;
    if (params_.product.weights.bias.data == nullptr) return biases;
    PAGEWARP_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        biases.of[half][r] = read_bias<T>(params_.product.weights, tile.expert, half,
                                          first_feature(tile) + fresh_fragment_row(r));
      }
    }
    return biases;
  }

  PAGEWARP_DEVICE void run(const Tile& tile, const Sums& sums, const Biases& biases) {
    const Product& product = params_.product;
    const int tokens = uniform(Config::kSumsPlaces ? tile.height : tile.places.size());
    if (uniform(first_feature(tile)) >= product.weights.half_rows) return;
    PAGEWARP_UNROLL
    for (int token = 0; token < Config::kTileTokens; token += Subtile::kRows) {
      if (token >= tokens) break;
      const auto sum = [&](int half, int r, int c) {
        const float value = sums[half](r, token / kQuadThreads + c);
        return Config::kPass == Pass::forward
                   ? fmaf(value, kSumFactor<Config::kFormat>, biases.of[half][r])
                   : value;
      };
      if (product.halves.data != nullptr) {
        PAGEWARP_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          send(tile, params_.halves_map, token, half,
               [&](int r, int c) { return sum(half, r, c); });
        }
      }
      if (Config::kPass == Pass::forward && product.gated.data != nullptr) {
        send(tile, params_.gated_map, token, 0, [&](int r, int c) {
          return GateAt(product.gate, sum(0, r, c), sum(1, r, c)).value();
        });
      }
    }
  }

  /// Shared memory must outlive the stores that read it.
  PAGEWARP_DEVICE void finish() const {
    if (is_storer()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

 private:
  PAGEWARP_DEVICE int first_feature(const Tile& tile) const {
    return tile.first_feature + (Config::kPingPong ? 0 : consumer_ * kFragmentRows);
  }

  PAGEWARP_DEVICE bool is_storer() const { return is_first_warp_ && ptx::elect_one(); }

  /// One barrier says both that this subtile is written and that the next may be.
  template <class Value>
  PAGEWARP_DEVICE void send(const Tile& tile, const CUtensorMap& map, int token, int half,
                            Value value) {
    const Subtile subtile = shared_.subtiles[consumer_][next_.stage];
    next_.advance();
    const auto pair = [&](int r, int c) { return ptx::pack<T>(value(r, c), value(r, c + 1)); };
    const bool by_columns = Config::kSumsPlaces && params_.product.major == Major::row;
    by_columns ? write_subtile(SubtileByColumns<Config>{subtile.address}, pair)
               : write_subtile(subtile, pair);
    fence_tile_writes();
    if (is_storer()) {
      cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Config::kSubtileStages - 2>{});
    }
    __syncwarp();
    sync_consumer(consumer_);

    if (is_storer()) {
      const int feature = first_feature(tile);
      if constexpr (Config::kSumsPlaces) {
        const int column = tile.first_column + token;
        ptx::tma_store(
            &params_.weight_map,
            {by_columns ? column : feature, by_columns ? feature : column, half, tile.expert},
            subtile.address);
      } else {
        const RaggedBox box({tile.places.begin + token, tile.places.end}, feature, half);
        ptx::tma_store(&map, box.at, subtile.address);
      }
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int consumer_;
  const bool is_first_warp_ = warp_index() % kWarpgroupWarps == 0;
  RingPosition<Config::kSubtileStages> next_;
};

}  // namespace pagewarp::experts::tiled
