// Vectors of floats as wide as a machine's registers, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <numbers>

namespace pagewarp::cpu {

inline constexpr int kMaxLanes = 16;

constexpr int round_up(int n, int step) { return (n + step - 1) / step * step; }

template <int Lanes>
struct Simd {
  using Floats [[gnu::vector_size(4 * Lanes)]] = float;
  using Bits [[gnu::vector_size(4 * Lanes)]] = uint32_t;

  static Floats load(const float* source) {
    Floats x;
    std::memcpy(&x, source, sizeof x);
    return x;
  }

  static void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }

  /// Subtracting zero changes no float, so it compiles to nothing. Adding it would change -0.
  static Floats broadcast(float x) { return x - Floats{}; }

  /// `a` if either is NaN.
  static Floats max(Floats a, Floats b) { return a < b ? b : a; }

  struct Difference {
    Floats rounded;
    Floats dropped;  ///< What the rounding left out.
  };

  /// a - b, by Knuth's two-sum.
  static Difference subtract_exactly(Floats a, Floats b) {
    const Floats rounded = a - b;
    const Floats of_b = a - rounded;
    return {rounded, (a - (rounded + of_b)) + (of_b - b)};
  }

  /// For x <= 0. Exactly 1 at 0, and exactly 0 where the result would not be a normal float.
  static Floats exp(Floats x) {
    const auto [power, fraction] = split_exp(x);
    return power * fraction + power;
  }

  static Floats tanh(Floats x) {
    constexpr uint32_t kSignBit = uint32_t{1} << 31;
    const auto [power, fraction] = split_exp(2 * as_floats(as_bits(x) | kSignBit));
    // exp(-2|x|) - 1, summed in the order that keeps its precision near 0.
    const Floats less_one = power * fraction + (power - 1);
    const Floats quotient = less_one / (less_one + 2);
    return as_floats((as_bits(quotient) & ~kSignBit) | (as_bits(x) & kSignBit));
  }

 private:
  static Bits as_bits(Floats x) { return reinterpret_cast<Bits>(x); }
  static Floats as_floats(Bits x) { return reinterpret_cast<Floats>(x); }

  /// exp(x) = power * (1 + fraction), where `power` is a power of two.
  struct SplitExp {
    Floats power;
    Floats fraction;
  };

  static SplitExp split_exp(Floats x) {
    // ln 2 in two parts, the first so short that its product with any exponent is exact.
    constexpr float kLn2High = 355.F / 512;
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    constexpr float kRounder = 0x1.8p23F + 127;
    // Rounds to the exponent -127, whose biased form is 0, and so gives a power of exactly 0.
    constexpr float kFloor = -88;

    x = max(x, broadcast(kFloor));
    const Floats biased = x * std::numbers::log2e_v<float> + kRounder;
    const Floats exponent = biased - kRounder;
    const Floats r = (x - exponent * kLn2High) - exponent * kLn2Low;

    // Taylor's series. Since |r| <= ln(2) / 2, the first term left out is below 6e-9.
    Floats series = r * (1.F / 5040) + 1.F / 720;
    series = series * r + 1.F / 120;
    series = series * r + 1.F / 24;
    series = series * r + 1.F / 6;
    series = series * r + 1.F / 2;
    return {.power = as_floats(as_bits(biased) << 23), .fraction = series * (r * r) + r};
  }
};

}  // namespace pagewarp::cpu
