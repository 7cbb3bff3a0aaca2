// The backward pass, expert by expert and in blocks of its routes. All between is float32. For a
// route with weight w, pre-activation z and the gradient dY of its token's result:
//
//   dA = dY * down             the inner activation's gradient, before the weight
//   dw = <dA, act(z)> + <dY, down_bias>
//   dz = w * dA * act'(z)
//   dx += dz * gate_up         d_gate_up += dz^T * x        d_down += dY^T * (w * act(z))
//
// So the route's own result is never needed. This is SonicMoE's algebra (arXiv 2512.14080).
#include "moe/cpu/backward.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "moe/cpu/product_sum.hpp"
#include "moe/cpu/strip.hpp"

namespace pagewarp::cpu {
namespace {

constexpr int kBlockRoutes = 384;

/// The activation, and its derivatives by the two halves of the pre-activation.
struct GateSlopes {
  float value;
  float by_gate;
  float by_up;
};

/// As for `torch.clamp`, a value that lies on the limit has a gradient, and a NaN has none.
bool passes_limit(float value, float limit) { return std::isinf(limit) || value <= limit; }

/// Of `g` and `u` after the limit.
GateSlopes gate_slopes(const experts::Gate& gate, float g, float u) {
  g = std::min(g, gate.limit);
  u = std::clamp(u, -gate.limit, gate.limit) + gate.offset;
  const float sigmoid = 1 / (1 + std::exp(-g * (gate.slope + gate.cubic * g * g)));
  const float steepness = gate.slope + 3 * gate.cubic * g * g;
  return {.value = g * sigmoid * u,
          .by_gate = sigmoid * (1 + g * (1 - sigmoid) * steepness) * u,
          .by_up = g * sigmoid};
}

DType dtype_of(const experts::Floats& floats, DType narrow) {
  return floats.is_float32 ? DType::float32 : narrow;
}

/// The gradients of one product's matrix and bias, summed over an expert's blocks.
class ExpertGradients {
 public:
  ExpertGradients(const experts::Matrices& weights, experts::MatrixGradients d_matrices,
                  void* d_biases, DType dtype, InstructionSet set)
      : d_matrices_(d_matrices),
        d_biases_(static_cast<char*>(d_biases)),
        dtype_(dtype),
        bias_dtype_(dtype_of(weights.bias, dtype)),
        rows_(2 * weights.half_rows),
        matrix_(wants_matrix() ? rows_ : 0, weights.depth, set),
        bias_(1, rows_, set) {}

  bool wants_matrix() const { return d_matrices_.data != nullptr; }
  bool wants_any() const { return wants_matrix() || d_biases_ != nullptr; }

  void restart() {
    if (wants_matrix()) matrix_.restart(rows_);
    bias_.restart(1);
  }

  /// Each argument has a row for each route. `bias_inputs` are what the bias is multiplied by.
  void add(Tile d_results, Tile inputs, const float* bias_inputs, int routes) {
    if (wants_matrix()) matrix_.add(transposed(d_results), as_right(inputs), routes);
    if (d_biases_ != nullptr) bias_.add({bias_inputs, 0, 1}, as_right(d_results), routes);
  }

  void write(int expert) const {
    if (wants_matrix()) {
      matrix_.write({d_matrices_.data + expert * d_matrices_.expert_stride, d_matrices_.row_stride},
                    dtype_);
    }
    if (d_biases_ != nullptr) {
      bias_.write({d_biases_ + int64_t{expert} * rows_ * element_bytes(bias_dtype_)}, bias_dtype_);
    }
  }

 private:
  experts::MatrixGradients d_matrices_;
  char* d_biases_;
  DType dtype_;
  DType bias_dtype_;
  int rows_;
  ProductSum matrix_;
  ProductSum bias_;
};

class LayerBackward {
 public:
  LayerBackward(const experts::BackwardProblem& problem, InstructionSet set)
      : problem_(problem),
        layer_(problem.forward),
        of_gate_up_(layer_.gate_up, problem.d_gate_up, problem.d_gate_up_bias, layer_.dtype, set),
        of_down_(layer_.down, problem.d_down, problem.d_down_bias, layer_.dtype, set),
        d_x_(wants_x() ? layer_.tokens : 0, layer_.hidden(), set),
        d_inner_(block_rows_, layer_.inner(), set),
        d_tokens_(block_rows_, layer_.hidden(), set) {
    ones_.fill(1);
  }

  void run() {
    if (wants_x()) d_x_.restart(layer_.tokens);
    std::vector<std::vector<int>> routes_of(layer_.choices.experts);
    for (int route = 0; route < layer_.routes(); ++route) {
      const int expert = layer_.choices.expert_of(route);
      expert < 0 ? write_d_weight(route, 0) : routes_of[expert].push_back(route);
    }
    for (int expert = 0; expert < layer_.choices.experts; ++expert) {
      run_expert(expert, routes_of[expert]);
    }
    if (wants_x()) d_x_.write(problem_.d_x, layer_.dtype);
  }

 private:
  bool wants_x() const { return problem_.d_x.data != nullptr; }
  bool wants_weights() const { return problem_.d_weights != nullptr; }

