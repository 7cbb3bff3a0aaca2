// What the backward pass keeps for each query row: its delta, and the float32 sums of its grad_q.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>

#include "cpu/elements.hpp"
#include "cpu/row_state.hpp"
#include "cpu/tile_product.hpp"
#include "plan/backward_problem.hpp"
#include "plan/work_item.hpp"

namespace pagewarp::cpu {

/// Scales `sums` in place, and writes them as a row of a gradient.
inline void write_scaled(void* target, float* sums, float scale, DType dtype, int width) {
#pragma omp simd
  for (int column = 0; column < width; ++column) sums[column] *= scale;
  write_row(target, sums, dtype, width);
}

/// Rows lie by KV head, token and head within the group, so those of a tile are consecutive.
class BackwardRows {
 public:
  explicit BackwardRows(const BackwardProblem& problem)
      : problem_(problem),
        stride_(round_up(problem.q.width, kMaxLanes)),
        deltas_(std::make_unique_for_overwrite<float[]>(count())),
        sums_(std::make_unique_for_overwrite<float[]>(count() * stride_)) {}

  float delta(QueryRow row) const { return deltas_[index(row)]; }
  /// From `row` on, and not yet scaled.
  Tile sums(QueryRow row) const { return {&sums_[index(row) * stride_], stride_}; }

  /// For every row of q, in use or not.
  void clear(QueryRow row) const { std::fill_n(sums(row).data, stride_, 0.F); }

  /// For a row in use.
  template <class Machine>
  void find_delta(QueryRow row, bool sees_keys) {
    float delta = sees_keys ? out_dot<Machine>(row) : 0;
    if (problem_.grad_lse.data != nullptr) delta -= problem_.grad_lse.at(row.slot, row.head);
    deltas_[index(row)] = delta;
  }

  void write_grad_q(QueryRow row) {
    write_scaled(problem_.grad_q.row(row.slot, row.head), sums(row).data, problem_.scale,
                 problem_.dtype, problem_.q.width);
  }

  void write_grad_sink(int head) const {
    const DType dtype = problem_.sinks_dtype;
    const float sink = read_element(problem_.sinks, dtype, head);
    double sum = 0;
    // A sink of -inf has no weight, also in a row whose LSE is -inf.
    for (int entry = 0; sink != kMinusInfinity && entry < problem_.batch; ++entry) {
      const Sequence sequence = read_sequence(problem_, entry);
      for (int token = 0; token < sequence.queries.length; ++token) {
        const Slot slot{sequence.q_page(problem_), sequence.queries.offset + token};
        sum -= std::exp(double{sink} - problem_.lse.at(slot, head)) * delta({slot, head});
      }
    }
    write_element(problem_.grad_sinks, dtype, head, static_cast<float>(sum));
  }

 private:
  /// Summed by the product that sums grad_out · v, so that the two cancel exactly in a row that
  /// sees one key. With a stride of 1, that product's first column is `out`.
  template <class Machine>
  float out_dot(QueryRow row) const {
    const int width = problem_.v.width;
    std::array<float, kMaxBackwardHeadDim + Machine::kLanes> out;
    std::array<float, kMaxBackwardHeadDim> grad_out;
    read_row(out.data(), problem_.out.row(row.slot, row.head), problem_.dtype, width);
    std::fill_n(&out[width], Machine::kLanes, 0.F);
    read_row(grad_out.data(), problem_.grad_out.row(row.slot, row.head), problem_.dtype, width);
    float sum = 0;
    multiply<Machine>(as_stored({grad_out.data(), 0}), {out.data(), 1},
                      {.rows = 1, .columns = Machine::kLanes, .depth = width},
                      [&](int /*row*/, int /*column*/, auto sums) { sum = sums[0]; });
    return sum;
  }

  int64_t count() const { return problem_.q.tokens() * problem_.q.heads; }

  int64_t index(QueryRow row) const {
    const int64_t page = int64_t{problem_.group.quotient(row.head)} * problem_.q.pages;
    const int64_t token = (page + row.slot.page) * problem_.q.page_size + row.slot.token;
    return token * problem_.group.value() + problem_.group.remainder(row.head);
  }

  const BackwardProblem& problem_;
  ptrdiff_t stride_;
  std::unique_ptr<float[]> deltas_;
  std::unique_ptr<float[]> sums_;
};

}  // namespace pagewarp::cpu
