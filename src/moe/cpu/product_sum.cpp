#include "moe/cpu/product_sum.hpp"

#include <algorithm>
#include <array>

#include "runtime/cpu/crew.hpp"
#include "runtime/cpu/elements.hpp"

namespace pagewarp::cpu {
namespace {

// A job's part of the sum, and how much of the right operand it widens at a time.
constexpr int kJobRows = 384;
constexpr int kJobColumns = 64;
constexpr int kPanelDepth = 128;

struct alignas(64) Panel {
  std::array<float, size_t{kPanelDepth} * kJobColumns> floats;
};

}  // namespace

void ProductSum::restart(int rows) {
  rows_ = rows;
#pragma omp parallel for if (rows > kJobRows)
  for (int row = 0; row < rows; ++row) std::fill_n(sums_[row], width_, 0.F);
}

void ProductSum::add(LeftOperand left, RightOperand right, int depth) {
  const int across = ceil_div(width_, kJobColumns);
  Crew<Panel> crew(int64_t{across} * ceil_div(rows_, kJobRows));

#pragma omp parallel num_threads(crew.threads())
  run_with(set_, [&]<class Machine>(Machine) {
    using V = Simd<Machine::kLanes>;
    const Tile panel{crew.storage().floats.data(), kJobColumns};
    crew.take_jobs([&](int64_t job) {
      const int top = static_cast<int>(job / across) * kJobRows;
      const int first = static_cast<int>(job % across) * kJobColumns;
      const int64_t skipped_bytes = int64_t{first} * element_bytes(right.dtype);
      for (int begin = 0; begin < depth; begin += kPanelDepth) {
        const ProductShape shape{.rows = lesser(kJobRows, rows_ - top),
                                 .columns = lesser(kJobColumns, width_ - first),
                                 .depth = lesser(kPanelDepth, depth - begin)};
        for (int i = 0; i < shape.depth; ++i) {
          read_row(panel.row(i), right.rows[begin + i] + skipped_bytes, right.dtype, shape.columns);
        }
        LeftOperand part = left;
        part.data += top * left.row_stride + begin * left.depth_stride;
        multiply<Machine>(part, panel, shape, [&](int row, int column, typename V::Floats terms) {
          float* sum = sums_[top + row] + first + column;
          V::store(sum, V::load(sum) + terms);
        });
      }
    });
  });
}

void ProductSum::write(experts::Rows target, DType dtype) const {
#pragma omp parallel for if (rows_ > kJobRows)
  for (int row = 0; row < rows_; ++row) write_row(target[row], sums_[row], dtype, width_);
}

}  // namespace pagewarp::cpu
