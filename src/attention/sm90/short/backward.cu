// The backward pass over short sequences. Some CTAs have 64 queries of a head and make dQ, and the
// others have 64 keys and make dK and dV. Both make the weights, but memory is the limit, and no
// sum has to pass through it in float32. Every gradient is repeatable.
//
//   a tile of queries   S = Q K^T   dP = dO V^T   dQ += dS K
//   a tile of keys      S = K Q^T   dP = V dO^T   dK += dS Q   dV += P dO
#include "attention/sm90/backward/elementwise.cuh"
#include "attention/sm90/common/narrowest_shape.hpp"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/short/launch.hpp"
#include "attention/sm90/short/tile.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::short_seq {
namespace {

constexpr int kStages = 2;

enum class Side { queries, keys };

/// Q and dO, or K and V.
struct OperandMaps {
  PagedTensorMap of_scores;
  PagedTensorMap of_gradient;
};

struct Params : bwd::Call {
  OperandMaps query_maps;
  OperandMaps key_maps;
  Packs packs;
  Divisor heads;  ///< Query heads, and then KV heads.
  Divisor pack_tiles;
};

/// Of 64 queries, from the scratch arrays of these names.
struct alignas(8) Statistics {
  float peaks[kSide];
  float lse_log2[kSide];
  float delta[kSide];
};

/// The stage after the pipeline's holds the CTA's own tile.
template <class T, int kWidth>
struct SharedMemory {
  SharedTile<T, kSide, kWidth, kStages + 1> of_scores;
  SharedTile<T, kSide, kWidth, kStages + 1> of_gradient;
  Statistics statistics[kStages + 1];
  Reaches reaches;
  Barrier has_tile;
  Pipeline<kStages> pipeline;
};

constexpr int arrivals_of(Side side) { return side == Side::queries ? 2 + kWarpThreads : 2; }

template <class T, int kWidth, Side kOwn>
class Differentiator {
  static constexpr bool kHasKeys = kOwn == Side::keys;
  static constexpr Side kOther = kHasKeys ? Side::queries : Side::keys;
  static constexpr int kOwnArrivals = arrivals_of(kOwn);
  static constexpr int kOtherArrivals = arrivals_of(kOther);
  using Scores = Accumulator<kSide>;
  /// dQ, or dK and dV side by side.
  using Sums = Accumulator<kHasKeys ? 2 * kWidth : kWidth>;

 public:
  PAGEWARP_DEVICE Differentiator(const Params& params, int pack, int first_token, int head)
      : params_(params),
        shared_(shared_memory<SharedMemory<T, kWidth>>()),
        pack_(pack),
        first_token_(first_token),
        head_(head),
        writer_(shared_.pipeline),
        reader_(shared_.pipeline) {}

  PAGEWARP_DEVICE void run() {
    if (first_token_ >= axis().tokens) return;
    fetch_tile();
    const TileMask mask(shared_.reaches);
    // A step is a block for one head, and those of a GQA group follow each other.
    const int steps = mask.blocks() * (kHasKeys ? group().value() : 1);
    Isolation isolation(shared_.reaches, lesser(axis().tokens - first_token_, kSide));
    Sums sums;
    do {
#pragma unroll 1
      for (int step = 0; step < lesser(kStages, steps); ++step) load_step(mask, step);
      shared_.has_tile.wait(0);
      PerRow<RowTotal> equal_weights;
      sum_in_runs<T>(steps, sums, equal_weights, [&](Range run) {
#pragma unroll 1
        for (int step = run.begin; step < run.end; ++step) {
          add_block(mask, isolation, first_of(mask, step), sums);
          if (step + kStages < steps) load_step(mask, step + kStages);
        }
        equal_weights = {};
      });
      write(sums, isolation.rows);
    } while (isolation.needs_another(is_spoilt(sums)));
  }

 private:
  PAGEWARP_DEVICE const Divisor& group() const { return params_.problem.group; }
  PAGEWARP_DEVICE const Packs::Axis& axis() const {
    return kHasKeys ? params_.packs.keys : params_.packs.queries;
  }
  PAGEWARP_DEVICE int first_of(const TileMask& mask, int step) const {
    return mask.first_of(kHasKeys ? group().quotient(step) : step);
  }

