// The kernel for a single decoding sequence, where latency is the limit. Inside a model a kernel
// starts with none of its code in any cache, and the decode kernel then takes longer to plan and
// to hand work from warp to warp than memory takes to deliver a few thousand keys.
//
// One sequence needs no plan. So here there is no scheduler, no pipeline and no warp
// specialisation: the chunks of a KV head's keys are dealt to all its warps, and each runs straight
// through.
//
//   length ─► page ids ─► keys, values ─► merge the CTA's warps ─► the last CTA merges the splits
#include "attention/sm90/common/split_merge_rows.cuh"
#include "attention/sm90/single/chunks.cuh"
#include "attention/sm90/single/launch.hpp"
#include "attention/sm90/single/warp_attention.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/arrival_counter.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::fwd::single {
namespace {

/// Each has one chunk in flight. Together that is 64 KiB, which an SM needs to keep HBM busy.
template <int kWidth>
constexpr int kWarps = 1024 / kWidth;

struct Params {
  Problem problem;
  CacheWrite write;
  LogitMap logits;
  States states;
  uint64_t* arrivals;  ///< For each KV head.
  Divisor kv_heads;
  int most_splits;
  int rows;  ///< Of a KV head. The tile has all the tokens of `q`, in use or not.
  bool has_margin;
};

template <int kWidth>
struct WarpStates {
  alignas(16) float floats[kWarps<kWidth> * kTileRows * (kWidth + 8)];
};

/// A KV head's CTAs that take part. Past the square root, one more adds more to the merge than it
/// takes off the others.
PAGEWARP_DEVICE int count_splits(const Params& params, int live_keys, int warps) {
  constexpr float kSplitsPerRound = 18;  // That a merge folds in the time of one chunk.
  const int rounds = ceil_div(live_keys, warps * kChunkKeys);
  const auto best = static_cast<int>(__fsqrt_rz(kSplitsPerRound * static_cast<float>(rounds)));
  return clamped(lesser(rounds, best), 1, params.most_splits);
}

PAGEWARP_DEVICE QueryRow locate(const Problem& problem, int kv_head, int row) {
  return {{0, problem.group.quotient(row)},
          kv_head * problem.group.value() + problem.group.remainder(row)};
}

/// First the warps' states, and then in the last CTA those of the splits. The second round finds
/// this code in the cache.
template <class T, int kCtaWarps>
PAGEWARP_DEVICE void merge(const Params& params, States from, int kv_head, int split, int splits) {
  const int first_split = kv_head * params.most_splits * params.rows;
  const int column = lane_index() * kMergeLaneColumns;
#pragma unroll 1
  for (int first = 0, parts = kCtaWarps, is_last = splits == 1;;) {
#pragma unroll 1
    for (int row = warp_index(); row < params.rows; row += kCtaWarps) {
      float4 sums[1];
      const RowTotal total = gpu::detail::fold_splits<kLargeMergeBatch>(
          from, first + row, params.rows, parts, column, sums);
      const gpu::detail::Part part{sums[0], total};
      if (column >= from.width) continue;
      if (is_last) {
        finish_columns<T>(params.problem, locate(params.problem, kv_head, row), column, part);
      } else {
        store_columns(params.states, first_split + split * params.rows + row, column, part);
      }
    }
    if (is_last) return;
    __syncthreads();
    is_last = __syncthreads_or(threadIdx.x == 0 &&
                               ArrivalCounter(params.arrivals[kv_head]).arrive(splits));
    if (!is_last) return;
    from = params.states;
    first = first_split;
    parts = splits;
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kWarps<kWidth>* kWarpThreads, 1)
    single_kernel(const __grid_constant__ Params params) {
  constexpr int kCtaWarps = kWarps<kWidth>;
  const Problem& problem = params.problem;
  const int kv_head = params.kv_heads.remainder(blockIdx.x);
  const int split = params.kv_heads.quotient(blockIdx.x);
  const int warp = warp_index();
  const int own_offset = (split * kCtaWarps + warp) * kChunkKeys;
  allow_next_grid_unless(params.has_margin);

  // Without a window the first page id needs no length, so both are fetched at once.
  if (problem.page_table.ids != nullptr && own_offset < problem.keys.capacity) {
    ptx::prefetch_to_l2(problem.page_table.entry(0, own_offset));
  }

  // The first round comes before the wait for earlier grids, and only fetches into L2.
  Sequence sequence;
  int splits;
  int first_key;
  const char* own_row;
  ChunkFinder chunks(problem, params.write, kv_head);
#pragma unroll 1
  for (bool settled = false;; settled = true) {
    chunks.read_slots();
    sequence = read_entry(problem, 0);
    const Range live = sequence.live_keys(problem);
    splits = count_splits(params, live.size(), kCtaWarps);
    if (live.empty() || split >= splits) sequence.keys = 0;  // So that it reads none.
    first_key = live.begin + own_offset;
    own_row = chunks.find(sequence, first_key);
    if (settled) break;
    chunks.prefetch<kWidth>(own_row);
    ptx::wait_for_earlier_grids();
    ptx::fence_acquire_gpu();  // L1 may hold what was read too early.
  }
  if (split >= splits) return;

  WarpAttention<T, kWidth> attention;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const auto [slot, head] = locate(problem, kv_head, fragment_row(r, lane_index()));
    const int query = slot.token - sequence.queries.offset;
    const bool used = Range{0, sequence.queries.length}.contains(query);
    attention.set_row(
        r, used ? problem.q.row(slot, head) : nullptr, problem.q.width,
        used ? problem.mask.visible(query, sequence.queries.length, sequence.keys) : Range{0, 0});
  }
  // The last warps have the fewest chunks.
  if (warp == kCtaWarps - 2 && split == splits - 1) chunks.write_new_tokens();
  if (threadIdx.x == (kCtaWarps - 1) * kWarpThreads && splits > 1) {
    ArrivalCounter(params.arrivals[kv_head]).prepare();
  }
  __syncwarp();

#pragma unroll 1
  while (first_key < sequence.keys) {
    const int next_key = first_key + splits * kCtaWarps * kChunkKeys;
    attention.load(problem, own_row);
    own_row = chunks.find(sequence, next_key);
    attention.attend(params.logits, first_key);
    first_key = next_key;
  }

  const States of_warps{shared_memory<WarpStates<kWidth>>().floats, params.states.stride,
                        params.states.width};
  attention.store(of_warps, warp * params.rows, params.rows);
  __syncthreads();
  merge<T, kCtaWarps>(params, of_warps, kv_head, split, splits);
}

template <class T, int kWidth>
void launch_with(const Params& params, cudaStream_t stream) {
  launch_with_shared<single_kernel<T, kWidth>, WarpStates<kWidth>>(
      {.ctas = params.most_splits * params.kv_heads.value(),
       .threads = kWarps<kWidth> * kWarpThreads},
      params, stream);
}

template <class T>
void launch_for(const Params& params, cudaStream_t stream) {
  greater(params.problem.k.width, params.problem.v.width) <= kMaxWidth / 2
      ? launch_with<T, kMaxWidth / 2>(params, stream)
      : launch_with<T, kMaxWidth>(params, stream);
}

}  // namespace

void launch(const Call& call, const CacheWrite& write) {
  const auto& [problem, choice, plan, stream] = call;
  const Params params{.problem = problem,
                      .write = write,
                      .logits = LogitMap::of(problem.scale, problem.softcap),
                      .states = States::of(problem, plan.states),
                      .arrivals = plan.counters->arrivals,
                      .kv_heads = Divisor(problem.k.heads),
                      .most_splits = greater(choice.schedule.clusters / problem.k.heads, 1),
                      .rows = static_cast<int>(problem.q.tokens()) * problem.group.value(),
                      .has_margin = choice.has_margin};
  problem.dtype == DType::bfloat16 ? launch_for<__nv_bfloat16>(params, stream)
                                   : launch_for<__half>(params, stream);
}

}  // namespace pagewarp::gpu::fwd::single
