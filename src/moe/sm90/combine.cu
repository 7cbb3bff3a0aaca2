// The combine: a thread adds up eight features of one token's results, or of its routes' gradients.
// The sum is in float32 and in the order of the token's choices, so its bits never vary.
#include <cstdint>

#include "moe/sm90/elements.cuh"
#include "moe/sm90/launch.hpp"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::experts {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kChoiceBatch = 8;  ///< Choices whose loads wait for memory together.

struct CombineParams {
  Problem problem;
  Rows results;
  const int* place_of;
  bool has_margin;

  PAGEWARP_HOST_DEVICE int ctas_per_token() const {
    return ceil_div(problem.hidden(), kCombineThreads * kVectorFeatures);
  }

  /// Of the results, or -1.
  PAGEWARP_DEVICE int row_of(int route) const {
    if (place_of != nullptr) return place_of[route];
    return problem.choices.expert_of(route) >= 0 ? route : -1;
  }
};

/// Each lane reads one choice, and passes it on to the others. The product before this launch had
/// waited for the routing when it let this one start, so only the results need waiting for.
template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineParams params) {
  gpu::allow_next_grid_unless(params.has_margin);
  ptx::fence_acquire_gpu();
  const Problem& problem = params.problem;
  const int token = blockIdx.x / params.ctas_per_token();
  const int vector = blockIdx.x % params.ctas_per_token() * kCombineThreads + threadIdx.x;
  const bool is_live = vector * kVectorFeatures < problem.hidden();

  Vector sums;
  for (int first = 0; first < problem.top_k; first += kChoiceBatch) {
    const int choice = first + lane_index() % kChoiceBatch;
    int own_row = -1;
    float own_weight = 1;
    if (choice < problem.top_k) {
      if (problem.weights.data != nullptr) own_weight = read<T>(problem.weights, token, choice);
      own_row = params.row_of(token * problem.top_k + choice);
    }
    if (own_row < 0) own_weight = 0;  // It may be NaN.
    ptx::wait_for_earlier_grids();

    uint4 results[kChoiceBatch];
    PAGEWARP_UNROLL
    for (int i = 0; i < kChoiceBatch; ++i) {
      const int row = __shfl_sync(kWholeWarp, own_row, i);
      results[i] = is_live && row >= 0 ? __ldcs(vectors_of(params.results, row) + vector) : uint4{};
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kChoiceBatch; ++i) {
      sums.add(__shfl_sync(kWholeWarp, own_weight, i), Vector::unpack<T>(results[i]));
    }
  }
  ptx::store_if(is_live, vectors_of(problem.out, token) + vector, sums.pack<T>());
}

}  // namespace

void launch_combine(const Problem& problem, const Rows& results, const int* place_of,
                    const Site& site) {
  const CombineParams params{problem, results, place_of, site.has_margin};
  gpu::launch_dependent(
      problem.dtype == DType::bfloat16 ? combine_kernel<__nv_bfloat16> : combine_kernel<__half>,
      {.ctas = problem.tokens * params.ctas_per_token(), .threads = kCombineThreads}, site.stream,
      params);
}

}  // namespace pagewarp::experts
