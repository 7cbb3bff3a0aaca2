// A GPU stores the grades of some rows, selects from them, and goes on to the next rows. Such
// passes bound its workspace. The host sees no length, so each row gets room for the page table's
// width.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "indexer/problem/problem.hpp"
#include "indexer/problem/rank.hpp"

namespace pagewarp::indexer {

inline constexpr int kBlockKeys = 128;  ///< A row's grades fill whole blocks, with 0 past its keys.
inline constexpr int kMaxPassRows = 2048;
inline constexpr size_t kMaxGradeBytes = size_t{255} << 20;

struct Passes {
  int rows;  ///< Of each but the last. One row may take more than `kMaxGradeBytes`.
  int row_grades;

  static Passes of(const Problem& problem) {
    const bool selects = problem.keys.capacity > problem.top;
    const int row_grades = selects ? ceil_div(problem.keys.capacity, kBlockKeys) * kBlockKeys : 0;
    const auto fit = static_cast<int64_t>(kMaxGradeBytes / sizeof(Grade) / std::max(row_grades, 1));
    const int64_t most = std::clamp<int64_t>(fit, 1, kMaxPassRows);
    const int64_t passes = (problem.q.tokens() + most - 1) / most;
    return {static_cast<int>((problem.q.tokens() + passes - 1) / passes), row_grades};
  }

  size_t grades() const { return static_cast<size_t>(rows) * row_grades; }
};

}  // namespace pagewarp::indexer
