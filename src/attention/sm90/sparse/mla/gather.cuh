// Scattered rows into a stage, by cp.async. A loader warp has 16 of the stage's rows and copies
// four at a time, eight lanes to each, so that an instruction reads and writes whole lines.
#pragma once

#include <cstdint>

#include "attention/sm90/sparse/mla/config.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

inline constexpr int kLineBytes = Stage::Layout::kSpanBytes;
inline constexpr int kPanelBytes = Stage::Layout::kPanelBytes;
inline constexpr int kPanelWidth = Stage::Layout::kPanelWidth;
inline constexpr int kChunkBytes = 16;
inline constexpr int kLineChunks = kLineBytes / kChunkBytes;
inline constexpr int kBatchRows = kWarpThreads / kLineChunks;
inline constexpr int kBatches = kWarpKeys / kBatchRows;

/// The row of the stage whose address this thread looks up. Two lanes share each.
PAGEWARP_DEVICE int looked_up_row() {
  const uint32_t thread = fresh_thread_index();
  return thread / kWarpThreads * kWarpKeys + thread % kWarpKeys;
}

/// A thread's place in one of its warp's batches of rows.
struct BatchPlace {
  uint32_t row;
  uint32_t chunk;

  PAGEWARP_DEVICE explicit BatchPlace(int batch) {
    const uint32_t thread = fresh_thread_index();
    row = thread / kWarpThreads * kWarpKeys + batch * kBatchRows +
          thread % kWarpThreads / kLineChunks;
    chunk = thread % kLineChunks;
  }

  /// Its chunk of the first panel.
  PAGEWARP_DEVICE uint32_t in(Stage stage) const {
    return stage.address + Stage::offset(row, chunk * kChunkBytes / sizeof(Element));
  }
};

/// A row in global memory, or a row of zeros.
class SourceRow {
 public:
  /// `looked_up` is the address of the thread's `looked_up_row`, or null.
  PAGEWARP_DEVICE SourceRow(const char* looked_up, BatchPlace place) {
    const auto* start = reinterpret_cast<const char*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(looked_up), place.row % kWarpKeys));
    absent_ = start == nullptr;
    chunk_ = start + place.chunk * kChunkBytes;
  }

  /// Copies the thread's chunk of the line that begins at `byte`.
  PAGEWARP_DEVICE void copy_line(uint32_t destination, int byte, ptx::L2Policy policy) const {
    ptx::cp_async_16(destination, chunk_ + byte, absent_, policy);
  }

 private:
  const char* chunk_;
  bool absent_;
};

/// Fills `kColumns` columns of the warp's rows, from `first` on.
template <int kColumns>
PAGEWARP_DEVICE void gather_columns(Stage stage, int first, const char* looked_up,
                                    ptx::L2Policy policy) {
  PAGEWARP_UNROLL
  for (int batch = 0; batch < kBatches; ++batch) {
    const BatchPlace place(batch);
    const SourceRow source(looked_up, place);
    const uint32_t destination = place.in(stage) + first / kPanelWidth * kPanelBytes;
    PAGEWARP_UNROLL
    for (int panel = 0; panel < kColumns / kPanelWidth; ++panel) {
      source.copy_line(destination + panel * kPanelBytes, panel * kLineBytes, policy);
    }
  }
}

/// Asks L2 for the first `kBytes` of the warp's rows, which may begin anywhere in a line.
template <int kBytes>
PAGEWARP_DEVICE void prefetch_rows(const char* looked_up) {
  constexpr int kLanesPerRow = kWarpThreads / kWarpKeys;
  if (looked_up == nullptr) return;
  PAGEWARP_UNROLL
  for (int byte = 0; byte < kBytes + kLineBytes - kChunkBytes; byte += kLanesPerRow * kLineBytes) {
    ptx::prefetch_to_l2(looked_up +
                        lesser(byte + fresh_lane_index() / kWarpKeys * kLineBytes, kBytes - 1));
  }
}

}  // namespace pagewarp::gpu::fwd::sparse::mla
