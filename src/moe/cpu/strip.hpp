// One job of a product: a few features from both halves of an expert's weights, for all its tokens.
//
// Vectors run along the depth, which is contiguous in tokens and weights alike. So nothing is
// transposed, one token uses every lane, and a sum has one order however many tokens there are.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "moe/cpu/weight_rows.hpp"
#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {

inline constexpr int kStripFeatures = 8;
inline constexpr int kStripRows = 2 * kStripFeatures;

/// A thread's widened weights. Pages that a narrow layer does not reach cost nothing.
struct alignas(64) StripStorage {
  std::array<float, size_t{kStripRows} * padded_stride(experts::kMaxWidth)> floats;
};

/// A route's row of a product's input, and of its result.
struct RouteRows {
  const float* in;
  float* out;
  char* saved = nullptr;  ///< If not null, it takes the sums before any activation.
};

enum class MoeProduct { gate_up, down };

inline float read_float(const experts::Floats& floats, DType dtype, int row, int column) {
  if (floats.is_float32) dtype = DType::float32;
  const char* start = static_cast<const char*>(floats.data);
  return read_element(start + row * floats.stride * element_bytes(dtype), dtype, column);
}

/// A NaN passes through the limit.
inline float apply_gate(const experts::Gate& gate, float g, float u) {
  g = std::min(g, gate.limit);
  if (std::abs(u) > gate.limit) u = std::copysign(gate.limit, u);
  return g / (1 + std::exp(-g * (gate.slope + gate.cubic * g * g))) * (u + gate.offset);
}

template <int Lanes>
float sum_of_lanes(typename Simd<Lanes>::Floats lanes) {
  if constexpr (Lanes == 4) {
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  } else {
    typename Simd<Lanes / 2>::Floats halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return sum_of_lanes<Lanes / 2>(halves[0] + halves[1]);
  }
}

template <class Machine>
class Strip {
 public:
  Strip(const experts::Problem& problem, MoeProduct product, StripStorage& storage)
      : problem_(problem),
        product_(product),
        weights_(product == MoeProduct::gate_up ? problem.gate_up : problem.down),
        wide_{storage.floats.data(), padded_stride(weights_.depth)} {}

  void run(int expert, int first_feature, std::span<const RouteRows> routes) {
    load(expert, first_feature);
    while (!routes.empty()) {
      const int count = std::ssize(routes) >= kPatchTokens ? kPatchTokens : 1;
      for (int row = 0; row < kStripRows; row += kPatchRows) {
        count == 1 ? multiply_patch<1>(routes, row) : multiply_patch<kPatchTokens>(routes, row);
      }
      for (int i = 0; i < count; ++i) {
        store(routes[i].out + first_feature, sums_[i]);
        if (routes[i].saved != nullptr) save(routes[i].saved, first_feature, sums_[i]);
      }
      routes = routes.subspan(count);
    }
  }

 private:
  using V = Simd<Machine::kLanes>;
  using Sums = std::array<float, kStripRows>;

  // A patch of sums takes half of the registers.
  static constexpr int kPatchRows = 4;
  static constexpr int kPatchTokens = Machine::kRegisters / 2 / kPatchRows;

  void load(int expert, int first_feature) {
    for (int row = 0; row < kStripRows; ++row) {
      const int half = row / kStripFeatures;
      const int feature = first_feature + row % kStripFeatures;
      read_weight_row(wide_.row(row), problem_, weights_, expert, half, feature);
      if (weights_.bias.data != nullptr) {
        biases_[row] =
            read_float(weights_.bias, problem_.dtype, expert, weights_.row(half, feature));
      }
    }
  }

  template <int Tokens>
  void multiply_patch(std::span<const RouteRows> routes, int first_row) {
    typename V::Floats sums[Tokens][kPatchRows] = {};
    for (int depth = 0; depth < weights_.depth; depth += Machine::kLanes) {
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token) {
        const auto features = V::load(routes[token].in + depth);
#pragma GCC unroll 4
        for (int row = 0; row < kPatchRows; ++row) {
          sums[token][row] += features * V::load(wide_.row(first_row + row) + depth);
        }
      }
    }
#pragma GCC unroll 4
    for (int token = 0; token < Tokens; ++token) {
#pragma GCC unroll 4
      for (int row = 0; row < kPatchRows; ++row) {
        sums_[token][first_row + row] =
            sum_of_lanes<Machine::kLanes>(sums[token][row]) + biases_[first_row + row];
      }
    }
  }

  void store(float* target, const Sums& sums) const {
    for (int i = 0; i < kStripFeatures; ++i) {
      if (product_ == MoeProduct::gate_up) {
        target[i] = apply_gate(problem_.gate, sums[i], sums[kStripFeatures + i]);
      } else {
        target[i] = sums[i];
        target[weights_.half_rows + i] = sums[kStripFeatures + i];
      }
    }
  }

  void save(char* row, int first_feature, const Sums& sums) const {
    const DType dtype = problem_.dtype;
    for (int half = 0; half < 2; ++half) {
      write_row(row + ptrdiff_t{weights_.row(half, first_feature)} * element_bytes(dtype),
                sums.data() + ptrdiff_t{half} * kStripFeatures, dtype, kStripFeatures);
    }
  }

  const experts::Problem& problem_;
  MoeProduct product_;
  const experts::Matrices& weights_;
  Tile wide_;
  Sums biases_{};
  std::array<Sums, kPatchTokens> sums_{};
};

}  // namespace pagewarp::cpu
