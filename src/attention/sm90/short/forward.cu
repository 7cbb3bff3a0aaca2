// The forward pass over short sequences. A CTA has 64 packed rows, for a few KV heads in turn. They
// have the same mask, and each one's first loads pass under the end of the one before.
#include <cstdint>

#include "attention/sm90/common/narrowest_shape.hpp"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/short/head_parts.hpp"
#include "attention/sm90/short/launch.hpp"
#include "attention/sm90/short/tile.cuh"
#include "attention/sm90/short/tile_rows.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::short_seq {
namespace {

struct Params {
  PagedTensorMap key_map;
  PagedTensorMap value_map;
  Problem problem;
  LogitMap logits;
  Packs packs;
  HeadParts grid;
  Divisor pack_tiles;
};

template <class T, int kShapeIndex>
struct SharedMemory {
  static constexpr Shape kShape = kShapes[kShapeIndex];

  SharedTile<T, kSide, kShape.width> queries;
  SharedTile<T, kSide, kShape.width, kShape.key_stages> keys;
  SharedTile<T, kSide, kShape.width, kShape.value_stages> values;
  Reaches reaches;
  TileRows rows;
  Pipeline<kShape.key_stages> key_pipeline;
  Pipeline<kShape.value_stages> value_pipeline;
};

/// One operand's blocks, head after head. Every warp reads them, and one of them refills a stage.
template <class Stages>
class BlockStream {
 public:
  PAGEWARP_DEVICE BlockStream(Stages& stages, Pipeline<Stages::kStages>& pipeline,
                              const PagedTensorMap& map, int pack, Range span)
      : stages_(stages),
        map_(map),
        pack_(pack),
        span_(span),
        writer_(pipeline),
        reader_(pipeline) {}

  PAGEWARP_DEVICE void start(Range heads, int loader_warp) {
    heads_ = warp_index() == loader_warp && !span_.empty() ? heads : Range{};
    first_ = span_.begin;
#pragma unroll 1
    for (int stage = 0; stage < Stages::kStages; ++stage) load_next();
  }

  PAGEWARP_DEVICE void wait() { stage_ = reader_.wait(); }
  PAGEWARP_DEVICE auto block() const { return stages_[stage_]; }

  PAGEWARP_DEVICE void release() {
    reader_.release(stage_);
    load_next();
  }

 private:
  PAGEWARP_DEVICE void load_next() {
    if (heads_.empty()) return;
    const auto [stage, full] = writer_.acquire();
    load_block(stages_[stage], map_, pack_, heads_.begin, {first_, span_.end}, full);
    if ((first_ += kSide) < span_.end) return;
    first_ = span_.begin;
    ++heads_.begin;
  }

