// One launch, whose CTAs have three jobs: the first plans, the next take the query rows, and the
// rest take the key rows.
#include <cmath>
#include <numbers>

#include "attention/problem/far_rows.hpp"
#include "attention/sm90/backward/far_rows.cuh"
#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/backward/rows.cuh"
#include "attention/sm90/common/row_state.cuh"
#include "attention/sm90/planner/queue_sort.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu::bwd {
namespace {

struct PrepareParams : Call {
  RowGrid<kQuadThreads> queries;
  RowGrid<kQuadThreads> keys;
};

PAGEWARP_DEVICE void plan_items(const Call& call) {
  __shared__ CtaSums<int64_t> sums;
  const Problem& problem = call.problem;
  const int64_t steps = sums.over(problem.batch, [&](int i) {
    return BackwardLoad::of(problem, call.tiling, read_sequence(problem, i)).steps(problem);
  });
  const auto candidate_of = [&](int i) {
    return backward_candidate(problem, call.tiling, read_sequence(problem, i), steps);
  };
  const Claim total = sort_into_plan<kRowWarps>(problem.batch, candidate_of, call.scratch.entries);
  if (threadIdx.x == 0) *call.scratch.counters = {.fetched = 0, .count = total.work_ids};
}

/// It rounds as dP does. Where one key has all of a row's weight, dP - delta is then exactly 0.
template <class T>
PAGEWARP_DEVICE float out_product(const BackwardProblem& problem, const RowPlace& place) {
  const float2 sums =
      row_products<T>(problem.out.row(place.slot, place.head),
                      problem.grad_out.row(place.slot, place.head), problem.out.width);
  // A row's product with itself is on the diagonal.
  const int quad = lane_index() / kQuadThreads;
  return __shfl_sync(kWholeWarp, quad % 2 == 0 ? sums.x : sums.y, quad / 2, kQuadThreads);
}

/// The loads do not wait for the search that tells whether the row is padding.
template <class T, bool kFlex>
PAGEWARP_DEVICE void prepare_query(const Call& call, const RowPlace& place) {
  const BackwardProblem& problem = call.problem;
  const float lse = problem.lse.at(place.slot, place.head);
  const float grad_lse =
      problem.grad_lse.data != nullptr ? problem.grad_lse.at(place.slot, place.head) : 0;
  const float product = out_product<T>(problem, place);
  const QueryStatus status = QueryStatus::at(problem, place.slot);
  const bool has_weight = status.in_use && lse != -INFINITY;

  const bool far = place.exists && status.sees_keys && has_weight && is_far(lse, problem);
  float peak = 0;
  float rest = lse;
  if (__any_sync(kWholeWarp, far)) [[unlikely]] {
    const auto [score, sum] = find_peak<T, kFlex>(call, place, far);
    if (far) {
      const float sink = problem.sinks != nullptr ? sink_of<T>(problem, place.head) : -INFINITY;
      peak = score;
      rest = rest_of_lse(lse, __fmul_rn(score, call.logits.outer), sum, sink);
      *call.scratch.far_mark = Scratch::kMarked;
    }
  }
  if (!place.exists || place.lane != 0) return;

  const int64_t row = Scratch::row(problem.q, place.slot, place.head);
  call.scratch.peaks[row] = peak;
  call.scratch.lse_log2[row] = has_weight ? rest * std::numbers::log2e_v<float> : INFINITY;
  call.scratch.delta[row] = has_weight ? (status.sees_keys ? product : 0) - grad_lse : 0;
  call.scratch.tile_adds[row] = 0;
}

template <class T>
PAGEWARP_DEVICE void prepare_key(const Call& call, const RowPlace& place) {
  const BackwardProblem& problem = call.problem;
  if (!place.exists) return;
  if (call.scratch.key_adds != nullptr && place.lane == 0) {
    reinterpret_cast<int2*>(
        call.scratch.key_adds)[Scratch::row(problem.k, place.slot, place.head)] = {};
  }
  const Sequence sequence = sequence_at(problem, problem.keys, place.slot);
  if (sequence.live_keys(problem).contains(place.slot.token - sequence.key_offset)) return;
  const auto clear = [&](const PagedTensor& gradient) {
    for (int column = place.lane * kRunWidth; column < gradient.width;
         column += kQuadThreads * kRunWidth) {
      run_at<T>(gradient, place, column) = {};
    }
  };
  clear(problem.grad_k);
  clear(problem.grad_v);
}

/// A custom mask and ALiBi take more registers in the walk over a far row's keys.
template <class T, bool kFlex>
__global__ void __launch_bounds__(kRowCtaThreads, kFlex ? 2 : 4)
    prepare_kernel(const __grid_constant__ PrepareParams params) {
  ptx::wait_for_earlier_grids();
  const int cta = static_cast<int>(blockIdx.x) - 1;
  if (cta < 0) {
    plan_items(params);
  } else if (cta < params.queries.ctas()) {
    prepare_query<T, kFlex>(params, params.queries.place(cta));
  } else {
    prepare_key<T>(params, params.keys.place(cta - params.queries.ctas()));
  }
}

template <class T>
auto kernel_for(const Problem& problem) {
  return problem.custom || problem.alibi ? prepare_kernel<T, true> : prepare_kernel<T, false>;
}

}  // namespace

void launch_prepare(const Call& call, cudaStream_t stream) {
  const PrepareParams params{call, RowGrid<kQuadThreads>(call.problem.q),
                             RowGrid<kQuadThreads>(call.problem.k)};
  const auto kernel = call.problem.dtype == DType::bfloat16
                          ? kernel_for<__nv_bfloat16>(call.problem)
                          : kernel_for<__half>(call.problem);
  launch_dependent(
      kernel, {.ctas = 1 + params.queries.ctas() + params.keys.ctas(), .threads = kRowCtaThreads},
      stream, params);
}

}  // namespace pagewarp::gpu::bwd
