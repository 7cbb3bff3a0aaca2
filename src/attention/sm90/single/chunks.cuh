// Where a warp's keys and values lie. Each lane finds one row of a chunk: the first 16 lanes its
// keys, and the others its values.
//
// A new token (problem/cache_write.hpp) is read from where the caller has it, and never from the
// cache. So one CTA can write it there meanwhile, and no other has to wait for that.
#pragma once

#include <cstdint>

#include "attention/problem/cache_write.hpp"
#include "attention/problem/sequence.hpp"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/single/shape.hpp"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::fwd::single {

class ChunkFinder {
 public:
  PAGEWARP_DEVICE ChunkFinder(const Problem& problem, const CacheWrite& write, int kv_head)
      : problem_(problem),
        cache_(has_key() ? problem.k : problem.v),
        source_(has_key() ? write.k : write.v),
        kv_head_(kv_head),
        write_(write) {}

  /// Before the other calls.
  PAGEWARP_DEVICE void read_slots() {
    new_slot_ = own_row() < write_.tokens ? write_.slots[own_row()] : -1;
  }

  /// This lane's row of the chunk from `first_key` on, or null if it is not live.
  PAGEWARP_DEVICE const char* find(const Sequence& sequence, int first_key) const {
    const int key = first_key + own_row();
    const Slot slot = key < sequence.keys ? problem_.page_table.locate(sequence.cache_row,
                                                                       sequence.key_offset + key)
                                          : Slot{-1, 0};
    const char* row = cache_.row(slot, kv_head_);
    const int64_t number = int64_t{slot.page} * cache_.page_size + slot.token;
#pragma unroll 1
    for (int token = 0; token < write_.tokens; ++token) {
      if (from_lane(new_slot_, token) == number) row = source_.row({0, token}, kv_head_);
    }
    return cache_.holds(slot.page) ? row : nullptr;
  }

  template <int kWidth>
  PAGEWARP_DEVICE void prefetch(const char* row) const {
    constexpr int kLineColumns = 64;
    PAGEWARP_UNROLL
    for (int column = 0; column < kWidth; column += kLineColumns) {
      if (row != nullptr && column < cache_.width) ptx::prefetch_to_l2(row + 2 * column);
    }
  }

  /// Those of this KV head.
  PAGEWARP_DEVICE void write_new_tokens() const {
    static_assert(kMaxWidth <= kChunkKeys * kRunWidth && kMaxNewTokens <= kChunkKeys);
#pragma unroll 1
    for (int token = 0; token < write_.tokens; ++token) {
      const int64_t number = from_lane(new_slot_, token);
      if (number < 0 || number >= cache_.tokens() || own_row() * kRunWidth >= cache_.width)
        continue;
      const Slot slot{static_cast<int>(number) / cache_.page_size,
                      static_cast<int>(number) % cache_.page_size};
      reinterpret_cast<uint4*>(cache_.row(slot, kv_head_))[own_row()] =
          reinterpret_cast<const uint4*>(source_.row({0, token}, kv_head_))[own_row()];
    }
    __syncwarp();
  }

 private:
  PAGEWARP_DEVICE static bool has_key() { return lane_index() < kChunkKeys; }
  PAGEWARP_DEVICE static int own_row() { return lane_index() % kChunkKeys; }

  const Problem& problem_;
  const PagedTensor& cache_;
  const PagedTensor& source_;
  int kv_head_;
  const CacheWrite& write_;
  int64_t new_slot_;
};

}  // namespace pagewarp::gpu::fwd::single
