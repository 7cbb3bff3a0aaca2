// A CTA for each merge, a warp for each row, and four columns to a lane.
//
// Merging in the attention kernel, by whichever piece ends last, would need a counter that starts
// at zero, and a workspace may hold anything.
#include "attention/merge.hpp"
#include "attention/row_state.cuh"
#include "pagewarp/device/warp.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kLaneColumns = 4;
/// Pieces in flight in 64 registers, and in 128.
constexpr int kSmallBatch = 6;
constexpr int kLargeBatch = 16;

struct MergeParams {
  Problem problem;
  const Merge* merges;
  States states;
};

/// A lane's part of one state.
struct Part {
  float4 sums;
  RowTotal total;
};

PAGEWARP_DEVICE Part folded(const Part& earlier, const Part& later) {
  const Fold fold(earlier.total, later.total);
  const float4& a = earlier.sums;
  const float4& b = later.sums;
  return {{fold(a.x, b.x), fold(a.y, b.y), fold(a.z, b.z), fold(a.w, b.w)}, fold.total()};
}

template <int kBatch>
PAGEWARP_DEVICE Part fold_pieces(const States& states, const Merge& merge, int row, int column) {
  const auto load = [&](int piece) {
    const int state = merge.first_state + piece * merge.stride + row;
    const float2 total = *states.total(state);
    return Part{*reinterpret_cast<const float4*>(states.sums(state) + column), {total.x, total.y}};
  };
  // The folds must go in order, but the loads of `kBatch` pieces can wait for memory together.
  Part result = load(0);
  for (int first = 1; first < merge.pieces; first += kBatch) {
    Part parts[kBatch];
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < merge.pieces) parts[i] = load(first + i);
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= merge.pieces) break;
      result = folded(result, parts[i]);
    }
  }
  return result;
}

template <class T>
PAGEWARP_DEVICE void finish(const Problem& problem, QueryRow place, int column, const Part& part) {
  const RowResult result = finish_row<T>(problem, part.total, place.head);
  if (column == 0 && problem.lse.data != nullptr)
    problem.lse.at(place.slot, place.head) = result.lse;
  const auto pair = [&](float low, float high) {
    return result.factor == 0 ? 0 : ptx::pack<T>(low * result.factor, high * result.factor);
  };
  *reinterpret_cast<uint2*>(problem.out.row(place.slot, place.head) + column * sizeof(T)) = {
      pair(part.sums.x, part.sums.y), pair(part.sums.z, part.sums.w)};
}

template <class T, int kBatch>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads, kBatch == kSmallBatch ? 2 : 1)
    merge_kernel(const __grid_constant__ MergeParams params) {
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const auto& [problem, merges, states] = params;
  const Merge merge = merges[blockIdx.x];
  if (merge.pieces == 0) return;

  const WorkItem& item = merge.item;
  const int warps = blockDim.x / kWarpThreads;
#pragma unroll 1
  for (int row = merge.rows.begin + warp_index(); row < merge.rows.end; row += warps) {
#pragma unroll 1
    for (int column = lane_index() * kLaneColumns; column < states.width;
         column += kWarpThreads * kLaneColumns) {
      const Part part = row < item.used_rows(problem)
                            ? fold_pieces<kBatch>(states, merge, row, column)
                            : Part{{}, RowTotal::of_no_keys()};
      if (item.result_state == kNoState) {
        finish<T>(problem, item.locate(problem, row), column, part);
      } else {
        const int state = item.result_state + row;
        *reinterpret_cast<float4*>(states.sums(state) + column) = part.sums;
        if (column == 0) *states.total(state) = {part.total.reference, part.total.sum};
      }
    }
  }
}

/// The small kernel takes half as many SMs from the launch that follows, while it waits its turn.
template <class T>
auto kernel_for(const Problem& problem, const Schedule& schedule) {
  const bool many_pieces = int64_t{problem.batch} * problem.k.heads * kSmallBatch < schedule.teams;
  return many_pieces ? merge_kernel<T, kLargeBatch> : merge_kernel<T, kSmallBatch>;
}

}  // namespace

void launch_merges(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                   cudaStream_t stream) {
  MergeParams params{problem, plan.merges, {plan.states, schedule.state_floats, problem.v.width}};
  void* arguments[]{&params};
  const auto kernel = problem.dtype == DType::bfloat16
                          ? kernel_for<__nv_bfloat16>(problem, schedule)
                          : kernel_for<__half>(problem, schedule);
  // Beside tickets most merges are empty, and smaller CTAs let all of them be resident at once.
  const int most_warps = schedule.route == Route::both ? 8 : kMaxWarps;
  const int warps = lesser(expected_rows(problem), most_warps);
  launch_dependent(reinterpret_cast<const void*>(kernel),
                   {.ctas = schedule.merges(), .threads = warps * kWarpThreads}, arguments, stream);
}

}  // namespace pagewarp::gpu
