// The indexer's top-k: a cluster for each row finds the least rank to keep, and then lists the keys
// from there up. Their order follows from their positions alone, whatever the cluster's size.
#include <algorithm>
#include <bit>

#include "indexer/sm90/top_k/radix_select.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::index {
namespace {

/// For no more keys than this, a cluster's exchanges cost what its other CTAs save.
constexpr int kMostKeysAlone = 16384;
static_assert(kMostKeysAlone >= indexer::kMaxTop);

struct TopKParams {
  Pass pass;
  Divisor cluster_size;
};

struct Row {
  int32_t* out;
  int entry;
  int visible;
};

struct TopKMemory {
  SelectMemory select;
  int kept[indexer::kMaxTop];  ///< The positions of this CTA's keys.
  CtaScan::Storage scan;
  AllReduce::Storage all_reduce;
  Row row;
  int kept_before;
};

/// One warp does the arithmetic, which would keep an SM busy for a microsecond if all did.
PAGEWARP_DEVICE Row look_up(const Pass& pass, int index, Row& shared) {
  if (warp_index() == 0) {
    const QueryToken token = pass.token(index);
    shared = {pass.problem.out[token.slot], token.entry, pass.problem.visible(token)};
  }
  __syncthreads();
  return {shared.out, shared.entry, uniform(shared.visible)};
}

/// Lists the slice's keys of rank `least` or more, and returns how many they are.
PAGEWARP_DEVICE int compact(const Slice& slice, indexer::Rank least, CtaScan& scan, int* kept) {
  int count = 0;
#pragma unroll 1
  for (int round = 0; round < slice.rounds(); ++round) {
    uint32_t bits = slice.has_strip(round) ? slice.strip(round).at_least(least) : 0;
    const auto [before, total] = scan.of(__popc(bits));
    const int first = slice.first_of_lane(round);
    for (int* place = kept + count + before; bits != 0; ++place) {
      const uint32_t i = 31 - __clz(bits);
      *place = first + Strip::offset(i);
      bits ^= 1U << i;
    }
    __syncwarp();
    count += total;
  }
  return count;
}

/// The sum of `count` over the cluster's earlier CTAs. It synchronises the CTA.
PAGEWARP_DEVICE int kept_before(int count, AllReduce& over_cluster, int& result) {
  if (warp_index() == 0) {
    const int sum = over_cluster(lane_index() > cluster_rank() ? count : 0);
    if (lane_index() == cluster_rank()) result = sum;
  }
  __syncthreads();
  return result;
}

PAGEWARP_DEVICE void keep_all(const indexer::Problem& problem, const Row& row) {
#pragma unroll 2
  for (int i = threadIdx.x; i < problem.top; i += kTopKThreads) {
    row.out[i] = i < row.visible ? problem.name_of(row.entry, i) : indexer::kNoKey;
  }
}

PAGEWARP_DEVICE void keep_best(const indexer::Problem& problem, const Row& row, const Slice& slice,
                               TopKMemory& shared, AllReduce& over_cluster) {
  const indexer::Rank least =
      RadixSelect(shared.select, over_cluster).least_kept(slice, problem.top);
  CtaScan scan(shared.scan);
  const int count = compact(slice, least, scan, shared.kept);
  int32_t* out = row.out + kept_before(count, over_cluster, shared.kept_before);
#pragma unroll 2
  for (int i = threadIdx.x; i < count; i += kTopKThreads) {
    // Offsets that fall can leave a row unscored, and its grades are then anything.
    out[i] = problem.name_of(row.entry, lesser(shared.kept[i], row.visible - 1));
  }
}

__global__ void __launch_bounds__(kTopKThreads, 1)
    top_k_kernel(const __grid_constant__ TopKParams params) {
  const auto& [pass, cluster_size] = params;
  allow_next_grid_unless(pass.has_margin);
  auto& shared = shared_memory<TopKMemory>();
  AllReduce over_cluster(shared.all_reduce, cluster_size.value());
  // The score kernel lets this one start only after its own wait, so the lengths are there.
  if (!pass.is_scored) ptx::wait_for_earlier_grids();
#pragma unroll 1
  for (int index = cluster_size.quotient(blockIdx.x); index < pass.rows;
       index += cluster_size.quotient(gridDim.x)) {
    const Row row = look_up(pass, index, shared.row);
    const Divisor ctas = row.visible > kMostKeysAlone ? cluster_size : Divisor();
    over_cluster.take_part(ctas.value());
    ptx::wait_for_earlier_grids();
    if (cluster_rank() < ctas.value()) {
      const Slice slice(pass.grades_of(index), row.visible, cluster_rank(), ctas);
      row.visible <= pass.problem.top ? keep_all(pass.problem, row)
                                      : keep_best(pass.problem, row, slice, shared, over_cluster);
    }
    __syncthreads();
  }
}

int choose_cluster_size(const Pass& pass) {
  const int most = pass.row_grades > kMostKeysAlone ? pass.sms / pass.rows : 1;
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(most, 1, kMaxClusterSize)));
}

}  // namespace

void launch_top_k(const Pass& pass, cudaStream_t stream) {
  const int cluster_size = choose_cluster_size(pass);
  const int clusters = pass.has_margin ? lesser(pass.rows, pass.sms / cluster_size) : pass.rows;
  launch_with_shared<top_k_kernel, TopKMemory>(
      {.ctas = clusters * cluster_size, .threads = kTopKThreads, .cluster_size = cluster_size},
      TopKParams{pass, Divisor(cluster_size)}, stream);
}

}  // namespace pagewarp::gpu::index
