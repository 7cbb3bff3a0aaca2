// One warp's attention of up to 16 query rows over its chunks of keys, by mma.sync, with operands
// that go straight from global memory to the registers.
//
// A lane loads runs of 16 bytes, which are not the columns that mma.sync expects of it. But the
// order of a product's terms is free as long as queries and keys agree, and so is the order of the
// values' columns, which `store` undoes.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/sm90/common/row_state.cuh"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/single/shape.hpp"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::fwd::single {

/// Run `kLanes * i + lane` of a row, for each i. They are zeros past its width, or for no row.
template <int kWidth, int kLanes>
struct Runs {
  static constexpr int kCount = kWidth / kRunWidth / kLanes;
  uint32_t pairs[kCount * kRunWidth / 2];

  PAGEWARP_DEVICE void load(const char* row, int width, int lane) {
    PAGEWARP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int run = kLanes * i + lane;
      const auto [x, y, z, w] = ptx::load_if(row != nullptr && run * kRunWidth < width,
                                             reinterpret_cast<const float4*>(row) + run, {});
      pairs[4 * i] = __float_as_uint(x);
      pairs[4 * i + 1] = __float_as_uint(y);
      pairs[4 * i + 2] = __float_as_uint(z);
      pairs[4 * i + 3] = __float_as_uint(w);
    }
  }
};

template <class T, int kWidth>
class WarpAttention {
  static constexpr int kQuads = kWarpThreads / kQuadThreads;

 public:
  /// The thread's row `r` of the tile. One that is not in use is null, and sees nothing.
  PAGEWARP_DEVICE void set_row(int r, const char* query, int width, Range visible) {
    queries_[r].load(query, width, quad_lane());
    visible_[r] = visible;
  }

  /// `own_row` is what `ChunkFinder` gave this lane.
  PAGEWARP_DEVICE void load(const Problem& problem, const char* own_row) {
    PAGEWARP_UNROLL
    for (int half = 0; half < 2; ++half) {
      keys_[half].load(from_lane(own_row, quad() + kQuads * half), problem.k.width, quad_lane());
    }
    PAGEWARP_UNROLL
    for (int c = 0; c < Scores::kColumnsPerThread; ++c) {
      values_[c].load(from_lane(own_row, kChunkKeys + fragment_column(c)), problem.v.width, quad());
    }
  }

  PAGEWARP_DEVICE void attend(const LogitMap& map, int first_key) {
    Scores scores = multiply_keys();
    shape_scores(scores, map);
    float factors[kRowsPerThread];
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      mask_row(scores, r, {visible_[r].begin - first_key, visible_[r].end - first_key});
      factors[r] = weigh(scores, r, map.outer);
    }
    RegisterTile<T, kChunkKeys> weights;
    weights.round_from(scores);
    add_values(weights, factors);
  }

  /// Leaves a state for each of the first `rows` rows, from `first_state` on.
  PAGEWARP_DEVICE void store(const States& states, int first_state, int rows) const {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const int row = quad() + kQuads * r;
      const float2 total{totals_[r].reference, quad_sum(totals_[r].sum)};
      if (row >= rows) continue;
      *states.total(first_state + row) = total;
      PAGEWARP_UNROLL
      for (int i = 0; i < 2 * kColumnsInHand; i += 4) {
        const int own = i % kColumnsInHand;
        const int side = i / kColumnsInHand;
        const int run = own / kRunWidth * kQuads + 2 * quad_lane() + side;
        const auto sum = [&](int next) { return output_[own + next][2 * r + side]; };
        if (run * kRunWidth < states.width) {
          *reinterpret_cast<float4*>(states.sums(first_state + row) + run * kRunWidth +
                                     own % kRunWidth) = {sum(0), sum(1), sum(2), sum(3)};
        }
      }
    }
  }

 private:
  using Scores = Accumulator<kChunkKeys>;
  static constexpr int kColumnsInHand = kWidth / kQuads;  ///< Of each of a thread's values.

  PAGEWARP_DEVICE static int quad() { return lane_index() / kQuadThreads; }
  PAGEWARP_DEVICE static int quad_lane() { return lane_index() % kQuadThreads; }

  PAGEWARP_DEVICE Scores multiply_keys() const {
    float halves[2][4]{};
    PAGEWARP_UNROLL
    for (int i = 0; i < kWidth / kQuadThreads / 2; i += 2) {
      const uint32_t left[]{queries_[0].pairs[i], queries_[1].pairs[i], queries_[0].pairs[i + 1],
                            queries_[1].pairs[i + 1]};
      ptx::mma_16x8x16<T>(halves[0], left, &keys_[0].pairs[i]);
      ptx::mma_16x8x16<T>(halves[1], left, &keys_[1].pairs[i]);
    }
    Scores scores;
    PAGEWARP_UNROLL
    for (int i = 0; i < Scores::kValues; ++i) scores.values[i] = halves[i / 4][i % 4];
    return scores;
  }

  /// Turns a row's scores into weights. Returns what its output so far must be multiplied by.
  PAGEWARP_DEVICE float weigh(Scores& scores, int r, float scale) {
    auto& [reference, sum] = totals_[r];
    float peak = reference;
    PAGEWARP_UNROLL
    for (int c = 0; c < Scores::kColumnsPerThread; ++c) {
      scores(r, c) = __fmul_rn(scores(r, c), scale);
      peak = fmaxf(peak, scores(r, c));
    }
    peak = quad_max(peak);
    const float shift = peak == -INFINITY ? 0 : peak;
    const float factor = natural_exp(reference - shift);
    reference = peak;
    sum *= factor;
    PAGEWARP_UNROLL
    for (int c = 0; c < Scores::kColumnsPerThread; ++c) {
      scores(r, c) = natural_exp(scores(r, c) - shift);
      sum += scores(r, c);
    }
    return factor;
  }

  /// Each chunk's product starts from zero, because the tensor cores' adder truncates.
  PAGEWARP_DEVICE void add_values(const RegisterTile<T, kChunkKeys>& weights,
                                  const float (&factors)[kRowsPerThread]) {
    PAGEWARP_UNROLL
    for (int column = 0; column < kColumnsInHand; ++column) {
      const auto of_two_keys = [&](int c) {
        return __byte_perm(values_[c].pairs[column / 2], values_[c + 1].pairs[column / 2],
                           column % 2 == 0 ? 0x5410 : 0x7632);
      };
      const uint32_t right[]{of_two_keys(0), of_two_keys(2)};
      float product[4]{};
      ptx::mma_16x8x16<T>(product, weights.pairs, right);
      PAGEWARP_UNROLL
      for (int i = 0; i < 4; ++i) {
        output_[column][i] = fmaf(output_[column][i], factors[i / 2], product[i]);
      }
    }
  }

  Runs<kWidth, kQuadThreads> queries_[kRowsPerThread];
  Runs<kWidth, kQuadThreads> keys_[2];
  Runs<kWidth, kQuads> values_[Scores::kColumnsPerThread];
  Range visible_[kRowsPerThread];
  RowTotal totals_[kRowsPerThread]{RowTotal::of_no_keys(), RowTotal::of_no_keys()};
  float output_[kColumnsInHand][4]{};
};

}  // namespace pagewarp::gpu::fwd::single
