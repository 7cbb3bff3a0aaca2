// A warp's product of one cell of weights by a tile's tokens, for each format.
//
// It runs on mma.sync. The tensor cores are nearly idle here, and the cost is in widening the
// weights. Warps that never wait for each other keep the SM's issue slots full, as a warpgroup
// behind a wgmma cannot.
#pragma once

#include <cstdint>

#include "moe/sm90/streaming/config.cuh"
#include "moe/sm90/widen.cuh"

namespace pagewarp::experts::streaming {

/// For each group of eight tokens: the thread's two tokens of its gate, and then of its up.
template <int kGroups>
using Sums = float[kGroups][4];

template <class Config, int kGroups>
class Cell {
  using T = typename Config::Element;

 public:
  PAGEWARP_DEVICE Cell(Split split, const SharedMemory<Config>& shared, int warp)
      : shared_(shared), warp_(warp), half_bytes_(split.warps() * Config::kHalfCellBytes) {
    const int lane = lane_index();
    const int index = split.index_of(warp);
    weights_ = index * kHalves * half_bytes_ + split.rank_of(warp) * Config::kHalfCellBytes;
    const int token = (Config::kIsFp8 ? lane / kQuadThreads : lane % 8) & (split.tile_tokens() - 1);
    tokens_ = token * split.token_bytes<Config>() + index * Config::kCellDepth * 2 +
              (Config::kIsFp8 ? lane % kQuadThreads * 8 : lane / 8 * 16);
  }

  /// `columns` are those from the cell's first to the end of the depth.
  PAGEWARP_DEVICE void add(int stage, int columns, Sums<kGroups>& sums) const {
    if constexpr (Config::kIsPacked) {
      add_4_bits(stage, columns, sums);
    } else if constexpr (Config::kIsFp8) {
      add_fp8(stage, sums);
    } else {
      PAGEWARP_UNROLL
      for (int column = 0; column < Config::kCellDepth; column += 32) {
        uint32_t left[8];
        read_weights(left, stage, column);
        read_weights(left + 4, stage, column + 16);
        multiply(sums, left, stage, column);
      }
    }
  }

 private:
  /// A second group of tokens fits only where the depth is not split.
  static constexpr int kGroupBytes = kMmaTokens * (Config::kCellDepth * 2 + Config::kTokenPadding);

  PAGEWARP_DEVICE void add_4_bits(int stage, int columns, Sums<kGroups>& sums) const {
    const auto* gates = reinterpret_cast<const uint32_t*>(shared_.weights[stage] + weights_);
    const auto* ups = gates + half_bytes_ / 4;
    const auto add_chunk = [&](int chunk) {
      const int word = chunk * chunk_words(Config::kFormat);
      const Widened wide = widen<Config::kFormat>({gates + word, ups + word});
      multiply(sums, wide.pairs, stage, chunk * kChunkDepth);
      multiply(sums, wide.pairs + 8, stage, chunk * kChunkDepth + 32);
    };
    if (columns >= Config::kCellDepth) {
      PAGEWARP_UNROLL
      for (int chunk = 0; chunk < Config::kCellChunks; ++chunk) add_chunk(chunk);
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk * kChunkDepth < columns; ++chunk) add_chunk(chunk);
    }
  }

  /// ldmatrix gives lane q of a quad columns 4q to 4q + 3, and any order of the columns will do if
  /// the tokens have it too. The scales meet the sums, since bfloat16 weights would round them, and
  /// all in the same direction.
  PAGEWARP_DEVICE void add_fp8(int stage, Sums<kGroups>& sums) const {
    Sums<kGroups> block{};
    PAGEWARP_UNROLL
    for (int column = 0; column < Config::kCellDepth; column += 32) {
      uint32_t words[4];
      read_weights(words, stage, column);
      PAGEWARP_UNROLL
      for (int step = 0; step < 2; ++step) {
        const uint2 gate = ptx::widen<T>(words[2 * step]);
        const uint2 up = ptx::widen<T>(words[2 * step + 1]);
        const uint32_t left[]{gate.x, up.x, gate.y, up.y};
        PAGEWARP_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          const uint2 right =
              *reinterpret_cast<const uint2*>(tokens(stage, group, column + 16 * step));
          ptx::mma_16x8x16<T>(block[group], left, &right.x);
        }
      }
    }
    const float2 scales = shared_.scales[stage][warp_];
    PAGEWARP_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      PAGEWARP_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[group][i] = fmaf(block[group][i], i < 2 ? scales.x : scales.y, sums[group][i]);
      }
    }
  }

  /// 32 bytes of each row from `column` on, in the order of the left operand.
  PAGEWARP_DEVICE void read_weights(uint32_t* words, int stage, int column) const {
    using Layout = typename Config::Layout;
    const int lane = lane_index();
    const uint32_t own = weights_ + lane / 8 % kHalves * half_bytes_ +
                         Layout::offset(lane % 8, lane / 16 * (Layout::kPanelWidth / 8));
    ptx::ldmatrix_x4(
        words, ptx::shared_address(shared_.weights[stage]) + Layout::offset_after(own, column));
  }

  /// Over 32 columns.
  PAGEWARP_DEVICE void multiply(Sums<kGroups>& sums, const uint32_t* left, int stage,
                                int column) const {
    PAGEWARP_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      uint32_t right[4];
      ptx::ldmatrix_x4(right, ptx::shared_address(tokens(stage, group, column)));
      ptx::mma_16x8x16<T>(sums[group], left, right);
      ptx::mma_16x8x16<T>(sums[group], left + 4, right + 2);
    }
  }

  PAGEWARP_DEVICE const unsigned char* tokens(int stage, int group, int column) const {
    return shared_.tokens[stage] + tokens_ + group * kGroupBytes + 2 * column;
  }

  const SharedMemory<Config>& shared_;
  int warp_;
  int half_bytes_;  ///< From a cell's gates to its ups.
  // Offsets within a stage: of the warp's gates, and of what this lane reads of the tokens.
  int weights_;
  int tokens_;
};

}  // namespace pagewarp::experts::streaming
