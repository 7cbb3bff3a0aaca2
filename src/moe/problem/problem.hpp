// A call of the expert layer that has passed the host's checks, in the one form that both back ends
// read. A *route* is one of a token's k choices: route t * k + j is token t's choice j.
#pragma once

#include <cmath>
#include <cstdint>

#include "pagewarp/device/portable.hpp"
#include "pagewarp/moe.hpp"

namespace pagewarp::experts {

inline constexpr int kMaxExperts = 1024;  ///< On one device.
inline constexpr int kMaxRoutes = 1 << 24;
inline constexpr int kMaxWidth = 1 << 16;  ///< Of H and of I.
/// Of FP8: the side of a block of weights, and the run of a token's features, under one scale.
inline constexpr int kScaleBlock = 128;

/// Rows of 16-byte aligned elements.
struct Rows {
  char* data = nullptr;
  int64_t stride = 0;  ///< In bytes.

  PAGEWARP_HOST_DEVICE char* operator[](int64_t row) const { return data + row * stride; }
};

/// Numbers that are float32, or of the tokens' type. Each row is contiguous.
struct Floats {
  const void* data = nullptr;
  int64_t stride = 0;  ///< In elements.
  bool is_float32 = true;
};

/// One product's weights. Its N rows are two halves: the gates and the ups, or in the second
/// product just the first and the last outputs.
struct Matrices {
  char* data = nullptr;
  int64_t expert_stride = 0;  ///< In bytes.
  int64_t row_stride = 0;     ///< In bytes. In a 4-bit format, from one row of chunks to the next.
  int half_rows = 0;          ///< A multiple of 16, or of 8 in the backward pass's transposes.
  int depth = 0;              ///< A multiple of 16, and of 32 in a 4-bit format.
  /// Of the bias, and of plain weights. Packing has undone it for 4-bit ones, and FP8 has none.
  bool interleaved = false;
  const float* scales = nullptr;  ///< Of FP8. Each row of blocks is contiguous.
  int64_t scale_expert_stride = 0;
  int64_t scale_row_stride = 0;
  Floats bias{};  ///< A row for each expert, or null.

  /// Where a checkpoint has it.
  PAGEWARP_HOST_DEVICE int row(int half, int feature) const {
    return interleaved ? 2 * feature + half : half * half_rows + feature;
  }

  /// Those along the depth.
  PAGEWARP_HOST_DEVICE const float* scales_of(int expert, int row) const {
    return scales + expert * scale_expert_stride + row / kScaleBlock * scale_row_stride;
  }
};

/// Every gating is g * sigmoid(g * (slope + cubic * g^2)) * (u + offset).
struct Gate {
  float slope = 1;
  float cubic = 0;
  float offset = 0;
  float limit = INFINITY;
};

struct Choices {
  const void* ids = nullptr;  ///< Contiguous, one for each route.
  bool is_int64 = false;
  const int32_t* map = nullptr;
  int known = 0;  ///< The ids from 0 that mean something: the map's size, or else the experts.
  int experts = 0;

  PAGEWARP_HOST_DEVICE int64_t id_of(int route) const {
    return is_int64 ? static_cast<const int64_t*>(ids)[route]
                    : static_cast<const int32_t*>(ids)[route];
  }

  /// The expert here that an id names, or -1.
  PAGEWARP_HOST_DEVICE int expert_for(int64_t id) const {
    if (id < 0 || id >= known) return -1;
    const int expert = map == nullptr ? static_cast<int>(id) : map[id];
    return Range{0, experts}.contains(expert) ? expert : -1;
  }

  PAGEWARP_HOST_DEVICE int expert_of(int route) const { return expert_for(id_of(route)); }
};

/// It has at least one token, choice and expert.
struct Problem {
  DType dtype = DType::bfloat16;  ///< bfloat16, unless the format is plain.
  WeightFormat format = WeightFormat::plain;
  int tokens = 0;
  int top_k = 0;
  Rows x{};
  Rows out{};
  Matrices gate_up{};
  Matrices down{};
  Choices choices{};
  Floats weights{};  ///< A row for each token.
  Gate gate{};
  bool batch_invariant = false;
  /// Null, or where the first product is kept for the backward pass: 2 I numbers for each route,
  /// with the bias and without the limit. The order of the rows is the back end's own.
  Rows preactivation{};

  PAGEWARP_HOST_DEVICE int routes() const { return tokens * top_k; }
  PAGEWARP_HOST_DEVICE int hidden() const { return gate_up.depth; }
  PAGEWARP_HOST_DEVICE int inner() const { return down.depth; }
};

}  // namespace pagewarp::experts