  RightOperand matrix_of(const experts::Matrices& weights, int expert) const {
    return {.rows = {weights.data + expert * weights.expert_stride, weights.row_stride},
            .dtype = layer_.dtype};
  }

  void run_expert(int expert, std::span<const int> routes) {
    of_gate_up_.restart();
    of_down_.restart();
    while (!routes.empty()) {
      const size_t count = std::min<size_t>(routes.size(), kBlockRoutes);
      run_block(expert, routes.first(count));
      routes = routes.subspan(count);
    }
    of_gate_up_.write(expert);
    of_down_.write(expert);
  }

  void run_block(int expert, std::span<const int> routes) {
    const auto count = static_cast<int>(routes.size());
    gather(d_out_, problem_.d_out, routes);
    d_inner_.restart(count);
    if (wants_x() || wants_weights() || of_gate_up_.wants_any()) {
      d_inner_.add(as_stored(d_out_.tile()), matrix_of(layer_.down, expert), layer_.hidden());
    }
#pragma omp parallel for if (count > 1)
    for (int row = 0; row < count; ++row) run_gate(expert, routes[row], row);

    of_down_.add(d_out_.tile(), inner_.tile(), weights_.data(), count);
    if (of_gate_up_.wants_matrix()) gather(tokens_, layer_.x, routes);
    of_gate_up_.add(d_preactivation_.tile(), tokens_.tile(), ones_.data(), count);
    if (wants_x()) add_to_d_x(expert, routes);
  }

  void gather(const FloatRows& target, experts::Rows source, std::span<const int> routes) const {
    for (int row = 0; row < std::ssize(routes); ++row) {
      read_row(target[row], source[routes[row] / layer_.top_k], layer_.dtype, layer_.hidden());
    }
  }

  /// From a route's dA to its dz, its weighted activation, and the gradient of its weight.
  void run_gate(int expert, int route, int row) {
    const int inner = layer_.inner();
    const float limit = layer_.gate.limit;
    const float weight = weights_[row] =
        read_float(layer_.weights, layer_.dtype, route / layer_.top_k, route % layer_.top_k);
    float* gates = d_preactivation_[row];  // Each element gives way to its gradient.
    float* ups = gates + inner;
    read_row(gates, layer_.preactivation[route], layer_.dtype, 2 * inner);

    double d_weight = 0;
    for (int i = 0; i < inner; ++i) {
      const GateSlopes slopes = gate_slopes(layer_.gate, gates[i], ups[i]);
      const float d_inner = d_inner_[row][i];
      d_weight += double{d_inner} * slopes.value;
      inner_[row][i] = weight * slopes.value;
      gates[i] = passes_limit(gates[i], limit) ? weight * d_inner * slopes.by_gate : 0;
      ups[i] = passes_limit(std::abs(ups[i]), limit) ? weight * d_inner * slopes.by_up : 0;
    }
    if (wants_weights() && layer_.down.bias.data != nullptr) {
      for (int i = 0; i < layer_.hidden(); ++i) {
        d_weight += double{d_out_[row][i]} * read_float(layer_.down.bias, layer_.dtype, expert, i);
      }
    }
    write_d_weight(route, static_cast<float>(d_weight));
  }

  void write_d_weight(int route, float value) const {
    if (!wants_weights()) return;
    write_element(problem_.d_weights, dtype_of(layer_.weights, layer_.dtype), route, value);
  }

  /// On one thread, since a token may have chosen the expert several times.
  void add_to_d_x(int expert, std::span<const int> routes) {
    const int hidden = layer_.hidden();
    d_tokens_.restart(static_cast<int>(routes.size()));
    d_tokens_.add(as_stored(d_preactivation_.tile()), matrix_of(layer_.gate_up, expert),
                  2 * layer_.inner());
    for (int row = 0; row < std::ssize(routes); ++row) {
      float* sums = d_x_[routes[row] / layer_.top_k];
      const float* terms = d_tokens_[row];
#pragma omp simd
      for (int i = 0; i < hidden; ++i) sums[i] += terms[i];
    }
  }

  const experts::BackwardProblem& problem_;
  const experts::Problem& layer_;
  ExpertGradients of_gate_up_;
  ExpertGradients of_down_;
  ProductSum d_x_;

  // These have a row or an entry for each route of a block.
  int block_rows_ = lesser(kBlockRoutes, layer_.routes());
  ProductSum d_inner_;
  ProductSum d_tokens_;
  FloatRows d_out_{block_rows_, layer_.hidden()};
  FloatRows tokens_{block_rows_, layer_.hidden()};
  FloatRows inner_{block_rows_, layer_.inner()};  ///< Times the route's weight.
  FloatRows d_preactivation_{block_rows_, 2 * layer_.inner()};
  std::array<float, kBlockRoutes> weights_{};
  std::array<float, kBlockRoutes> ones_{};
};

}  // namespace

void moe_backward(const experts::BackwardProblem& problem, InstructionSet set) {
  LayerBackward(problem, set).run();
}

}  // namespace pagewarp::cpu
