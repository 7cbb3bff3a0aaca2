// What the tiled kernel is given: its compile-time config, its parameters and its shared memory.
//
// A tile takes the same features from both halves of the weights, so that each gate meets its up in
// one thread:
//
//   weights     schedule      features x tokens   a consumer has      on wgmma's M axis
//   16 bits     ping-pong      2 x 64  x 192      every other tile    weights
//   16, 4 bits  cooperative    2 x 128 x 160      64 features         weights
//   FP8         cooperative    2 x 128 x 128      64 tokens           tokens
//
// Tokens on the N axis come in steps of 16, so small groups waste next to nothing. FP8 has them on
// M all the same, since a thread then needs the scales of two tokens, and not of 32.
#pragma once

#include <cuda.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "moe/problem/packing.hpp"
#include "moe/sm90/elements.cuh"
#include "moe/sm90/launch.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/cta.cuh"
#include "runtime/sm90/item_queue.cuh"

namespace pagewarp::experts::tiled {

using Fp8 = __nv_fp8_e4m3;

inline constexpr int kConsumers = 2;
inline constexpr int kLoaders = kHalves;  ///< Warps. Each has a half of the weights.
inline constexpr gpu::Roles kRoles{.consumers = kConsumers};
inline constexpr int kMostClusterSize = 2;
inline constexpr int kLineBytes = 128;  ///< Of every tile in shared memory: one swizzle span.
inline constexpr int kHeightStep = 16;

enum class Feed {
  direct,   ///< From shared memory, as they are.
  widened,  ///< Through the registers, where 4 bits become 16.
  scaled,   ///< Directly in FP8, with each block's sums scaled on their way into float32.
};

enum class Schedule {
  ping_pong,    ///< The consumers take alternate tiles, so one multiplies while the other writes.
  cooperative,  ///< They divide a larger tile, which saves loads. Nothing hides its epilogue.
};

enum class Pass {
  forward,
  input_gradient,
  /// The places are the depth of the sums, and what the others call tokens are columns of those.
  weight_gradient,
};

/// One half's weights of a stage, in a 4-bit format.
template <WeightFormat kFormat, int kFeatures>
struct alignas(128) Chunks {
  uint32_t words[kFeatures / kChunkRows][chunk_words(kFormat)];
};

template <class T, WeightFormat kFormat_, Schedule kSchedule = Schedule::cooperative,
          Pass kPass_ = Pass::forward>
struct Config {
  using Element = T;
  static constexpr WeightFormat kFormat = kFormat_;
  static constexpr Pass kPass = kPass_;
  static constexpr Feed kFeed = has_4_bits(kFormat)              ? Feed::widened
                                : kFormat == WeightFormat::plain ? Feed::direct
                                                                 : Feed::scaled;
  static constexpr bool kPingPong = kSchedule == Schedule::ping_pong;
  static constexpr bool kIsScaled = kFeed == Feed::scaled;
  static constexpr bool kSumsPlaces = kPass == Pass::weight_gradient;

  using Operand = std::conditional_t<kIsScaled, Fp8, T>;
  static constexpr int kDepth = kLineBytes / sizeof(Operand);  ///< Of a block.
  static constexpr int kTileFeatures = kPingPong ? 64 : 128;   ///< Of each half.
  static constexpr int kTileTokens = kPingPong ? 192 : kIsScaled ? 128 : 160;
  /// Tiles are cut at multiples of this many tokens.
  static constexpr int kCutStep = kSumsPlaces ? kDepth : kIsScaled ? kTileTokens : kHeightStep;
  /// Where TMA brings the tokens, each loader of a cluster has a box of them.
  static constexpr int kBoxTokens = kTileTokens / (kLoaders * kMostClusterSize);

  using TokenStage =
      SharedTile<Operand, kTileTokens, kDepth, 1, kSumsPlaces ? Major::column : Major::row>;
  using WeightStage =
      std::conditional_t<kFeed == Feed::widened, Chunks<kFormat, kTileFeatures>,
                         SharedTile<Operand, kTileFeatures, kDepth, 1,
                                    kPass == Pass::forward ? Major::row : Major::column>>;

  /// Results leave in subtiles of 64 features, which a warp or a consumer writes together.
  static constexpr int kSubtileTokens = kIsScaled ? kWarpRows : 32;
  static constexpr int kSubtileWriters = kIsScaled ? kConsumers * kWarpgroupWarps : kConsumers;
  static constexpr int kSubtileStages = kPingPong || kFeed == Feed::widened ? 3 : 2;
  using Subtiles = SharedTile<T, kSubtileTokens, 64, kSubtileStages>;

  /// An SM's other 3 KiB are for the rest of `SharedMemory`.
  static constexpr int kStages = (224 * 1024 - kSubtileWriters * sizeof(Subtiles)) /
                                 (sizeof(TokenStage) + kHalves * sizeof(WeightStage));
};

struct Params {
  CUtensorMap weight_map;
  CUtensorMap token_map;
  CUtensorMap halves_map;
  CUtensorMap gated_map;
  Product product;
  Places places;
  GateBackward gate_backward;
  int cluster_size;
  int clusters;
  bool has_margin;

  PAGEWARP_DEVICE bool gathers() const { return places.token_at != nullptr; }
};

/// One CTA's work. The second of a cluster may lie past the features, and then writes nothing.
struct Tile {
  int expert;
  int first_feature;  ///< Within each half.
  Range places;
  int first_column;  ///< Of a weight gradient.
  int height;        ///< Its tokens or columns, rounded up. A tile of none ends the queue.
  int blocks;
  bool streams_weights;  ///< L2 should drop them before any tokens.

  PAGEWARP_DEVICE bool is_work() const { return height > 0; }
};

/// Of a block of FP8.
template <int kTokens>
struct BlockScales {
  float of_token[kTokens];
  /// Two for each half, since a half that starts inside a block has every tile in two of them.
  alignas(16) float of_weights[kHalves][2];
};

template <class Config>
struct SharedMemory {
  static constexpr int kStages = Config::kStages;

  typename Config::TokenStage tokens[kStages];
  typename Config::Subtiles subtiles[Config::kSubtileWriters];
  typename Config::WeightStage weights[kStages][kHalves];
  BlockScales<Config::kIsScaled ? Config::kTileTokens : 1> scales[kStages];
  /// The input's row for each of the newest tile's first places. The scheduler looks them up, since
  /// a loader's own loads would return only after all its earlier copies. The loaders read them
  /// before they ask for another tile.
  int rows[Config::kSumsPlaces ? kStages * Config::kDepth : Config::kTileTokens];
  int later_rows[Config::kSumsPlaces ? kStages * Config::kDepth : 1];  ///< See `DepthGather`.
  Pipeline<kStages> pipeline;
  Barrier landed[kStages];  ///< What the loaders copied by cp.async.
  /// One tile is being stored, one multiplied, one loaded and one found.
  gpu::ItemQueue<Tile, 4> queue;
};

}  // namespace pagewarp::experts::tiled
