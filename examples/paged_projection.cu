// The building blocks in a kernel that is not attention: out = tokens * weights, for every token of
// a ragged batch in a paged store. A CTA takes a sequence. One warp streams its tiles through a
// ring, and a warpgroup multiplies them without knowing how they were stored.
//
//   nvcc -std=c++20 -gencode=arch=compute_90a,code=sm_90a -Iinclude examples/paged_projection.cu

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "pagewarp/device/mma.cuh"
#include "pagewarp/device/paged_gather.cuh"
#include "pagewarp/device/paged_tma.cuh"
#include "pagewarp/device/sequence_extents.hpp"

using namespace pagewarp;
using Bf16 = __nv_bfloat16;

constexpr int kInputs = 64, kOutputs = 32, kTileRows = 64, kStages = 3;
using TokenTile = SharedTile<Bf16, kTileRows, kInputs, kStages>;
using WeightTile = SharedTile<Bf16, kInputs, kOutputs>;

__global__ void project(const __grid_constant__ PagedTensorMap store, PageTable table,
                        SequenceExtents batch, PagedTensor weights, float* out) {
  using Tma = PagedTmaLoader<TokenTile::View>;
  using Gather = PagedGather<WeightTile::View>;
  __shared__ TokenTile token_tile;
  __shared__ WeightTile weight_tile;
  __shared__ Pipeline<kStages> ring;
  __shared__ Barrier weights_landed;

  if (threadIdx.x == 0) {
    ring.init(Tma::kArrivals, kWarpgroupWarps);
    weights_landed.init(Gather::kArrivals);
    fence_barrier_init();
  }
  __syncthreads();

  const int sequence = blockIdx.x;
  const int length = batch[sequence].length;

  if (warp_index() == kWarpgroupWarps) {
    // The gather needs no descriptor. Without a table, the weights are one page of kInputs rows.
    const PageTable no_table;
    const Gather gather(weights, no_table);
    const TileOrigin whole{.sequence = 0, .token = 0, .head = 0, .column = 0, .live = {0, kInputs}};
    gather.load(weight_tile[0], gather.look_up(whole), weights_landed);

    const Tma tma(store, table);
    PipelineWriter writer(ring);
    for (int token = 0; token < length; token += kTileRows) {
      const auto boxes = tma.look_up(
          {.sequence = sequence, .token = token, .head = 0, .column = 0, .live = {0, length}});
      const auto [stage, full] = writer.acquire();
      tma.load(token_tile[stage], boxes, full);
    }
    // The gather's arrivals are this warp's own, so it stays until they are in.
    weights_landed.wait(0);
    return;
  }

  weights_landed.wait(0);
  fence_tile_writes();
  PipelineReader reader(ring);
  // No two sequences share a tile of `out`, and dead rows arrive as zeros: no store needs a bound.
  out += batch.scratch_offset(sequence, kTileRows) * kOutputs;
  for (int token = 0; token < length; token += kTileRows) {
    const int stage = reader.wait();
    Accumulator<kOutputs> result;
    mma(result, token_tile[stage], weight_tile[0], Accumulate::no);
    reader.release(stage);
    PAGEWARP_UNROLL
    for (int c = 0; c < result.kColumnsPerThread; ++c) {
      out[(token + fragment_row(0)) * kOutputs + fragment_column(c)] = result(0, c);
      out[(token + fragment_row(1)) * kOutputs + fragment_column(c)] = result(1, c);
    }
  }
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

/// The copy lives until the program ends.
template <class T>
T* upload(const std::vector<T>& host) {
  T* device = nullptr;
  check(cudaMalloc(&device, host.size() * sizeof(T)));
  check(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  return device;
}

/// `values` as [pages, rows, 1 head, width].
PagedTensor upload_tensor(const std::vector<Bf16>& values, int pages, int rows, int width) {
  const int64_t row_bytes = width * sizeof(Bf16);
  return {.data = reinterpret_cast<char*>(upload(values)),
          .pages = pages,
          .page_size = rows,
          .heads = 1,
          .width = width,
          .page_stride = rows * row_bytes,
          .token_stride = row_bytes,
          .head_stride = row_bytes};
}

// Small integers, so that the GPU and the CPU agree exactly.
float input(int sequence, int token, int i) { return (sequence + 3 * token + 5 * i) % 13 - 6; }
float weight(int i, int j) { return (7 * i + 3 * j) % 11 - 5; }

int main() {
  int major = 0;
  const cudaError_t found = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (major != 9) {
    std::printf("skipped, for want of a Hopper GPU: %s\n",
                found == cudaSuccess ? "GPU 0 is of another kind" : cudaGetErrorString(found));
    return 77;
  }

  constexpr int kSequences = 5, kPageSize = 16, kTableWidth = 40, kPages = 64;
  const std::vector<int32_t> lengths{1, 0, 64, 601, 130};

  // Pages are dealt from the end of the pool. Unused slots hold NaN, and unused entries -1.
  std::vector<Bf16> pool(kPages * kPageSize * kInputs, Bf16(NAN));
  std::vector<int32_t> ids(kSequences * kTableWidth, -1);
  for (int sequence = 0, page = kPages; sequence < kSequences; ++sequence) {
    for (int token = 0; token < lengths[sequence]; ++token) {
      if (token % kPageSize == 0) ids[sequence * kTableWidth + token / kPageSize] = --page;
      Bf16* row = &pool[(page * kPageSize + token % kPageSize) * kInputs];
      for (int i = 0; i < kInputs; ++i) row[i] = input(sequence, token, i);
    }
  }
  std::vector<Bf16> weights(kInputs * kOutputs);
  for (int i = 0; i < kInputs * kOutputs; ++i) weights[i] = weight(i / kOutputs, i % kOutputs);

  const PagedTensor store = upload_tensor(pool, kPages, kPageSize, kInputs);
  const PageTable table{upload(ids), kTableWidth, Divisor(kPageSize)};
  const SequenceExtents batch{.capacity = kTableWidth * kPageSize, .used = upload(lengths)};
  std::vector<float> out(batch.scratch_rows(kSequences, kTileRows) * kOutputs, NAN);
  float* device_out = upload(out);

  project<<<kSequences, kWarpgroupThreads + kWarpThreads>>>(
      encode_paged_tensor_map<TokenTile::View>(store, kPageSize), table, batch,
      upload_tensor(weights, 1, kInputs, kOutputs), device_out);
  check(cudaGetLastError());
  check(cudaMemcpy(out.data(), device_out, out.size() * sizeof(float), cudaMemcpyDeviceToHost));

  int tokens = 0, wrong = 0;
  for (int sequence = 0; sequence < kSequences; ++sequence) {
    const float* got = &out[batch.scratch_offset(sequence, kTileRows) * kOutputs];
    for (int token = 0; token < lengths[sequence]; ++token, ++tokens) {
      for (int j = 0; j < kOutputs; ++j) {
        float sum = 0;
        for (int i = 0; i < kInputs; ++i) sum += input(sequence, token, i) * weight(i, j);
        wrong += got[token * kOutputs + j] != sum;
      }
    }
  }
  std::printf("projected %d tokens of %d sequences: %d values differ from the CPU's\n", tokens,
              kSequences, wrong);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
