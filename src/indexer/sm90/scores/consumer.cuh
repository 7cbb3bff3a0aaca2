// A consumer of the score kernel: 64 keys of each block against the tile's queries. The two play
// ping-pong, so that one sums over heads while the tensor cores work for the other.
#pragma once

#include "indexer/sm90/scores/tile_scheduler.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/sm90/ping_pong.cuh"

namespace pagewarp::gpu::index {

template <int kHeads>
class Consumer {
  static constexpr int kOwnHeads = kHeads / kQuadThreads;

 public:
  PAGEWARP_DEVICE Consumer(const Pass& pass, ScoreMemory& shared, int index)
      : pass_(pass),
        shared_(shared),
        index_(index),
        queries_(shared.query_pipeline),
        keys_(shared.key_pipeline),
        turns_(index) {}

  PAGEWARP_DEVICE void run() {
    turns_.open();
    TileScheduler<kTileColumns / kHeads>(pass_, shared_)
        .for_each([&](const RowTile& tile, Range blocks) {
          const int stage = queries_.wait();
          fence_tile_writes();
          if (kHeads <= kNarrowColumns && uniform(tile.rows) * kHeads <= kNarrowColumns) {
            score<greater(kNarrowColumns / kHeads, 1)>(tile, blocks, stage);
          } else {
            score<kTileColumns / kHeads>(tile, blocks, stage);
          }
          queries_.release(stage);
        });
    turns_.close();
  }

 private:
  /// A quad ends up with two keys for each two queries: a lane has its row `lane % 2`, and the
  /// queries `lane / 2 % 2` of each pair.
  template <int kQueries>
  PAGEWARP_DEVICE void score(const RowTile& tile, Range blocks, int query_stage) {
    constexpr int kColumns = kQueries * kHeads;
    constexpr int kPairs = ceil_div(kQueries, 2);
    float half_weights[kQueries * kOwnHeads];
    PAGEWARP_UNROLL
    for (int c = 0; c < kQueries * kOwnHeads; ++c) {
      half_weights[c] = 0.5F * shared_.weights[query_stage][fragment_column(c)];
    }
    const int own_query = lane_index() / 2 % 2;
    const int own_key = index_ * kFragmentRows + fragment_row(lane_index() % 2);
    int visible[kPairs];  // -1 for a query that the tile lacks.
    PAGEWARP_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const int row = 2 * pair + own_query;
      visible[pair] = row < tile.rows ? pass_.problem.visible(tile.token(row)) : -1;
    }
    Grade* const grades = pass_.grades_of(tile.first_row + own_query);

    float sums[2 * kPairs][kRowsPerThread]{};
    float scale = 0;
    const auto store = [&](int block, bool is_due) {
      const int key = block * kBlockKeys + own_key;
      PAGEWARP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const auto of_query = [&](int query) {
          return query < kQueries ? exchange(sums[query][0], sums[query][1], 1) : 0;
        };
        const float score =
            __fmul_rn(exchange(of_query(2 * pair), of_query(2 * pair + 1), 2), scale);
        ptx::store_if(is_due && visible[pair] >= 0,
                      reinterpret_cast<float*>(grades + int64_t{2 * pair} * pass_.row_grades + key),
                      __uint_as_float(key < visible[pair] ? indexer::grade_of(score) : 0));
      }
    };

    // A block's shuffles and stores pass under the next one's product.
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int stage = keys_.wait();
      const auto keys = shared_.keys[stage].template rows<kFragmentRows>(index_ * kFragmentRows);
      const auto queries = shared_.queries[query_stage].template rows<kColumns>(0);
      Accumulator<kColumns> products;
      turns_.take_turn();
      auto done = mma_async(products, keys, transposed(queries), Accumulate::no);
      turns_.pass_turn();
      store(block - 1, block > blocks.begin);
      scale = shared_.scales[stage][own_key];

      done.wait();
      sum_heads(products, half_weights, sums);
      keys_.release(stage);
    }
    store(blocks.end - 1, true);
    __syncwarp();
  }

  /// Over the thread's own heads. x + |x| is twice the ReLU, on the full-rate pipe, and keeps a
  /// NaN.
  template <int kColumns>
  PAGEWARP_DEVICE static void sum_heads(const Accumulator<kColumns>& products,
                                        const float* half_weights, float (*sums)[kRowsPerThread]) {
    PAGEWARP_UNROLL
    for (int c = 0; c < products.kColumnsPerThread; ++c) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        float& sum = sums[c / kOwnHeads][r];
        sum = fmaf(products(r, c) + fabsf(products(r, c)), half_weights[c],
                   c % kOwnHeads == 0 ? 0 : sum);
        if (c % kOwnHeads == kOwnHeads - 1) ptx::pin(sum);
      }
    }
  }

  /// Of two lanes `distance` apart, the lower gets the sum of their `low`, and the other of `high`.
  PAGEWARP_DEVICE static float exchange(float low, float high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    return (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
  }

  const Pass& pass_;
  ScoreMemory& shared_;
  int index_;
  PipelineReader<kQueryStages> queries_;
  PipelineReader<kKeyStages> keys_;
  PingPong<kRoles.consumers> turns_;
};

}  // namespace pagewarp::gpu::index