  /// Two warps look the rows' sequences up, while a third loads the tile.
  PAGEWARP_DEVICE void fetch_tile() {
    if (threadIdx.x == 0) {
      shared_.has_tile.init(kOwnArrivals);
      shared_.pipeline.init(kOtherArrivals, kWarpgroupWarps);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp_index() == kWarpgroupWarps - 1) {
      load<kOwn>(kStages, head_, {first_token_, axis().tokens}, shared_.has_tile);
    } else if (looks_rows_up()) {
      const int token = first_token_ + threadIdx.x;
      shared_.reaches[threadIdx.x] = kHasKeys
                                         ? params_.packs.of_key(params_.problem, pack_, token)
                                         : params_.packs.of_query(params_.problem, pack_, token);
    }
    __syncwarp();
    __syncthreads();
    has_far_rows_ = uniform(params_.scratch.has_far_rows());
  }

  PAGEWARP_DEVICE void load_step(const TileMask& mask, int step) {
    if (warp_index() != 0) return;
    const int head =
        kHasKeys ? head_ * group().value() + group().remainder(step) : group().quotient(head_);
    const auto [stage, full] = writer_.acquire();
    load<kOther>(stage, head, {first_of(mask, step), mask.span.end}, full);
  }

  /// The first `kSide` of `tokens`.
  template <Side kOperands>
  PAGEWARP_DEVICE void load(int stage, int head, Range tokens, Barrier& full) const {
    const OperandMaps& maps = kOperands == Side::keys ? params_.key_maps : params_.query_maps;
    load_block(shared_.of_scores[stage], maps.of_scores, pack_, head, tokens, full);
    load_block(shared_.of_gradient[stage], maps.of_gradient, pack_, head, tokens, full);
    if constexpr (kOperands == Side::queries) {
      const bwd::Scratch& scratch = params_.scratch;
      const int64_t row = bwd::Scratch::row(params_.problem.q, {pack_, tokens.begin}, head);
      const auto copy = [&](float* target, const float* source) {
        PAGEWARP_UNROLL
        for (int i = lane_index(); i < kSide; i += kWarpThreads) {
          ptx::cp_async_4(ptx::shared_address(target + i), source + row + i, i >= tokens.size());
        }
      };
      Statistics& statistics = shared_.statistics[stage];
      copy(statistics.peaks, scratch.peaks);
      copy(statistics.lse_log2, scratch.lse_log2);
      copy(statistics.delta, scratch.delta);
      full.arrive_after_copies();
    }
  }

  PAGEWARP_DEVICE void add_block(const TileMask& mask, const Isolation& isolation, int first,
                                 Sums& sums) {
    const int stage = reader_.wait();
    const auto of_scores = shared_.of_scores[stage];
    const auto of_gradient = shared_.of_gradient[stage];
    Scores scores;
    Scores gradient;
    auto scores_done =
        mma_async(scores, shared_.of_scores[kStages], transposed(of_scores), Accumulate::no);
    mma(gradient, shared_.of_gradient[kStages], transposed(of_gradient), Accumulate::no);
    scores_done.wait();

    if (!mask.hides_all(first))
      differentiate(scores, gradient, shared_.statistics[kHasKeys ? stage : kStages]);
    // Last, since what is hidden may have come from NaN.
    kHasKeys ? mask.apply(first, 0, scores, gradient) : mask.apply(first, 0, gradient);
    RegisterTile<T, kSide> weights;
    RegisterTile<T, kSide> grad_logits;
    weights.round_from(scores);
    grad_logits.round_from(gradient);

    isolation.clear_others(first, of_scores, of_gradient);
    auto first_done =
        mma_async(sums.template columns<kWidth>(0), grad_logits, of_scores, Accumulate::yes);
    if constexpr (kHasKeys) {
      mma(sums.template columns<kWidth>(kWidth), weights, of_gradient, Accumulate::yes);
    }
    first_done.wait();
    reader_.release(stage);
  }

