// The product in passes over the rows, which bound its memory. A pass widens its rows, multiplies
// them as the layer would, and rounds the sums.
#include "moe/cpu/packed_product.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "moe/cpu/grouped_rows.hpp"

namespace pagewarp::cpu {
namespace {

std::vector<Group> groups_of(const experts::ProductProblem& problem, Range pass,
                             const FloatRows& inputs, const FloatRows& sums) {
  std::vector<Group> groups;
  int row = pass.begin;
  for (int expert = 0; expert < problem.experts; ++expert) {
    const int end = lesser(problem.ends[expert], pass.end);
    if (row < end) groups.push_back({.expert = expert, .routes = {}});
    for (; row < end; ++row) {
      const int index = row - pass.begin;
      groups.back().routes.push_back({.in = inputs[index], .out = sums[index]});
    }
  }
  return groups;
}

}  // namespace

void packed_product(const experts::ProductProblem& problem, InstructionSet set, size_t pass_bytes) {
  // The layer's first product is the gated one, and its second writes both halves.
  const MoeProduct product = problem.is_gated ? MoeProduct::gate_up : MoeProduct::down;
  const experts::Problem layer{.format = problem.format,
                               .gate_up = problem.weights,
                               .down = problem.weights,
                               .gate = problem.gate};
  const int depth = problem.weights.depth;
  const int width = problem.weights.half_rows * (problem.is_gated ? 1 : 2);
  const int live_rows = problem.ends[problem.experts - 1];
  const size_t row_bytes = (depth + width) * sizeof(float);
  const int step = static_cast<int>(std::clamp<size_t>(pass_bytes / row_bytes, 1, problem.rows));
  const FloatRows inputs(step, depth);
  const FloatRows sums(step, width);

  for (int first = 0; first < live_rows; first += step) {
    const Range pass{first, lesser(first + step, live_rows)};
#pragma omp parallel for if (pass.size() > 1)
    for (int i = 0; i < pass.size(); ++i) {
      read_row(inputs[i], problem.x[first + i], layer.dtype, depth);
    }
    multiply_groups(layer, product, groups_of(problem, pass, inputs, sums), set);
#pragma omp parallel for if (pass.size() > 1)
    for (int i = 0; i < pass.size(); ++i) {
      write_row(problem.out[first + i], sums[i], layer.dtype, width);
    }
  }
  for (int row = live_rows; row < problem.rows; ++row) {
    std::memset(problem.out[row], 0, static_cast<size_t>(width) * element_bytes(layer.dtype));
  }
}

}  // namespace pagewarp::cpu
