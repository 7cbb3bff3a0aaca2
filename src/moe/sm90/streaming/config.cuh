// What the streaming kernel is given: its config, its parameters and its shared memory.
//
// A stage has a *cell* of about 2 KiB of weights for each consumer warp: the same eight features of
// both halves, so that each gate meets its up in one thread. The warps lie side by side along the
// features, and where experts have few tokens, also along the depth (split-K):
//
//   splits                 1    2    4    8
//   features in a tile    64   32   16    8
//   tokens in a tile      16    8    4    2
//
// The tokens' buffer has one size, so a deeper stage holds fewer of them.
#pragma once

#include <cuda.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "moe/problem/packing.hpp"
#include "moe/sm90/choice.hpp"
#include "moe/sm90/elements.cuh"
#include "moe/sm90/launch.hpp"
#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::experts::streaming {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarpThreads;
inline constexpr int kThreads = kConsumerThreads + 2 * kWarpThreads;
inline constexpr int kCtasPerSm = 2;
inline constexpr int kCellFeatures = 8;
inline constexpr int kMmaTokens = 8;  ///< The instruction's N.

template <class T, WeightFormat kFormat_>
struct Config {
  using Element = T;
  static constexpr WeightFormat kFormat = kFormat_;
  static constexpr bool kIsFp8 = kFormat == WeightFormat::fp8_block;
  static constexpr bool kIsPacked = has_4_bits(kFormat);

  static constexpr int kCellDepth = kIsPacked ? 256 : kIsFp8 ? kScaleBlock : 64;
  static constexpr int kCellChunks = kCellDepth / kChunkDepth;
  /// Of one half of a cell that is not packed: eight lines of one swizzle span.
  using Layout = SwizzledLayout<std::conditional_t<kIsFp8, __nv_fp8_e4m3, T>, kCellFeatures,
                                kIsFp8 ? kScaleBlock : 64>;
  static constexpr int kHalfCellBytes =
      kIsPacked ? kCellChunks * chunk_words(kFormat) * 4 : Layout::kBytes;
  /// After each token, so that those which a warp reads at once share no bank.
  static constexpr int kTokenPadding = kIsFp8 ? 32 : 16;
  static constexpr int kStages = kIsPacked ? 3 : kIsFp8 ? 4 : 5;
};

inline constexpr int kSplitChoices = 4;

/// How a stage's cells lie: in 2 to the power of `bits` splits of the depth.
struct Split {
  int bits;

  PAGEWARP_HOST_DEVICE int count() const { return 1 << bits; }
  PAGEWARP_HOST_DEVICE int warps() const { return kConsumerWarps >> bits; }  ///< Of each.
  PAGEWARP_HOST_DEVICE int tile_features() const { return warps() * kCellFeatures; }
  PAGEWARP_DEVICE int tile_tokens() const { return kStreamingTokens >> bits; }
  PAGEWARP_DEVICE int tiles_for(int tokens) const {
    return ceil_div(tokens << bits, kStreamingTokens);
  }
  PAGEWARP_DEVICE int index_of(int warp) const { return (warp << bits) / kConsumerWarps; }
  /// Among the warps of its split.
  PAGEWARP_DEVICE int rank_of(int warp) const { return warp & (warps() - 1); }

  template <class Config>
  PAGEWARP_DEVICE int token_bytes() const {
    return (Config::kCellDepth * 2 << bits) + Config::kTokenPadding;
  }
};

struct Params {
  // For each split up to the deepest, since the routes decide among them.
  CUtensorMap weight_maps[kSplitChoices];
  Divisor feature_tiles[kSplitChoices];
  Split deepest;
  Product product;
  Routes routes;
  Divisor per_row;
  int cells;  ///< Along the depth.
  bool has_margin;
};

struct alignas(16) Tile {
  int expert;
  int first_feature;  ///< Within each half.
  int first_place;
  int tokens;
};

/// Where an entry's places end, and where its tiles of tokens do among all entries'. An entry is an
/// expert, or where one warp has sorted the routes, a place.
struct alignas(4) Ends {
  uint16_t places;
  uint16_t tiles;

  PAGEWARP_DEVICE Ends operator+(Ends other) const {
    return {static_cast<uint16_t>(places + other.places),
            static_cast<uint16_t>(tiles + other.tiles)};
  }
};

template <class Config>
struct SharedMemory {
  static constexpr int kStages = Config::kStages;
  static constexpr int kTokenStageBytes =
      kStreamingTokens * (Config::kCellDepth * 2 + Config::kTokenPadding);

  /// By split, then half, then warp.
  alignas(1024) unsigned char weights[kStages][kConsumerWarps * kHalves * Config::kHalfCellBytes];
  // The sort borrows what lies idle until the first tokens come.
  union {
    alignas(16) unsigned char tokens[kStages][kTokenStageBytes];
    int16_t expert_of[kMostStreamingRoutes];
  };
  union {
    float4 split_sums[kConsumerThreads];
    int cursors[kMaxExperts];
  };
  uint16_t route_at[kMostStreamingRoutes];
  Ends ends[kMaxExperts + 1];      ///< Those of entry e are at e + 1, after zeros.
  int expert_at[kWarpThreads];     ///< For entries that are places.
  int token_tiles[kSplitChoices];  ///< Of all experts, under each split.
  gpu::CtaSums<Ends> scan;
  Tile tiles[kStages];                     ///< With the first stage of each.
  float2 scales[kStages][kConsumerWarps];  ///< Of each half of an FP8 cell.
  Pipeline<kStages> pipeline;
};

}  // namespace pagewarp::experts::streaming
