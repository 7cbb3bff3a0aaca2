// A thread takes a row at a time. It scores a block of keys and offers them to the row's top-k, so
// no array holds all scores.
#include "indexer/cpu/select_keys.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "indexer/cpu/top_k.hpp"
#include "runtime/cpu/crew.hpp"
#include "runtime/cpu/elements.hpp"
#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {
namespace {

using indexer::kHeadDim;
using indexer::kMaxHeads;

constexpr int kBlockKeys = 96;  ///< A multiple of the product's patch on every machine.
constexpr int kKeyStride = padded_stride(kHeadDim);

struct alignas(64) RowStorage {
  std::array<float, size_t{kHeadDim} * kMaxHeads> queries;     ///< [dim][head]
  std::array<float, size_t{kBlockKeys} * kKeyStride> keys;     ///< [key][dim]
  std::array<float, size_t{kBlockKeys} * kMaxHeads> products;  ///< [key][head], after the ReLU
  std::array<float, kBlockKeys> scales;
  StreamingTopK::Storage candidates;
};

template <class Machine>
class RowSelector {
 public:
  RowSelector(const indexer::Problem& problem, const QueryToken& token, RowStorage& storage)
      : problem_(problem), token_(token), storage_(storage) {}

  void run() const {
    int32_t* const row = problem_.out[token_.slot];
    int32_t* next = row;
    const int visible = problem_.visible(token_);
    if (visible <= problem_.top) {
      for (int key = 0; key < visible; ++key) *next++ = problem_.name_of(token_.entry, key);
    } else {
      for (const indexer::Rank rank : best_keys(visible)) {
        *next++ = problem_.name_of(token_.entry, indexer::position_of(rank));
      }
    }
    std::fill(next, row + problem_.top, indexer::kNoKey);
  }

 private:
  using V = Simd<Machine::kLanes>;

  int padded_heads() const { return round_up(problem_.q.heads, Machine::kLanes); }
  Tile queries() const { return {storage_.queries.data(), padded_heads()}; }
  Tile keys() const { return {storage_.keys.data(), kKeyStride}; }
  Tile products() const { return {storage_.products.data(), padded_heads()}; }

  /// In the order of their positions.
  std::span<indexer::Rank> best_keys(int visible) const {
    load_queries();
    const float* weights = problem_.weights[token_.slot];
    StreamingTopK top(storage_.candidates, problem_.top);
    for (int first = 0; first < visible; first += kBlockKeys) {
      const int count = lesser(kBlockKeys, visible - first);
      multiply_block(first, count);
      for (int key = 0; key < count; ++key) {
        const float sum = dot<Machine>(products().row(key), weights, problem_.q.heads);
        top.offer(indexer::rank_of(sum * storage_.scales[key], first + key));
      }
    }
    const std::span<indexer::Rank> best = top.best();
    std::ranges::sort(best, {}, indexer::position_of);
    return best;
  }

  void load_queries() const {
    std::fill(queries().row(0), queries().row(kHeadDim), 0.F);
    float* query = storage_.keys.data();
    for (int head = 0; head < problem_.q.heads; ++head) {
      read_row(query, problem_.q.row(token_.slot, head), DType::float8_e4m3, kHeadDim);
      for (int column = 0; column < kHeadDim; ++column) queries().row(column)[head] = query[column];
    }
  }

  void multiply_block(int first, int count) const {
    for (int key = 0; key < count; ++key) {
      const Slot slot = problem_.page_table.locate(token_.entry, first + key);
      read_row(keys().row(key), problem_.codes.row(slot, 0), DType::float8_e4m3, kHeadDim);
      storage_.scales[key] = problem_.scale(slot);
    }
    multiply<Machine>(as_stored(keys()), queries(),
                      {.rows = count, .columns = padded_heads(), .depth = kHeadDim},
                      [tile = products()](int key, int head, typename V::Floats dots) {
                        V::store(tile.row(key) + head, V::max(dots, V::broadcast(0)));
                      });
  }

  const indexer::Problem& problem_;
  QueryToken token_;
  RowStorage& storage_;
};

}  // namespace

void select_keys(const indexer::Problem& problem, InstructionSet set) {
  Crew<RowStorage> crew(problem.q.tokens());
#pragma omp parallel num_threads(crew.threads())
  run_with(set, [&]<class Machine>(Machine) {
    crew.take_jobs([&](int64_t number) {
      RowSelector<Machine>(problem, problem.token(number), crew.storage()).run();
    });
  });
}

}  // namespace pagewarp::cpu
