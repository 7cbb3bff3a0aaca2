// The layer in passes over the tokens, which bound its memory. A pass widens its tokens, runs both
// products expert by expert, and adds up each token's results. All between is float32.
#include "moe/cpu/moe.hpp"

#include <algorithm>
#include <vector>

#include "moe/cpu/grouped_rows.hpp"

namespace pagewarp::cpu {
namespace {

class Layer {
 public:
  Layer(const experts::Problem& problem, InstructionSet set, int pass_tokens)
      : problem_(problem),
        set_(set),
        tokens_(pass_tokens, problem.hidden()),
        inner_(pass_tokens * problem.top_k, problem.inner()),
        results_(pass_tokens * problem.top_k, problem.hidden()) {}

  /// It reads all its tokens before it writes any, so `out` may be `x`.
  void run(Range pass) const {
#pragma omp parallel for if (pass.size() > 1)
    for (int i = 0; i < pass.size(); ++i) {
      read_row(tokens_[i], problem_.x[pass.begin + i], problem_.dtype, problem_.hidden());
    }
    for (const MoeProduct product : {MoeProduct::gate_up, MoeProduct::down}) {
      multiply_groups(problem_, product, groups_of(pass, product), set_);
    }
#pragma omp parallel for if (pass.size() > 1)
    for (int i = 0; i < pass.size(); ++i) combine(pass.begin + i, i);
  }

 private:
  std::vector<Group> groups_of(Range pass, MoeProduct product) const {
    std::vector<Group> groups(problem_.choices.experts);
    for (int i = 0; i < pass.size() * problem_.top_k; ++i) {
      const int route = pass.begin * problem_.top_k + i;
      const int expert = problem_.choices.expert_of(route);
      if (expert < 0) continue;
      groups[expert].expert = expert;
      groups[expert].routes.push_back(product == MoeProduct::gate_up
                                          ? RouteRows{.in = tokens_[i / problem_.top_k],
                                                      .out = inner_[i],
                                                      .saved = problem_.preactivation[route]}
                                          : RouteRows{.in = inner_[i], .out = results_[i]});
    }
    std::erase_if(groups, [](const Group& group) { return group.routes.empty(); });
    return groups;
  }

  /// `index` is the token's within the pass. Its widened row is free by now, and takes the sums.
  void combine(int token, int index) const {
    const int hidden = problem_.hidden();
    float* sums = tokens_[index];
    std::fill_n(sums, hidden, 0.F);
    for (int choice = 0; choice < problem_.top_k; ++choice) {
      if (problem_.choices.expert_of(token * problem_.top_k + choice) < 0) continue;
      const float weight = read_float(problem_.weights, problem_.dtype, token, choice);
      const float* result = results_[index * problem_.top_k + choice];
#pragma omp simd
      for (int i = 0; i < hidden; ++i) sums[i] += weight * result[i];
    }
    write_row(problem_.out[token], sums, problem_.dtype, hidden);
  }

  const experts::Problem& problem_;
  InstructionSet set_;
  FloatRows tokens_;
  FloatRows inner_;    ///< A row for each route of the pass.
  FloatRows results_;  ///< Likewise.
};

}  // namespace

void moe(const experts::Problem& problem, InstructionSet set, size_t pass_bytes) {
  const size_t route_floats = problem.inner() + problem.hidden();
  const size_t token_bytes = (problem.hidden() + problem.top_k * route_floats) * sizeof(float);
  const int step =
      static_cast<int>(std::clamp<size_t>(pass_bytes / token_bytes, 1, problem.tokens));
  const Layer layer(problem, set, step);
  for (int first = 0; first < problem.tokens; first += step) {
    layer.run({first, lesser(first + step, problem.tokens)});
  }
}

void pack_experts(const experts::Packing& packing) {
#pragma omp parallel for
  for (int64_t chunk = 0; chunk < packing.chunks(); ++chunk) {
    for (int word = 0; word < experts::chunk_words(packing.format); ++word) {
      packing.write_word(chunk, word);
    }
  }
}

}  // namespace pagewarp::cpu
