// Merging partial results by their LSE, one strip at a time. Host and device.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/problem/problem.hpp"
#include "rowwise/problem/strip.hpp"

namespace pagewarp {

struct MergeOperand {
  PagedTensor out{};
  LseTensor lse{};
};

/// A merge that has passed the host's checks. Its parts travel beside it, in an array.
struct MergeProblem {
  int parts = 0;
  DType part_dtype = DType::float32;
  DType dtype = DType::float32;
  MergeOperand result{};
  StripGrid grid{};
};

/// Some parts' strips, weighed against one peak and added up.
struct WeightedStrip {
  Strip sum;
  float total;

  PAGEWARP_HOST_DEVICE void add(float weight, const Strip& strip, float of_total) {
    for (int i = 0; i < kStripColumns; ++i) sum.at[i] += weight * strip.at[i];
    total += of_total;
  }
};

/// The steps of one strip's merge. A strip is read from every part before it is written, so the
/// result may replace a part's `out`.
template <class Memory>
class StripMerge {
 public:
  PAGEWARP_HOST_DEVICE StripMerge(const MergeProblem& problem, const MergeOperand* parts,
                                  int64_t number)
      : problem_(problem),
        parts_(parts),
        slot_(problem.grid.slot(static_cast<int>(number / problem.grid.token_strips()))),
        head_(problem.grid.head(static_cast<int>(number % problem.grid.token_strips()))),
        column_(problem.grid.column(static_cast<int>(number % problem.grid.token_strips()))) {}

  PAGEWARP_HOST_DEVICE float peak_of(Range parts) const {
    float peak = -INFINITY;
    for (int part = parts.begin; part < parts.end; ++part) {
      peak = fmaxf(peak, parts_[part].lse.at(slot_, head_));
    }
    return peak;
  }

  PAGEWARP_HOST_DEVICE WeightedStrip weigh(Range parts, float peak) const {
    WeightedStrip weighted{};
    for (int part = parts.begin; part < parts.end; ++part) {
      const float lse = parts_[part].lse.at(slot_, head_);
      if (lse == -INFINITY) continue;  // A weight of 0 would not hide a NaN.
      const char* source =
          parts_[part].out.row(slot_, head_) + column_offset(column_, problem_.part_dtype);
      const float weight = expf(lse - peak);
      weighted.add(weight, Memory::template read<kStripColumns>(source, problem_.part_dtype),
                   weight);
    }
    return weighted;
  }

  PAGEWARP_HOST_DEVICE void write(WeightedStrip all, float peak) const {
    const float scale = all.total == 0 ? 0 : 1 / all.total;
    for (float& x : all.sum.at) x *= scale;
    const MergeOperand& result = problem_.result;
    Memory::write(result.out.row(slot_, head_) + column_offset(column_, problem_.dtype),
                  problem_.dtype, all.sum);
    if (column_ == 0 && result.lse.data != nullptr) {
      result.lse.at(slot_, head_) = peak + logf(all.total);
    }
  }

 private:
  const MergeProblem& problem_;
  const MergeOperand* parts_;
  Slot slot_;
  int head_;
  int column_;
};

template <class Memory>
PAGEWARP_HOST_DEVICE void merge_strip(const MergeProblem& problem, const MergeOperand* parts,
                                      int64_t number) {
  const StripMerge<Memory> merge(problem, parts, number);
  const float peak = merge.peak_of({0, problem.parts});
  merge.write(merge.weigh({0, problem.parts}, peak), peak);
}

}  // namespace pagewarp