  Stages& stages_;
  const PagedTensorMap& map_;
  const int pack_;
  const Range span_;
  PipelineWriter<Stages::kStages> writer_;
  PipelineReader<Stages::kStages> reader_;
  int stage_ = 0;
  Range heads_{};  ///< That this warp has yet to load.
  int first_ = 0;
};

/// Adds the blocks of `tokens` to the output. A block's output and the next one's scores are issued
/// together, so that a step waits for the tensor cores once. The last step's scores are dropped: a
/// product under a branch would make ptxas wait for each one.
template <class T, int kWidth>
PAGEWARP_DEVICE PerRow<RowTotal> attend(const LogitMap& logits, auto queries, auto& keys,
                                        auto& values, const TileMask& mask,
                                        const Isolation& isolation, Range tokens,
                                        Accumulator<kWidth>& output, auto after_last_scores) {
  Softmax<Summing::float32> softmax(logits);
  softmax.clear();
  Accumulator<kSide> scores;
  keys.wait();
  mma(scores, queries, transposed(keys.block()), Accumulate::no);

#pragma unroll 1
  for (int first = tokens.begin; first < tokens.end; first += kSide) {
    keys.release();
    if (first + kSide >= mask.span.end) after_last_scores();
    RegisterTile<T, kSide> weights{};
    if (!mask.hides_all(first)) {
      if (logits.shape != LogitMap::Shape::none) [[unlikely]] {
        shape_scores(scores, logits);
      }
      mask.apply(first, -INFINITY, scores);
      if (mask.is_warps_first(first)) softmax.start(scores);
      softmax.settle(softmax.try_block(scores, weights), scores, weights).apply(output);
    }

    values.wait();
    isolation.clear_others(first, values.block());
    if (first + kSide < tokens.end) keys.wait();
    auto output_done = mma_async(output, weights, values.block(), Accumulate::yes);
    auto scores_done = mma_async(scores, queries, transposed(keys.block()), Accumulate::no);
    output_done.wait(ExceptNewest<1>{});
    values.release();
    scores_done.wait();
  }
  return softmax.totals();
}

template <class T, int kShapeIndex>
__global__ void __launch_bounds__(kWarpgroupThreads, kShapes[kShapeIndex].forward_ctas)
    forward_kernel(const __grid_constant__ Params params) {
  using Shared = SharedMemory<T, kShapeIndex>;
  constexpr int kWidth = Shared::kShape.width;
  auto& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;

  if (threadIdx.x == 0) {
    shared.key_pipeline.init(1, kWarpgroupWarps);
    shared.value_pipeline.init(1, kWarpgroupWarps);
    fence_barrier_init();
  }
  __syncthreads();
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const int index = params.grid.tile_of(blockIdx.x);
  const Range heads = params.grid.heads_of(blockIdx.x);
  const int first_row = params.pack_tiles.remainder(index) * kSide;
  const int pack = params.pack_tiles.quotient(index);
  const int row = threadIdx.x % kSide;
  const int token = problem.group.quotient(first_row + row);
  if (looks_rows_up()) {
    shared.reaches[row] = params.packs.of_query(problem, pack, token);
  } else {
    // A row past the pack's end reads the last token's queries, and is not written.
    const Slot slot =
        params.packs.queries.slot(pack, lesser(token, params.packs.queries.tokens - 1));
    shared.rows.locate(problem, row, {slot, problem.group.remainder(first_row + row)});
  }
  __syncwarp();
  __syncthreads();

  const TileMask mask(shared.reaches);
  BlockStream keys(shared.keys, shared.key_pipeline, params.key_map, pack, mask.span);
  BlockStream values(shared.values, shared.value_pipeline, params.value_map, pack, mask.span);
  const auto fetch_queries = [&](int kv_head) {
    if (kv_head == heads.end) return;
    __syncthreads();
    shared.rows.load_queries(problem, kv_head, shared.queries[0]);
  };
  Isolation isolation(
      shared.reaches,
      lesser(params.packs.queries.tokens * problem.group.value() - first_row, kSide));
  for (bool spoilt = false;;) {
    keys.start(heads, /*loader_warp=*/0);
    values.start(heads, /*loader_warp=*/1);
    if (!mask.span.empty()) fetch_queries(heads.begin);
#pragma unroll 1
    for (int kv_head = heads.begin; kv_head < heads.end; ++kv_head) {
      Accumulator<kWidth> output{};
      PerRow<RowTotal> totals{RowTotal::of_no_keys(), RowTotal::of_no_keys()};
      if (!mask.span.empty()) {
        ptx::cp_async_wait_all();
        fence_tile_writes();
        __syncthreads();
        sum_in_runs<T>(mask.blocks(), output, totals, [&](Range run) {
          totals = attend<T>(params.logits, shared.queries[0], keys, values, mask, isolation,
                             {mask.first_of(run.begin), mask.first_of(run.end)}, output,
                             [&] { fetch_queries(kv_head + 1); });
        });
      }
      shared.rows.template write<T>(problem, kv_head, isolation.rows, output, totals);
      spoilt |= is_spoilt(output);
    }
    if (!isolation.needs_another(spoilt)) return;
  }
}

template <class T>
void launch(const Problem& problem, int sms, cudaStream_t stream) {
  with_row<kShapes.size()>(narrowest_shape(kShapes, problem), [&]<size_t kRow>() {
    using Shared = SharedMemory<T, kRow>;
    using View = typename decltype(Shared::keys)::View;
    const Packs packs(problem, {problem.k, problem.v});
    const int pack_tiles = ceil_div(packs.queries.tokens * problem.group.value(), kSide);
    const HeadParts grid(packs.count * pack_tiles, problem.k.heads,
                         sms * Shared::kShape.forward_ctas);
    const Params params{encode_paged_tensor_map<View>(packs.as_packs(problem.k), kSide),
                        encode_paged_tensor_map<View>(packs.as_packs(problem.v), kSide),
                        problem,
                        LogitMap::of(problem.scale, problem.softcap),
                        packs,
                        grid,
                        Divisor(pack_tiles)};
    launch_with_shared<forward_kernel<T, kRow>, Shared>(
        {.ctas = grid.ctas(), .threads = kWarpgroupThreads}, params, stream);
  });
}

}  // namespace

void launch_forward(const Problem& problem, int sms, cudaStream_t stream) {
  (problem.dtype == DType::bfloat16 ? launch<__nv_bfloat16> : launch<__half>)(problem, sms, stream);
}

}  // namespace pagewarp::gpu::short_seq