  /// From S and dP to P and dS.
  PAGEWARP_DEVICE void differentiate(Scores& scores, Scores& gradient,
                                     const Statistics& statistics) const {
    const LogitMap& logits = params_.logits;
    const auto minus = [](float element, float own) { return __fsub_rn(element, own); };
    change_by_query(gradient, statistics.delta, minus);
    if (logits.shape != LogitMap::Shape::none || has_far_rows_) [[unlikely]] {
      if (logits.shape != LogitMap::Shape::none) shape_scores(scores, logits);
      if (logits.shape == LogitMap::Shape::tanh) bwd::apply_tanh_slope(gradient, scores);
      change_by_query(scores, statistics.peaks, minus);
    }
    change_by_query(scores, statistics.lse_log2, [&](float score, float lse) {
      return ptx::exp2(fmaf(score, logits.outer_log2, -lse));
    });
    bwd::multiply_by(gradient, scores);
  }

  template <class Change>
  PAGEWARP_DEVICE static void change_by_query(Scores& block, const float* statistics,
                                              Change change) {
    if constexpr (kHasKeys) {
      bwd::change_by_column(block, statistics, change);
    } else {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float own = statistics[fresh_fragment_row(r)];
        PAGEWARP_UNROLL
        for (int c = 0; c < block.kColumnsPerThread; ++c) block(r, c) = change(block(r, c), own);
      }
    }
  }

  PAGEWARP_DEVICE void write(Sums& sums, int rows) const {
    const BackwardProblem& problem = params_.problem;
    const auto write_one = [&](const PagedTensor& gradient, int first_column, float scale) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const int row = fresh_fragment_row(r);
        store_runs<T>(gradient.row(axis().slot(pack_, first_token_ + row), head_),
                      row < rows ? gradient.width : 0, sums.template columns<kWidth>(first_column),
                      r, scale);
      }
    };
    write_one(kHasKeys ? problem.grad_k : problem.grad_q, 0, problem.scale);
    if constexpr (kHasKeys) write_one(problem.grad_v, kWidth, 1);
  }

  const Params& params_;
  SharedMemory<T, kWidth>& shared_;
  const int pack_;
  const int first_token_;
  const int head_;
  bool has_far_rows_ = false;
  PipelineWriter<kStages> writer_;
  PipelineReader<kStages> reader_;
};

/// Both kinds of CTA for the same tokens are neighbours in the grid, so that they meet in L2.
template <class T, int kWidth, int kCtas>
__global__ void __launch_bounds__(kWarpgroupThreads, kCtas)
    backward_kernel(const __grid_constant__ Params params) {
  ptx::wait_for_earlier_grids();
  const int tile = params.heads.quotient(blockIdx.x);
  const int pack = params.pack_tiles.quotient(tile);
  const int first_token = params.pack_tiles.remainder(tile) * kSide;
  const int head = params.heads.remainder(blockIdx.x);
  if (const int kv_head = head - params.problem.q.heads; kv_head < 0) {
    Differentiator<T, kWidth, Side::queries>(params, pack, first_token, head).run();
  } else {
    Differentiator<T, kWidth, Side::keys>(params, pack, first_token, kv_head).run();
  }
}

template <class T>
void launch(const bwd::Call& call, cudaStream_t stream) {
  const BackwardProblem& problem = call.problem;
  with_row<kShapes.size()>(narrowest_shape(kShapes, problem), [&]<size_t kRow>() {
    constexpr Shape kShape = kShapes[kRow];
    using Shared = SharedMemory<T, kShape.width>;
    const Packs packs(problem, {problem.q, problem.grad_out, problem.k, problem.v});
    const auto map = [&](const PagedTensor& tensor) {
      using View = typename decltype(Shared::of_scores)::View;
      return encode_paged_tensor_map<View>(packs.as_packs(tensor), kSide);
    };
    const int heads = problem.q.heads + problem.k.heads;
    const int pack_tiles = ceil_div(greater(packs.queries.tokens, packs.keys.tokens), kSide);
    const Params params{call,
                        {map(problem.q), map(problem.grad_out)},
                        {map(problem.k), map(problem.v)},
                        packs,
                        Divisor(heads),
                        Divisor(pack_tiles)};
    launch_with_shared<backward_kernel<T, kShape.width, kShape.backward_ctas>, Shared>(
        {.ctas = packs.count * pack_tiles * heads, .threads = kWarpgroupThreads}, params, stream);
  });
}

}  // namespace

void launch_backward(const bwd::Call& call, cudaStream_t stream) {
  (call.problem.dtype == DType::bfloat16 ? launch<__nv_bfloat16> : launch<__half>)(call, stream);
}

}  // namespace pagewarp::gpu::short_seq
