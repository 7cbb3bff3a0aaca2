// The decode kernel's consumer: up to 16 query rows against a stream of key and value tiles.
//
// The keys take the 64 rows of each product and the queries its columns, so the tensor cores and
// the exponentials do a quarter of what a padded tile of queries would ask. The consumer then keeps
// up with memory without overlapping anything.
#pragma once

#include "attention/sm90/decode/config.cuh"
#include "attention/sm90/decode/products.cuh"
#include "attention/sm90/decode/softmax.cuh"
#include "attention/sm90/producer/loaded_tiles.cuh"

namespace pagewarp::gpu::fwd::decode {

template <class Config>
class Consumer {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kKeySlabs = kShape.block_keys / kFragmentRows;
  static constexpr int kOutputSlabs = kShape.width / kFragmentRows;
  using Scores = Slab[kKeySlabs];

 public:
  PAGEWARP_DEVICE Consumer(const Params& params, SharedMemory<Config>& shared)
      : params_(params),
        shared_(shared),
        queries_(shared.query_pipeline),
        keys_(params, shared.keys, shared.key_pipeline),
        values_(params, shared.values, shared.value_pipeline) {}

  /// `mask(scores, block)` is called for all but the item's `unmasked_blocks`, and
  /// `write(output, totals)` at the end.
  template <class Mask, class Write>
  PAGEWARP_DEVICE void attend(const WorkItem& item, Mask mask, Write write) {
    const int query_stage = queries_.wait();
    fence_tile_writes();
    const Scales scales = scales_of(query_stage);
    const Range blocks = item.blocks;
    const Range unmasked_blocks = item.unmasked_blocks;

    Softmax softmax(shared_.exchange);
    Slab output[kOutputSlabs]{};
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      Scores scores;
      score(scores, query_stage);
      if (block == blocks.end - 1) queries_.release(query_stage);
      make_logits(scores, scales);
      if (!unmasked_blocks.contains(block)) mask(scores, block);
      const PerQuery<float> factors = softmax.weigh(scores);
      add_values(output, factors, scores);
    }

    if constexpr (Config::kFp8Cache) {
      for_each_value<kOutputSlabs>(
          [&](int slab, int r, int c) { output[slab](r, c) *= scales.item.values; });
    }
    write(output, softmax.totals());
  }

  /// For a loop of another kind, between two items.
  PAGEWARP_DEVICE auto& keys() { return keys_; }
  PAGEWARP_DEVICE auto& values() { return values_; }

 private:
  struct Scales {
    ItemScales item;
    PerQuery<float> queries;
  };

  PAGEWARP_DEVICE Scales scales_of(int query_stage) const {
    Scales scales{{params_.logits, 1}, {1, 1, 1, 1}};
    if constexpr (Config::kFp8Cache) {
      const QueryScales& stored = shared_.scales[query_stage];
      scales.item = stored.item;
      PAGEWARP_UNROLL
      for (int c = 0; c < kOwnQueries; ++c) scales.queries.of[c] = stored.rows[fragment_column(c)];
    }
    return scales;
  }

  PAGEWARP_DEVICE void score(Scores& scores, int query_stage) {
    PAGEWARP_UNROLL
    for (int part = 0; part < Config::kParts; ++part) {
      const auto queries = transposed(shared_.queries[query_stage])
                               .template rows<Config::kPartColumns>(part * Config::kPartColumns);
      const int stage = keys_.wait();
      multiply_keys(scores, keys_[stage], queries, part == 0 ? Accumulate::no : Accumulate::yes);
      keys_.release(stage);
    }
  }

  PAGEWARP_DEVICE static void make_logits(Scores& scores, const Scales& scales) {
    const LogitMap& map = scales.item.logits;
    for_each_value<kKeySlabs>(
        [&](int slab, int r, int c) { scores[slab](r, c) *= scales.queries.of[c] * map.inner; });
    if (map.shape == LogitMap::Shape::tanh) {
      for_each_value<kKeySlabs>(
          [&](int slab, int r, int c) { scores[slab](r, c) = ptx::tanh(scores[slab](r, c)); });
    }
    // Rounded on its own, so that the greatest logit less the reference is exactly 0.
    for_each_value<kKeySlabs>([&](int slab, int r, int c) {
      scores[slab](r, c) = __fmul_rn(scores[slab](r, c), map.outer);
    });
  }

  /// Every warp has finished the block before: it has passed the softmax's barrier since.
  ///
  /// Each block's product starts from zero, because wgmma's adder truncates (long_runs.hpp).
  PAGEWARP_DEVICE void add_values(Slab (&output)[kOutputSlabs], const PerQuery<float>& factors,
                                  const Scores& weights) {
    const auto tile = transposed(shared_.weights[0]);
    PAGEWARP_UNROLL
    for (int slab = 0; slab < kKeySlabs; ++slab) {
      RegisterTile<typename Config::Factor, kTileRows> rounded;
      rounded.round_from(weights[slab]);
      rounded.store(tile.template rows<kFragmentRows>(slab * kFragmentRows));
    }
    fence_tile_writes();
    sync_consumer();

    PAGEWARP_UNROLL
    for (int part = 0; part < Config::kParts; ++part) {
      constexpr int kPartSlabs = kOutputSlabs / Config::kParts;
      Slab product[kPartSlabs];
      const int stage = values_.wait();
      multiply_values(product, values_[stage], tile);
      values_.release(stage);
      for_each_value<kPartSlabs>([&](int slab, int r, int c) {
        float& sum = output[part * kPartSlabs + slab](r, c);
        sum = fmaf(sum, factors.of[c], product[slab](r, c));
      });
    }
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  PipelineReader<Config::QueryTile::kStages> queries_;
  LoadedTiles<typename Config::CacheTile> keys_;
  LoadedTiles<typename Config::CacheTile> values_;
};

}  // namespace pagewarp::gpu::fwd::decode
