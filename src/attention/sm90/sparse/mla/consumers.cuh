// The two consumers. Both work on the same 64 heads, since 512 columns of sums do not fit one
// warpgroup's registers. A block's products with the values wait for the next block's scores, and
// so run under that block's softmax:
//
//   tensor cores   |   S(n)   | O(n-1), both parts |   S(n+1)   | O(n), both parts |
//   scorer                    | weights(n) |                    | weights(n+1) |
#pragma once

#include "attention/sm90/common/output.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/sparse/mla/output_stage.cuh"
#include "attention/sm90/sparse/mla/union_mask.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/sm90/named_barriers.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

/// Stands in for a `RegisterTile` that is only written, in order, and passes it to shared memory.
class StoredPairs {
 public:
  using Element = mla::Element;

  template <class View>
  PAGEWARP_DEVICE explicit StoredPairs(View tile) {
    const uint32_t thread = fresh_thread_index();
    own_ = tile.address + tile.offset(warp_first_row(thread) + thread % kWarpRows,
                                      thread % kWarpThreads / kWarpRows * 8);
  }

  friend PAGEWARP_DEVICE void put_pair(StoredPairs& tile, int index, uint32_t pair) {
    tile.four_[index % 4] = pair;
    if (index % 4 < 3) return;
    ptx::stmatrix_x4(Stage::Layout::offset_after(tile.own_, index / 4 * 16), tile.four_);
  }

 private:
  uint32_t own_;
  uint32_t four_[4];
};

/// The tile that a stage's keys belong to.
template <class Config>
PAGEWARP_DEVICE WorkItem item_of(const Params& params, const Label& label) {
  const auto [tile, result_state] = label.destination;
  return own_rows<Config>(params, uniform(tile), uniform(result_state));
}

PAGEWARP_DEVICE bool warp_has_rows(const Problem& problem, const WorkItem& item) {
  return uniform(warp_first_row(fresh_thread_index())) < item.used_rows(problem);
}

template <class Config>
class Scorer {
  static constexpr int kHeld = Config::kHeldQueryColumns;
  using Queries = RegisterTile<Element, kHeld>;
  using Scores = Accumulator<kBlockKeys>;

 public:
  PAGEWARP_DEVICE Scorer(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared), stages_(shared.pipeline), softmax_(params.logits) {}

  PAGEWARP_DEVICE void run() {
    Queries queries;
    const int stage = stages_.wait();
    int blocks = take_queries(queries, stage);
    pass_on(stage);
    release<Config>(shared_, stage);
    while (blocks > 0) blocks = attend(queries, blocks);
  }

 private:
  /// Takes the next tile's queries under the last product, and returns that tile's blocks.
  PAGEWARP_DEVICE int attend(Queries& queries, int blocks) {
    Scores scores;
    int held = wait_for_keys();
    auto first_done = score(scores, queries, held);
    finish_scores<0>(first_done, scores, held);
    softmax_.start(scores);
    static_cast<void>(weigh(scores, held));

    Accumulator<kScorerColumns> sums{};
#pragma unroll 1
    for (; blocks > 1; --blocks) {
      const int stage = wait_for_keys();
      auto scores_done = score(scores, queries, stage);
      auto sums_done = add_values(sums, held);
      pass_on(held);

      finish_scores<1>(scores_done, scores, stage);
      const Rescale rescale = weigh(scores, stage);
      sums_done.wait();
      release<Config>(shared_, held);
      rescale.apply(sums);
      held = stage;
    }

    fence_tile_writes();
    auto sums_done = add_values(sums, held);
    pass_on(held);
    const int next = stages_.wait();
    blocks = take_queries(queries, next);
    const WorkItem item = item_of<Config>(params_, shared_.labels[held]);
    sums_done.wait();
    release<Config>(shared_, held);
    if (warp_has_rows(params_.problem, item)) finish(item, sums, next);
    pass_on(next);
    release<Config>(shared_, next);
    return blocks;
  }

  PAGEWARP_DEVICE void finish(const WorkItem& item, const Accumulator<kScorerColumns>& sums,
                              int spare) const {
    const PerRow<RowTotal> totals = softmax_.totals();
    if (item.result_state != kNoState) {
      return write_states<0>(params_.problem, params_.states, item, 0, sums, totals);
    }
    const PerRow<float> factors = finish_rows<Element, 0>(params_.problem, item, 0, totals);
    hand_over(factors, spare);
    OutputStage(shared_.ring[spare]).put<0>(sums, factors);
  }

  /// Returns their tile's blocks. The stage is then spare.
  PAGEWARP_DEVICE int take_queries(Queries& queries, int stage) {
    RegisterTile<Element, kStoredQueryColumns> last;
    last.load(columns<kStoredQueryColumns>(shared_.ring[stage], kHeld));
    StoredPairs stored(shared_.stored_queries[0]);
    PAGEWARP_UNROLL
    for (int i = 0; i < kStoredQueryColumns / kQuadThreads; ++i) put_pair(stored, i, last.pairs[i]);
    fence_tile_writes();
    queries.load(columns<kHeld>(shared_.ring[stage], 0));
    sync_warps();
    return uniform(shared_.labels[stage].blocks);
  }

  /// The fence also covers the weights of the block before.
  PAGEWARP_DEVICE int wait_for_keys() {
    const int stage = stages_.wait();
    fence_tile_writes();
    return stage;
  }

