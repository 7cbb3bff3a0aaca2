// The small gradients of the backward pass: of the routing weights and of the two biases. Each is a
// float32 sum in a fixed order.
#include <cstdint>

#include "moe/sm90/elements.cuh"
#include "moe/sm90/launch.hpp"
#include "pagewarp/device/fragment.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::experts {
namespace {

constexpr int kReductionWarps = 8;
constexpr int kReductionThreads = kReductionWarps * kWarpThreads;

/// Contiguous numbers that are float32, or of the tokens' type.
struct Gradient {
  void* data;
  bool is_float32;

  template <class T>
  PAGEWARP_DEVICE void write(int64_t index, float value) const {
    if (is_float32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<T*>(data)[index] = static_cast<T>(value);
    }
  }
};

/// A quad has a route.
template <class T>
__global__ void __launch_bounds__(kReductionThreads)
    routing_weight_kernel(const __grid_constant__ BackwardProblem backward, const int* place_of,
                          const tiled::GateBackward gate, bool has_margin) {
  gpu::allow_next_grid_unless(has_margin);
  ptx::wait_for_earlier_grids();
  const Problem& problem = backward.forward;
  const int route = (blockIdx.x * kReductionThreads + threadIdx.x) / kQuadThreads;
  const int own = threadIdx.x % kQuadThreads;
  const int64_t place = route < problem.routes() ? place_of[route] : -1;

  float sum = 0;
  for (int part = own; place >= 0 && part < gate.parts; part += kQuadThreads) {
    sum += gate.d_weight_parts[place * gate.parts + part];
  }
  if (place >= 0 && problem.down.bias.data != nullptr) {
    const int expert = problem.choices.expert_of(route);
    const uint4* d_out = vectors_of(backward.d_out, route / problem.top_k);
    for (int vector = own; vector < problem.hidden() / kVectorFeatures; vector += kQuadThreads) {
      const Vector d = Vector::unpack<T>(d_out[vector]);
      PAGEWARP_UNROLL
      for (int i = 0; i < kVectorFeatures; ++i) {
        sum += d.values[i] * read<T>(problem.down.bias, expert, vector * kVectorFeatures + i);
      }
    }
  }
  sum = quad_sum(sum);
  if (own == 0 && route < problem.routes()) {
    Gradient{backward.d_weights, problem.weights.is_float32}.write<T>(route, sum);
  }
}

/// The sum of an expert's rows, which are gathered and weighted if `routing` has the arrays. A CTA
/// has an expert and 256 features, and its warps take the places in turn.
template <class T>
__global__ void __launch_bounds__(kReductionThreads)
    bias_kernel(const Rows rows, int width, const Routing routing, const Gradient gradient,
                bool has_margin) {
  __shared__ float partial_sums[kReductionWarps][kReductionThreads];
  gpu::allow_next_grid_unless(has_margin);
  ptx::wait_for_earlier_grids();
  const int expert = blockIdx.x / ceil_div(width, kReductionThreads);
  const int first_feature = blockIdx.x % ceil_div(width, kReductionThreads) * kReductionThreads;
  const int own_feature = lane_index() * kVectorFeatures;
  const int vector = lesser(first_feature + own_feature, width - 1) / kVectorFeatures;

  Vector sums;
  const int end = routing.offsets[expert + 1];
#pragma unroll 4
  for (int place = routing.offsets[expert] + warp_index(); place < end; place += kReductionWarps) {
    const int row = routing.token_at != nullptr ? routing.token_at[place] : place;
    sums.add(routing.weight_at != nullptr ? routing.weight_at[place] : 1,
             Vector::unpack<T>(vectors_of(rows, row)[vector]));
  }
  PAGEWARP_UNROLL
  for (int i = 0; i < kVectorFeatures; ++i) {
    partial_sums[warp_index()][own_feature + i] = sums.values[i];
  }
  __syncthreads();

  float sum = 0;
  for (const auto& of_warp : partial_sums) sum += of_warp[threadIdx.x];
  const int feature = first_feature + threadIdx.x;
  if (feature < width) gradient.write<T>(int64_t{expert} * width + feature, sum);
}

template <class T>
void launch_for(const BackwardProblem& backward, const Routing& routing,
                const tiled::GateBackward& gate, const Site& site) {
  const Problem& problem = backward.forward;
  if (backward.d_weights != nullptr) {
    gpu::launch_dependent(routing_weight_kernel<T>,
                          {.ctas = ceil_div(problem.routes() * kQuadThreads, kReductionThreads),
                           .threads = kReductionThreads},
                          site.stream, backward, routing.place_of, gate, site.has_margin);
  }
  const auto sum_rows = [&](void* gradient, const Matrices& weights, const Rows& rows,
                            const Routing& order) {
    if (gradient == nullptr) return;
    const int width = kHalves * weights.half_rows;
    gpu::launch_dependent(bias_kernel<T>,
                          {.ctas = problem.choices.experts * ceil_div(width, kReductionThreads),
                           .threads = kReductionThreads},
                          site.stream, rows, width, order,
                          Gradient{gradient, weights.bias.is_float32}, site.has_margin);
  };
  sum_rows(backward.d_gate_up_bias, problem.gate_up, gate.d_preactivation,
           {.offsets = routing.offsets});
  sum_rows(backward.d_down_bias, problem.down, backward.d_out, routing);
}

}  // namespace

void launch_reductions(const BackwardProblem& problem, const Routing& routing,
                       const tiled::GateBackward& gate, const Site& site) {
  problem.forward.dtype == DType::bfloat16 ? launch_for<__nv_bfloat16>(problem, routing, gate, site)
                                           : launch_for<__half>(problem, routing, gate, site);
}

}  // namespace pagewarp::experts
