// The widener warpgroup: turns tiles of an FP8 cache into 16-bit ones, exactly.
//
// Values are always widened. wgmma reads FP8 only along K, so they would have to be transposed
// otherwise, and its FP8 sums keep too few bits for a long sequence. Keys are widened unless the
// queries are FP8 too: a score has few enough terms.
#pragma once

#include <cstdint>

#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/tile_source.cuh"

namespace pagewarp::gpu::fwd::general {

/// Neighbouring lanes take the same columns of neighbouring rows, so no access has a bank conflict.
template <class From, class To>
PAGEWARP_DEVICE void widen_tile(From from, To to) {
  constexpr int kChunk = 16;
  constexpr int kThreadsPerRow = kWarpgroupThreads / From::kRows;
  constexpr int kThreadColumns = From::kColumns / kThreadsPerRow;
  // As many as the registers hold.
  constexpr int kChunksInHand = lesser(kThreadsPerRow == 1 ? 4 : 2, kThreadColumns / kChunk);
  static_assert(kThreadColumns % (kChunksInHand * kChunk) == 0);
  const int thread = fresh_thread_index() % kWarpgroupThreads;
  constexpr int kThreads = kThreadsPerRow * From::kRows;  // Whole warps.
  if (kThreads < kWarpgroupThreads && uniform(thread) >= kThreads) return;
  const int row = thread % From::kRows;
  const int first_column = thread / From::kRows * kThreadColumns;

  // Tiles are aligned to the swizzle's period, so an address can stand for an offset.
  const auto chunk_at = [](auto view, uint32_t first, int column) -> uint4& {
    return ptx::shared_at<uint4>(decltype(view)::Layout::offset_after(first, column));
  };
  const auto widened = [](uint32_t low, uint32_t high) {
    const uint2 first = ptx::widen<typename To::Element>(low);
    const uint2 second = ptx::widen<typename To::Element>(high);
    return uint4{first.x, first.y, second.x, second.y};
  };
#pragma unroll 1
  for (int first = 0; first < kThreadColumns; first += kChunksInHand * kChunk) {
    const uint32_t source = from.address + from.offset(row, first_column + first);
    const uint32_t target = to.address + to.offset(row, first_column + first);
    uint4 chunks[kChunksInHand];
    PAGEWARP_UNROLL
    for (int i = 0; i < kChunksInHand; ++i) chunks[i] = chunk_at(from, source, i * kChunk);
    PAGEWARP_UNROLL
    for (int i = 0; i < kChunksInHand; ++i) {
      chunk_at(to, target, i * kChunk) = widened(chunks[i].x, chunks[i].y);
      chunk_at(to, target, i * kChunk + kChunk / 2) = widened(chunks[i].z, chunks[i].w);
    }
  }
}

/// From one operand's loaded tiles to its widened ones. A block is `kParts` tiles.
template <int kParts, class From, class To>
class Widening {
 public:
  PAGEWARP_DEVICE Widening(LoadedTiles<From> from, To& to, Pipeline<To::kStages>& pipeline)
      : from_(from), to_(to), writer_(pipeline) {}

  PAGEWARP_DEVICE void widen_next() {
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      const auto [target, full] = writer_.acquire();
      const int source = from_.wait();
      widen_tile(from_[source], to_[target]);
      from_.release(source);
      fence_tile_writes();
      full.arrive_as_warp();
    }
  }

 private:
  LoadedTiles<From> from_;
  To& to_;
  PipelineWriter<To::kStages> writer_;
};

template <int kParts, class From, class To>
PAGEWARP_DEVICE auto widening(LoadedTiles<From> from, To& to, Pipeline<To::kStages>& pipeline) {
  return Widening<kParts, From, To>(from, to, pipeline);
}

template <class... Widenings>
PAGEWARP_DEVICE void widen_blocks(WorkQueue& queue, Widenings... operands) {
  queue.for_each([&](const QueuedItem& item) {
#pragma unroll 1
    for (int blocks = uniform(item.blocks.size()); blocks > 0; --blocks)
      (operands.widen_next(), ...);
  });
}

template <class Config>
PAGEWARP_DEVICE void widen_tiles(const Params& params, SharedMemory<Config>& shared) {
  const auto values =
      widening<Config::kValueParts>(LoadedTiles(params, shared.values, shared.value_pipeline),
                                    shared.widened_values, shared.widened_value_pipeline);
  if constexpr (Config::kWidensKeys) {
    const auto keys =
        widening<Config::kKeyParts>(LoadedTiles(params, shared.keys, shared.key_pipeline),
                                    shared.widened_keys, shared.widened_key_pipeline);
    widen_blocks(shared.queue, keys, values);
  } else {
    widen_blocks(shared.queue, values);
  }
}

}  // namespace pagewarp::gpu::fwd::general
