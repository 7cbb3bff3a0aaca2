// The grouped product's only memory: the counter of tiles, the survey of the groups, and each CTA's
// ring of descriptors.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "pagewarp/device/portable.hpp"
#include "runtime/max_sms.hpp"

namespace pagewarp::gemm {

/// The descriptors of a tile.
enum MapIndex { kInputMap, kWeightMap, kOutMap, kTileMaps };

/// Tiles that a CTA has in hand: one being stored, one multiplied, one loaded, and the rest of a
/// run.
inline constexpr int kQueueStages = 6;

inline constexpr int kMostSurveyedGroups = 4096;

/// The groups that have any tokens.
struct Survey {
  struct Entry {
    int group;
    Range tokens;
  };

  int count;
  bool are_crowded;  ///< Too many tokens each for the narrow shape.
  Entry entries[kMostSurveyedGroups];
};

struct alignas(128) DeviceWorkspace {
  CUtensorMap maps[kMaxSms][kQueueStages][kTileMaps];
  unsigned long long fetched;  ///< Work ids so far, apart from those that clusters start with.
  Survey survey;

  static constexpr size_t bytes() { return sizeof(DeviceWorkspace) + alignof(DeviceWorkspace); }

  static DeviceWorkspace* in(void* workspace) {
    const size_t padding = -reinterpret_cast<uintptr_t>(workspace) % alignof(DeviceWorkspace);
    return reinterpret_cast<DeviceWorkspace*>(static_cast<char*>(workspace) + padding);
  }
};

}  // namespace pagewarp::gemm
