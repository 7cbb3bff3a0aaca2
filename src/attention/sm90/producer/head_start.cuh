// Between two kernels of a stream, memory would idle for several microseconds. Under programmatic
// dependent launch (PDL) a CTA starts early, so once it has found its stream-K range it prefetches
// the first keys into L2, before it waits for the kernel before:
//
//   earlier kernel   ... load | load | last block, merge | exit
//   this one            | launch | find the range | prefetch   | wait ends | load | load ...
//
// The lengths, the table and the cache may all still change then. That only wastes the request:
// L2 is where writes land, so it never holds a stale line.
#pragma once

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/producer/prefetch.cuh"

namespace pagewarp::gpu::fwd {

/// What an SM gets from HBM while one grid ends and the next one's loaders begin.
inline constexpr int kHeadStartBytes = 64 * 1024;

/// Asks for the `part`-th `kHeadStartBytes` of an item's keys and values. `threads` threads call
/// it, in whole warps, and each takes a key at a time. `kWidth` is at least that of both.
template <class Stored, int kWidth, int kBlockKeys>
PAGEWARP_DEVICE void prefetch_keys(const Problem& problem, const WorkItem& item, int part,
                                   int threads) {
  constexpr int kKeys = kHeadStartBytes / (2 * kWidth * sizeof(Stored));
  const Sequence& sequence = item.sequence;
  const Range live = sequence.live_keys(problem);
  const int first = greater(item.blocks.begin * kBlockKeys, live.begin) + part * kKeys;
  const int end = lesser(lesser(item.blocks.end * kBlockKeys, live.end), first + kKeys);
#pragma unroll 1
  for (int key = first + threadIdx.x % threads; key < end; key += threads) {
    const Slot slot = problem.page_table.locate(sequence.cache_row, sequence.key_offset + key);
    if (!problem.k.holds(slot.page)) continue;
    prefetch_row<Stored, kWidth>(problem.k, slot, item.kv_head);
    prefetch_row<Stored, kWidth>(problem.v, slot, item.kv_head);
  }
  __syncwarp();
}

}  // namespace pagewarp::gpu::fwd