  PAGEWARP_DEVICE auto score(Scores& scores, const Queries& queries, int stage) const {
    const auto keys = transposed(shared_.ring[stage]);
    static_cast<void>(mma_async(scores, shared_.stored_queries[0],
                                keys.template rows<kStoredQueryColumns>(kHeld), Accumulate::no));
    return mma_async(scores, queries, keys.template rows<kHeld>(0), Accumulate::yes);
  }

  /// `kLater` products were issued after the scores'. What can is done before they are in.
  template <int kLater>
  PAGEWARP_DEVICE void finish_scores(PendingMma<kBlockKeys>& done, Scores& scores,
                                     int stage) const {
    Label& label = shared_.labels[stage];
    const uint64_t hidden = reinterpret_cast<const uint64_t&>(label.hidden);
    if constexpr (Config::kRotary) {
      ptx::wgmma_wait<kLater + 1>();
      sync_warps();  // All have read the rotary keys, which the weights overwrite.
    }
    const bool hides = Config::kUnion || __any_sync(kWholeWarp, hidden != 0) != 0;
    done.wait(ExceptNewest<kLater>{});
    if (Config::kUnion && has_wild_score(scores)) label.is_wild = 1;
    if (params_.logits.shape != LogitMap::Shape::none) [[unlikely]]
      shape_scores(scores, params_.logits);
    if (hides) [[unlikely]] {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        hide_keys(scores, r,
                  hidden | (Config::kUnion ? unlisted_keys(params_.problem, label, r) : 0), 0);
      }
    }
  }

  PAGEWARP_DEVICE Rescale weigh(Scores& scores, int stage) {
    StoredPairs weights(weights_of(shared_.ring[stage]));
    const Rescale rescale = softmax_.settle(softmax_.try_block(scores, weights), scores, weights);
    hand_over(rescale.factors, stage);
    if constexpr (Config::kUnion) {
      sync_warps();
      if (uniform(shared_.labels[stage].is_wild) != 0) [[unlikely]] {
        clean_values(shared_.ring[stage]);
        sync_warps();
      }
    }
    return rescale;
  }

  PAGEWARP_DEVICE void hand_over(const PerRow<float>& factors, int stage) const {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      shared_.factors[stage][fresh_fragment_row(r)] = factors.of[r];
    }
  }

  PAGEWARP_DEVICE auto add_values(Accumulator<kScorerColumns>& sums, int stage) const {
    const Stage block = shared_.ring[stage];
    return mma_async(sums, weights_of(block), columns<kScorerColumns>(block, 0), Accumulate::yes);
  }

  PAGEWARP_DEVICE void pass_on(int stage) const { shared_.passed_on[stage].arrive_as_warp(); }

  PAGEWARP_DEVICE static void sync_warps() {
    ptx::named_barrier_sync(NamedBarriers<0>::kConsumerSync, kWarpgroupThreads);
  }

  const Params& params_;
  SharedMemory& shared_;
  PipelineReader<kStages> stages_;
  Softmax<Summing::float32> softmax_;
};

template <class Config>
class Follower {
  using Sums = Accumulator<kFollowerColumns>;

 public:
  PAGEWARP_DEVICE Follower(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared) {}

  PAGEWARP_DEVICE void run() {
    int stage = wait();
    while (const int blocks = uniform(shared_.labels[stage].blocks)) {
      Sums sums{};
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        release<Config>(shared_, stage);
        stage = wait();
        add_values(sums, stage);
      }
      const WorkItem item = item_of<Config>(params_, shared_.labels[stage]);
      release<Config>(shared_, stage);
      stage = wait();
      if (warp_has_rows(params_.problem, item)) finish(item, sums, stage);
    }
  }

 private:
  PAGEWARP_DEVICE void finish(const WorkItem& item, const Sums& sums, int spare) const {
    if (item.result_state != kNoState) {
      return write_states<kScorerColumns>(params_.problem, params_.states, item, 0, sums, {});
    }
    const OutputStage rows(shared_.ring[spare]);
    rows.put<kScorerColumns>(sums, factors_of(spare));
    rows.store(params_.problem, item);
  }

  PAGEWARP_DEVICE PerRow<float> factors_of(int stage) const {
    const float* rows = shared_.factors[stage];
    return {rows[fresh_fragment_row(0)], rows[fresh_fragment_row(1)]};
  }

  PAGEWARP_DEVICE int wait() {
    const int stage = next_.stage;
    shared_.passed_on[stage].wait(next_.parity);
    next_.advance();
    return stage;
  }

  PAGEWARP_DEVICE void add_values(Sums& sums, int stage) const {
    const PerRow<float> factors = factors_of(stage);
    const bool moved = __any_sync(kWholeWarp, factors.of[0] != 1 || factors.of[1] != 1) != 0;
    Rescale{moved, factors}.apply(sums);

    constexpr int kHalf = kFollowerColumns / 2;  // A wgmma has at most 256.
    const auto add = [&, block = shared_.ring[stage]](int first) {
      return mma_async(sums.columns<kHalf>(first), weights_of(block),
                       columns<kHalf>(block, kScorerColumns + first), Accumulate::yes);
    };
    auto left_done = add(0);
    add(kHalf).wait();
    left_done.wait();
  }

  const Params& params_;
  SharedMemory& shared_;
  RingPosition<kStages> next_;
};

}  // namespace pagewarp::gpu::fwd::sparse::mla
