// The epilogue that takes the inner activation's gradient back through the gate.
//
// Under the other consumer's main loop, it reads the pre-activation, and writes its gradient and
// the weighted activation. The sums are first turned round in shared memory, so that a thread has
// whole vectors of those.
#pragma once

#include <cstdint>

#include "moe/sm90/tiled/epilogue.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
class GateBackwardEpilogue {
  using T = typename Config::Element;
  using Subtile = typename Config::Subtiles::View;
  static constexpr int kRowLanes = Subtile::kColumns / kVectorFeatures;
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kRowLanes;
  static constexpr int kRows = Subtile::kRows / kRowsAtOnce;  ///< Of a thread, in a subtile.
  static constexpr int kPairs = Config::kTileTokens / kQuadThreads;
  static constexpr int kSubtilePairs = Subtile::kRows / kQuadThreads;
  static_assert(Config::kPingPong && kHalves * Config::kTileFeatures == kPartFeatures);

 public:
  PAGEWARP_DEVICE GateBackwardEpilogue(const Params& params, SharedMemory<Config>& shared,
                                       int consumer)
      : product_(params.product),
        arrays_(params.gate_backward),
        subtiles_(shared.subtiles[consumer]),
        consumer_(consumer) {}

  PAGEWARP_DEVICE void run(const Tile& tile, const typename Epilogue<Config>::Sums& sums) const {
    if (uniform(tile.first_feature) >= product_.weights.half_rows) return;
    RegisterTile<T, Config::kTileTokens> rounded[kHalves];
    PAGEWARP_UNROLL
    for (int half = 0; half < kHalves; ++half) rounded[half].round_from(sums[half]);

    const int end = uniform(tile.places.end);
#pragma unroll 1
    for (int first = uniform(tile.places.begin); first < end; first += Subtile::kRows) {
      Row rows[kRows];
      PAGEWARP_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = read_row(tile, first + own_row(i));

      sync_consumer(consumer_);  // The last subtiles have been read.
      PAGEWARP_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        uint32_t* pairs = rounded[half].pairs;
        write_subtile(subtiles_[half], [&](int r, int c) { return pairs[c + r]; });
        // Registers have no run-time index, and unrolling would flood the instruction cache.
        PAGEWARP_UNROLL
        for (int i = kSubtilePairs; i < kPairs; ++i) pairs[i - kSubtilePairs] = pairs[i];
      }
      sync_consumer(consumer_);

      PAGEWARP_UNROLL
      for (int i = 0; i < kRows; ++i) write_row(tile, first + own_row(i), own_row(i), rows[i]);
    }
  }

 private:
  /// The thread's vectors of a place's pre-activation. The halves are those of the inner features.
  struct Row {
    uint4 g[kHalves];
    uint4 u[kHalves];
    float weight;
  };

  PAGEWARP_DEVICE static int own_row(int i) {
    return i * kRowsAtOnce + fresh_thread_index() % kWarpgroupThreads / kRowLanes;
  }
  PAGEWARP_DEVICE static int own_column() {
    return fresh_thread_index() % kRowLanes * kVectorFeatures;
  }
  PAGEWARP_DEVICE int half_vectors() const { return product_.weights.half_rows / kVectorFeatures; }
  PAGEWARP_DEVICE static int own_vector(const Tile& tile) {
    return (tile.first_feature + own_column()) / kVectorFeatures;
  }

  /// Past the tile, it reads what lies at the edge.
  PAGEWARP_DEVICE Row read_row(const Tile& tile, int place) const {
    place = lesser(place, tile.places.end - 1);
    const uint4* own =
        vectors_of(arrays_.preactivation, place) + lesser(own_vector(tile), half_vectors() - 1);
    Row row;
    PAGEWARP_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      row.g[half] = __ldcs(own + half * half_vectors());
      row.u[half] = __ldcs(own + (kHalves + half) * half_vectors());
    }
    row.weight = arrays_.weight_at[place];
    return row;
  }

  PAGEWARP_DEVICE void write_row(const Tile& tile, int place, int subtile_row,
                                 const Row& row) const {
    const bool is_live = place < tile.places.end && own_vector(tile) < half_vectors();
    uint4* const d_preactivation = vectors_of(arrays_.d_preactivation, place) + own_vector(tile);
    uint4* const weighted_inner = vectors_of(arrays_.weighted_inner, place) + own_vector(tile);
    float d_weight = 0;
    PAGEWARP_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const Vector d = Vector::unpack<T>(
          reinterpret_cast<const uint4&>(subtiles_[half](subtile_row, own_column())));
      Vector g = Vector::unpack<T>(row.g[half]);
      Vector u = Vector::unpack<T>(row.u[half]);
      Vector inner;
      PAGEWARP_UNROLL
      for (int i = 0; i < kVectorFeatures; ++i) {
        const GateAt gate(product_.gate, g.values[i], u.values[i]);
        d_weight = fmaf(d.values[i], gate.value(), d_weight);
        inner.values[i] = row.weight * gate.value();
        g.values[i] = row.weight * d.values[i] * gate.by_g();
        u.values[i] = row.weight * d.values[i] * gate.by_u();
      }
      ptx::store_if(is_live, d_preactivation + half * half_vectors(), g.pack<T>());
      ptx::store_if(is_live, d_preactivation + (kHalves + half) * half_vectors(), u.pack<T>());
      ptx::store_if(is_live, weighted_inner + half * half_vectors(), inner.pack<T>());
    }

    if (!is_live) d_weight = 0;
    PAGEWARP_UNROLL
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
      d_weight += __shfl_xor_sync(kWholeWarp, d_weight, distance);
    }
    ptx::store_if(is_live && own_column() == 0,
                  arrays_.d_weight_parts + int64_t{place} * arrays_.parts +
                      tile.first_feature / Config::kTileFeatures,
                  d_weight);
  }

  const Product& product_;
  const GateBackward& arrays_;
  typename Config::Subtiles& subtiles_;
  const int consumer_;
};

}  // namespace pagewarp::experts::tiled
