// What the backward pass keeps for each query row: its statistics, and the sums of its grad_q.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>
#include <vector>

#include "attention/cpu/flex_row.hpp"
#include "attention/cpu/row_state.hpp"
#include "attention/problem/backward_problem.hpp"
#include "attention/problem/far_rows.hpp"
#include "attention/schedule/work_item.hpp"
#include "runtime/cpu/elements.hpp"
#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {

/// Scales `sums` in place, and writes them as a row of a gradient.
inline void write_scaled(void* target, float* sums, float scale, DType dtype, int width) {
#pragma omp simd
  for (int column = 0; column < width; ++column) sums[column] *= scale;
  write_row(target, sums, dtype, width);
}

/// The LSE is `peak + rest`. Only a far row has a rest.
struct RowStatistics {
  float peak;
  float rest;
  float delta;
};

/// Rows lie by KV head, token and head within the group, so those of a tile are consecutive.
class BackwardRows {
 public:
  explicit BackwardRows(const BackwardProblem& problem)
      : problem_(problem),
        stride_(round_up(problem.q.width, kMaxLanes)),
        statistics_(std::make_unique_for_overwrite<RowStatistics[]>(count())),
        sums_(std::make_unique_for_overwrite<float[]>(count() * stride_)),
        totals_(problem.dtype == DType::float32 ? count() : 0) {}

  RowStatistics statistics(QueryRow row) const { return statistics_[index(row)]; }
  /// From `row` on, and not yet scaled.
  Tile sums(QueryRow row) const { return {&sums_[index(row) * stride_], stride_}; }

  /// For every row of q, in use or not.
  void clear(QueryRow row) const { std::fill_n(sums(row).data, stride_, 0.F); }

  /// For a row in use, which is `query` of its sequence.
  template <class Machine>
  void find_statistics(QueryRow row, const Sequence& sequence, int query) {
    const Range seen = problem_.mask.visible(query, sequence.queries.length, sequence.keys);
    RowStatistics& statistics = statistics_[index(row)];
    statistics = {.peak = problem_.lse.at(row.slot, row.head), .rest = 0, .delta = 0};
    if (!seen.empty()) {
      statistics.delta = dot<Machine>(problem_.grad_out.row(row.slot, row.head),
                                      problem_.out.row(row.slot, row.head), problem_.v.width);
      if (is_far(statistics.peak, problem_)) split_lse<Machine>(row, sequence, query, seen);
    }
    if (problem_.grad_lse.data != nullptr) {
      statistics.delta -= problem_.grad_lse.at(row.slot, row.head);
    }
  }

  /// Threads may add to one row at once: integers give the same total in any order.
  void add_to_total(QueryRow row, double weights) {
    if (std::isfinite(weights)) totals_[index(row)] += std::llround(weights / kTotalUnit);
  }

  /// The share by which a row's weights are too large, once all are in its total. The LSE's
  /// rounding is several roundings of a float32 weight, and far below one of a 16-bit weight.
  float excess(QueryRow row) const {
    if (totals_.empty()) return 0;
    const auto [peak, rest, delta] = statistics(row);
    const double total = static_cast<double>(totals_[index(row)]) * kTotalUnit +
                         std::exp(double{sink_of(row.head)} - peak - rest);
    // More than rounding can explain comes from keys of another call, as in ring attention.
    const double most = 0x1p-22 * std::clamp(std::abs(peak), 2.F, 0x1p11F);
    return std::abs(total - 1) <= most ? static_cast<float>(1 - 1 / total) : 0;
  }

  void write_grad_q(QueryRow row) {
    write_scaled(problem_.grad_q.row(row.slot, row.head), sums(row).data, problem_.scale,
                 problem_.dtype, problem_.q.width);
  }

