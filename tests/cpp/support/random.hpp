// Seeded choices for property tests.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

namespace pagewarp::test {

inline constexpr int kMaxInt = std::numeric_limits<int>::max();
inline constexpr int kMinInt = std::numeric_limits<int>::min();

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int least, int most) { return std::uniform_int_distribution(least, most)(engine_); }
  bool one_in(int n) { return between(1, n) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

  std::vector<int> permutation(int size) {
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, engine_);
    return order;
  }

  /// Values around 0 to `plausible`, mixed with the extremes of an int.
  std::vector<int32_t> garbage(int size, int plausible) {
    std::vector<int32_t> values(size);
    for (int32_t& value : values) {
      value = one_in(4) ? pick({kMinInt, kMinInt + 1, -1, kMaxInt - 1, kMaxInt})
                        : between(-2, plausible + 2);
    }
    return values;
  }

 private:
  std::mt19937 engine_;
};

}  // namespace pagewarp::test
