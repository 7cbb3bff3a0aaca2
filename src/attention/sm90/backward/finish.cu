// One launch, whose first CTAs each sum a sink's gradient, and whose others take the query rows.
#include <numbers>

#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/backward/rows.cuh"
#include "attention/sm90/common/row_state.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::bwd {
namespace {

/// Together they take a slab at a time.
constexpr int kRowLanes = kSlab / kRunWidth;

struct FinishParams : Call {
  int sinks;
  RowGrid<kRowLanes> queries;
};

/// One CTA sums in a fixed order, so the result is repeatable.
template <class T>
PAGEWARP_DEVICE void finish_sink(const Call& call, int head) {
  __shared__ CtaSums<float> sums;
  const BackwardProblem& problem = call.problem;
  const Scratch& scratch = call.scratch;
  const float sink = sink_of<T>(problem, head);
  const int64_t first = Scratch::row(problem.q, {}, head);
  const float gradient = sums.over(problem.q.pages * problem.q.page_size, [&](int i) {
    // Rounded as the LSE was, so that a row which is all sink has a weight of exactly 1.
    const float peak = __fmul_rn(scratch.peaks[first + i], call.logits.outer);
    const float sink_log2 = __fmul_rn(sink - peak, std::numbers::log2e_v<float>);
    return -ptx::exp2(sink_log2 - scratch.lse_log2[first + i]) * scratch.delta[first + i];
  });
  if (threadIdx.x != 0) return;
  if (problem.sinks_dtype == DType::float32) {
    static_cast<float*>(problem.grad_sinks)[head] = gradient;
  } else {
    static_cast<T*>(problem.grad_sinks)[head] = static_cast<T>(gradient);
  }
}

/// Nothing has written the sums of a row that sees no key, or of a tile that no block visited.
template <class T>
PAGEWARP_DEVICE void finish_query(const FinishParams& params, const RowPlace& place) {
  const BackwardProblem& problem = params.problem;
  if (!place.exists) return;
  QueryStatus status = QueryStatus::at(problem, place.slot);
  const int64_t row = Scratch::row(problem.q, place.slot, place.head);
  if (problem.custom && status.sees_keys) {
    status.sees_keys = params.scratch.tile_adds[row - status.query % params.tiling.queries] > 0;
  }
  const int in_slab = Scratch::sum_column(status.query, place.lane * kRunWidth);
  const auto pair = [&](float low, float high) {
    return ptx::pack<T>(low * problem.scale, high * problem.scale);
  };
#pragma unroll 2
  for (int column = place.lane * kRunWidth; column < problem.q.width; column += kSlab) {
    const auto* run = reinterpret_cast<const float4*>(
        params.scratch.slab_sums(problem, column / kSlab, row) + in_slab);
    const float4 low = ptx::load_if(status.sees_keys, run, {});
    const float4 high = ptx::load_if(status.sees_keys, run + 1, {});
    const uint4 rounded{pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y),
                        pair(high.z, high.w)};
    run_at<T>(problem.grad_q, place, column) = status.sees_keys ? rounded : uint4{};
  }
}

template <class T>
__global__ void __launch_bounds__(kRowCtaThreads)
    finish_kernel(const __grid_constant__ FinishParams params) {
  ptx::wait_for_earlier_grids();
  const int cta = blockIdx.x;
  if (cta == 0 && threadIdx.x == 0) *params.scratch.far_mark = 0;  // For the next call's speed.
  if (cta < params.sinks) {
    finish_sink<T>(params, cta);
  } else {
    finish_query<T>(params, params.queries.place(cta - params.sinks));
  }
}

}  // namespace

void launch_finish(const Call& call, QuerySums sums, cudaStream_t stream) {
  const BackwardProblem& problem = call.problem;
  const FinishParams params{call, problem.grad_sinks != nullptr ? problem.q.heads : 0,
                            RowGrid<kRowLanes>(problem.q)};
  const int ctas = params.sinks + (sums == QuerySums::none ? 0 : params.queries.ctas());
  if (ctas == 0) return;
  const auto kernel =
      problem.dtype == DType::bfloat16 ? finish_kernel<__nv_bfloat16> : finish_kernel<__half>;
  launch_dependent(kernel, {.ctas = ctas, .threads = kRowCtaThreads}, stream, params);
}

}  // namespace pagewarp::gpu::bwd