  void write_grad_sink(int head) const {
    const DType dtype = problem_.sinks_dtype;
    const float sink = sink_of(head);
    double sum = 0;
    // A sink of -inf has no weight, also in a row whose LSE is -inf.
    for (int entry = 0; sink != kMinusInfinity && entry < problem_.batch; ++entry) {
      const Sequence sequence = read_sequence(problem_, entry);
      for (int token = 0; token < sequence.queries.length; ++token) {
        const Slot slot{sequence.q_page(problem_), sequence.queries.offset + token};
        const auto [peak, rest, delta] = statistics({slot, head});
        sum -= std::exp(double{sink - peak} - rest) * delta;
      }
    }
    write_element(problem_.grad_sinks, dtype, head, static_cast<float>(sum));
  }

 private:
  static constexpr double kTotalUnit = 0x1p-34;  ///< `kMaxTokens` weights of 1 then fit 63 bits.

  float sink_of(int head) const {
    if (problem_.sinks == nullptr) return kMinusInfinity;
    return read_element(problem_.sinks, problem_.sinks_dtype, head);
  }

  /// Summed by the product that sums a block's, and so rounded alike: grad_out · v and
  /// grad_out · out cancel exactly in a row that sees one key. With a stride of 1, that product's
  /// first column is `b`.
  template <class Machine>
  float dot(const char* a, const char* b, int width) const {
    std::array<float, kMaxBackwardHeadDim> left;
    std::array<float, kMaxBackwardHeadDim + Machine::kLanes> right;
    read_row(left.data(), a, problem_.dtype, width);
    read_row(right.data(), b, problem_.dtype, width);
    std::fill_n(&right[width], Machine::kLanes, 0.F);
    float sum = 0;
    multiply<Machine>(as_stored({left.data(), 0}), {right.data(), 1},
                      {.rows = 1, .columns = Machine::kLanes, .depth = width},
                      [&](int /*row*/, int /*column*/, auto sums) { sum = sums[0]; });
    return sum;
  }

  template <class Machine>
  float logit_of(QueryRow row, const Sequence& sequence, int key) const {
    const char* key_row = problem_.k.row({sequence.cache_row, sequence.key_offset + key},
                                         problem_.group.quotient(row.head));
    return problem_.scale *
           dot<Machine>(problem_.q.row(row.slot, row.head), key_row, problem_.k.width);
  }

  template <class Machine>
  void split_lse(QueryRow row, const Sequence& sequence, int query, Range seen) {
    const FlexRow flex(problem_, sequence, query, row.head);
    float peak = kMinusInfinity;
    double sum = 0;
    for (int first = seen.begin; first < seen.end; first += kWordBits) {
      uint32_t shown = flex.shown(first) & bits_of({0, seen.end - first});
      for (; shown != 0; shown &= shown - 1) {
        const int key = first + std::countr_zero(shown);
        float logit = logit_of<Machine>(row, sequence, key);
        flex.add_bias({.keys = {key, key + 1}, .data = &logit});
        const float top = std::max(peak, logit);
        sum = sum * std::exp(double{peak} - top) + std::exp(double{logit} - top);
        peak = top;
      }
    }
    if (sum == 0) return;  // A custom mask has left the row no key.
    RowStatistics& statistics = statistics_[index(row)];
    statistics.rest =
        rest_of_lse(statistics.peak, peak, static_cast<float>(sum), sink_of(row.head));
    statistics.peak = peak;
  }

  int64_t count() const { return problem_.q.tokens() * problem_.q.heads; }

  int64_t index(QueryRow row) const {
    const int64_t page = int64_t{problem_.group.quotient(row.head)} * problem_.q.pages;
    const int64_t token = (page + row.slot.page) * problem_.q.page_size + row.slot.token;
    return token * problem_.group.value() + problem_.group.remainder(row.head);
  }

  const BackwardProblem& problem_;
  ptrdiff_t stride_;
  std::unique_ptr<RowStatistics[]> statistics_;
  std::unique_ptr<float[]> sums_;
  std::vector<std::atomic<int64_t>> totals_;  ///< Of each row's weights, in float32 calls alone.
};

}  // namespace pagewarp::cpu
