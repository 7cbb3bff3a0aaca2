// Dequantises FP8 records in the stage itself, since shared memory has no room for a second ring.
//
// A line of 128 codes lands in the first of the two panels that it will fill, and a key's scales in
// the last panel that no codes land in. Only the warp that copied a row touches it, so it needs no
// barrier. A value is code * scale in float32, rounded once.
//
// In a cluster each warp dequantises half of its rows, and swaps them with its twin in the other
// CTA.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <type_traits>

#include "attention/sm90/sparse/mla/gather.cuh"
#include "runtime/sm90/partner.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

template <class Record, int kClusterSize>
class Records {
  static constexpr bool kIsV4 = std::is_same_v<Record, V4Record>;
  static constexpr int kCodePanels = Record::kCodes / kPanelWidth;
  static constexpr int kCodeLines = ceil_div(Record::kCodes, kLineBytes);
  static constexpr int kScalePanel = kCodePanels / 2 * 2 - 1;
  using Scales = std::conditional_t<kIsV4, uint16_t, float>;  ///< Of a line.
  static constexpr int kRotaryOffset = Record::kCodes + (kIsV4 ? 0 : Record::kScaleBytes);
  static constexpr int kOwnBatches = kBatches / kClusterSize;

 public:
  /// `key` is that of the thread's `looked_up_row`, with null addresses if it is absent.
  PAGEWARP_DEVICE static void prefetch(const LatentKey& key) {
    prefetch_rows<kRotaryOffset + kRotaryBytes>(is_own_row() ? key.latent : nullptr);
    if (kIsV4 && key.scales != nullptr) ptx::prefetch_to_l2(key.scales);
  }

  /// Each CTA reads all the rotary columns itself, since they need no work.
  PAGEWARP_DEVICE static void copy(Stage stage, const LatentKey& key, ptx::L2Policy policy) {
    if (is_own_row()) copy_scales(scales_at(stage, looked_up_row()), key);
    PAGEWARP_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      const BatchPlace place(batch ^ first_batch());
      const SourceRow source(key.latent, place);
      const uint32_t codes = codes_at(stage, place.row, place.chunk * kChunkBytes);
      PAGEWARP_UNROLL
      for (int line = 0; line < (batch < kOwnBatches ? kCodeLines : 0); ++line) {
        source.copy_line(codes + 2 * line * kPanelBytes, line * kLineBytes, policy);
      }
      source.copy_line(place.in(stage) + kCodePanels * kPanelBytes, kRotaryOffset, policy);
      __pipeline_commit();
    }
  }

  /// Each batch of rows as soon as it has landed.
  PAGEWARP_DEVICE static void dequantise(Stage stage, Barrier& full) {
#pragma unroll 1
    for (int batch = 0; batch < kOwnBatches; ++batch) {
      __pipeline_wait_prior(kBatches - 1);
      __pipeline_commit();  // An empty group, so that the same wait serves the next batch.
      __syncwarp();
      dequantise(stage, BatchPlace(batch ^ first_batch()), full);
    }
    __pipeline_wait_prior(0);
    fence_tile_writes();
  }

  /// The warp's arrival. In a cluster it also expects its twin's rows.
  PAGEWARP_DEVICE static void finish(Barrier& full) {
    if constexpr (kClusterSize == 1) {
      full.arrive_as_warp();
    } else {
      __syncwarp();
      if (fresh_lane_index() == 0) {
        full.arrive_expecting(kCodePanels * kOwnBatches * kBatchRows * kLineBytes);
      }
      __syncwarp();
    }
  }

 private:
  /// A thread's eight codes for each of two panels, and their scale or two exponents.
  struct Codes {
    uint2 of_panel[2];
    Scales scales;
  };

  PAGEWARP_DEVICE static int first_batch() {
    return kClusterSize > 1 ? cluster_rank() * kOwnBatches : 0;
  }

  PAGEWARP_DEVICE static bool is_own_row() {
    return (fresh_lane_index() % kWarpKeys / kBatchRows ^ first_batch()) < kOwnBatches;
  }

  /// Odd rows swap the halves of their lines, so that two rows' reads share no bank.
  PAGEWARP_DEVICE static uint32_t codes_at(Stage stage, uint32_t row, uint32_t code) {
    return stage.address + row * kLineBytes + (code ^ row % 2 * kPanelWidth);
  }

  PAGEWARP_DEVICE static uint32_t scales_at(Stage stage, uint32_t row) {
    return stage.address + Stage::offset(row, kScalePanel * kPanelWidth);
  }

  PAGEWARP_DEVICE static void copy_scales(uint32_t destination, const LatentKey& key) {
    const bool absent = key.latent == nullptr;
    const int half = fresh_lane_index() / kWarpKeys;
    if constexpr (kIsV4) {
      ptx::cp_async_4(destination + 4 * half, key.scales + 4 * half, absent);
    } else if (half == 0) {
      ptx::cp_async_16(destination, key.latent + Record::kCodes, absent);
    }
  }

  PAGEWARP_DEVICE static float scale_of(Scales scales, int panel) {
    if constexpr (kIsV4) {
      constexpr int kMantissaBits = 23;
      return __uint_as_float((scales >> panel % 2 * 8 & 0xFF) << kMantissaBits);
    } else {
      return scales;
    }
  }

  PAGEWARP_DEVICE static uint4 scaled(uint2 codes, float scale) {
    const auto pair = [scale](uint32_t halves) {
      const float2 exact = ptx::unpack<__half>(halves);
      return ptx::pack<Element>(exact.x * scale, exact.y * scale);
    };
    const uint2 low = ptx::widen<__half>(codes.x);
    const uint2 high = ptx::widen<__half>(codes.y);
    return {pair(low.x), pair(low.y), pair(high.x), pair(high.y)};
  }

  PAGEWARP_DEVICE static void dequantise(Stage stage, BatchPlace place, Barrier& full) {
    const uint32_t scales = scales_at(stage, place.row);
    const uint32_t first = codes_at(stage, place.row, place.chunk * sizeof(uint2));
    const auto read = [&](int line) {
      const int offset = 2 * line * kPanelBytes;
      return Codes{ptx::shared_at<uint2>(first + offset),
                   ptx::shared_at<uint2>((first ^ kPanelWidth) + offset),
                   ptx::shared_at<Scales>(scales + line * sizeof(Scales))};
    };

    // V4's scales are overwritten a line early. V3.2's cluster has no registers to read ahead.
    constexpr bool kReadsAhead = kIsV4 || kClusterSize == 1;
    Codes next = read(0);
    PAGEWARP_UNROLL
    for (int line = 0; line < kCodeLines; ++line) {
      const Codes codes = kReadsAhead || line == 0 ? next : read(line);
      if (kReadsAhead && line + 1 < kCodeLines) next = read(line + 1);
      __syncwarp();  // Every lane has read what the stores overwrite.
      PAGEWARP_UNROLL
      for (int panel = 2 * line; panel < lesser(2 * line + 2, kCodePanels); ++panel) {
        const uint4 values = scaled(codes.of_panel[panel % 2], scale_of(codes.scales, panel));
        ptx::shared_at<uint4>(place.in(stage) + panel * kPanelBytes) = values;
        if constexpr (kClusterSize > 1)
          store_in_partner(place.in(stage), panel * kPanelBytes, values, full);
      }
    }
  }
};

}  // namespace pagewarp::gpu::fwd::sparse::mla
