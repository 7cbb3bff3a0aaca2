// The launch that writes a custom mask's matrix of visits, a warp to each row.
#include "attention/sm90/backward/visits.cuh"
#include "attention/sm90/flex/survey.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu::bwd {
namespace {

constexpr int kWarps = 4;

PAGEWARP_DEVICE void plan_visits(const Call& call, int head, int row) {
  const Problem& problem = call.problem;
  const Sequence sequence = read_entry(problem, owner_of(call, row));
  const int first = (row - first_tile_of(call, sequence)) * call.tiling.queries;
  const Range queries{first, lesser(first + call.tiling.queries, sequence.queries.length)};
  const bool exists = first >= 0 && !queries.empty();
  const int first_key = sequence.live_keys(problem).begin;

  flex::BlockWindow window{0, 0, exists ? 0 : INT_MAX};
#pragma unroll 1
  for (int block = 0, rank = 0; block < call.scratch.visits.blocks; block += kWordBits) {
    const int key = first_key + block * kBlockKeys;
    window.touched = 0;
    if (window.next_key < key + kWordBits * kBlockKeys) {
      window = flex::survey_blocks<kBlockKeys>(problem, sequence, {queries, {head, head + 1}}, key);
    }
    const auto own = [](uint32_t bits) { return (bits >> lane_index() & 1) != 0; };
    const Visit visit(rank + __popc(window.touched & bits_of({0, lane_index()})), own(window.full));
    if (block + lane_index() < call.scratch.visits.blocks) {
      column_of(call, head, block + lane_index())[row] = own(window.touched) ? visit : Visit{};
    }
    rank += __popc(window.touched);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpThreads)
    visits_kernel(const __grid_constant__ Call call) {
  ptx::wait_for_earlier_grids();
  const VisitMatrix& visits = call.scratch.visits;
  const int row = blockIdx.x * kWarps + warp_index();
  if (row < visits.heads * visits.tiles) plan_visits(call, row / visits.tiles, row % visits.tiles);
}

}  // namespace

void launch_visits(const Call& call, cudaStream_t stream) {
  const int rows = call.scratch.visits.heads * call.scratch.visits.tiles;
  if (rows == 0) return;
  launch_dependent(visits_kernel,
                   {.ctas = ceil_div(rows, kWarps), .threads = kWarps * kWarpThreads}, stream,
                   call);
}

}  // namespace pagewarp::gpu::bwd
