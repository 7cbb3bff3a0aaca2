// The consumer's loop for a shared tile. A prefix has rows enough for wgmma's 64, so the queries
// take them, as in the general kernel. They stay in registers, since half an SM has no room for
// them.
#pragma once

#include <cstdint>

#include "attention/sm90/common/output.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/decode/config.cuh"
#include "attention/sm90/decode/shared_tiles.cuh"
#include "attention/sm90/producer/loaded_tiles.cuh"
#include "pagewarp/device/mma.cuh"

namespace pagewarp::gpu::fwd::decode {

template <class T, int kWidth>
PAGEWARP_DEVICE void read_shared_queries(const CascadeParams& params, const SharedRows& rows,
                                         int kv_head, RegisterTile<T, kWidth>& queries) {
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(rows.query(params, kv_head, fresh_fragment_row(r)));
    const int width = pairs == nullptr ? 0 : params.problem.q.width;
    PAGEWARP_UNROLL
    for (int run = 0; run < kWidth / kRunWidth; ++run) {
      const int own = run * kQuadThreads + lane_index() % kQuadThreads;
      queries.pairs[kRowsPerThread * run + r] = run * kRunWidth < width ? pairs[own] : 0;
    }
  }
}

/// No split is longer than a run of long_runs.hpp.
template <class Config, class Tiles>
PAGEWARP_DEVICE void attend_tall(const CascadeParams& params, const WorkItem& item,
                                 const SharedRows& rows, Tiles& keys, Tiles& values) {
  constexpr Shape kShape = Config::kShape;
  RegisterTile<typename Config::Factor, kShape.width> queries;
  read_shared_queries(params, rows, item.kv_head, queries);

  gpu::Softmax<Summing::float32> softmax(params.logits);
  softmax.clear();
  Accumulator<kShape.width> output{};
  const Range blocks{uniform(item.blocks.begin), uniform(item.blocks.end)};
  const int node_keys = uniform(item.sequence.keys);
  Accumulator<kShape.block_keys> scores;
  RegisterTile<typename Config::Factor, kShape.block_keys> weights;
  int key_stage = keys.wait();
  mma(scores, queries, transposed(keys[key_stage]), Accumulate::no);
#pragma unroll 1
  for (int block = blocks.begin;; ++block) {
    keys.release(key_stage);
    const int live = node_keys - block * kShape.block_keys;
    if (params.logits.shape != LogitMap::Shape::none || live < kShape.block_keys) [[unlikely]] {
      if (params.logits.shape != LogitMap::Shape::none) shape_scores(scores, params.logits);
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) mask_row(scores, r, {0, live});
    }
    softmax.settle(softmax.try_block(scores, weights), scores, weights).apply(output);
    if (block == blocks.end - 1) break;

    const int value_stage = values.wait();
    auto output_done = mma_async(output, weights, values[value_stage], Accumulate::yes);
    key_stage = keys.wait();
    auto scores_done = mma_async(scores, queries, transposed(keys[key_stage]), Accumulate::no);
    output_done.wait(ExceptNewest<1>{});
    values.release(value_stage);
    scores_done.wait();
  }
  const int value_stage = values.wait();
  mma(output, weights, values[value_stage], Accumulate::yes);
  values.release(value_stage);

  const PerRow<RowTotal> totals = softmax.totals();
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int state = rows.state(params, item.kv_head, fresh_fragment_row(r));
    write_row_state<0>(params.states, state, state != kNoState, r, output, totals.of[r]);
  }
}

}  // namespace pagewarp::gpu::fwd::decode
