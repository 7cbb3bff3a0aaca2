// One block of keys on one thread, against tiles of the query rows that see it.
//
// Keys lie in the lanes, so the only tiles to transpose are the block's own, once. As in the
// forward pass, row r of a sequence's KV head is token r / group, head r % group.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/cpu/backward_rows.hpp"
#include "attention/cpu/flex_row.hpp"
#include "attention/problem/backward_problem.hpp"
#include "attention/problem/sequence.hpp"
#include "runtime/cpu/elements.hpp"
#include "runtime/cpu/simd.hpp"
#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {

inline constexpr int kBackwardRows = 96;
inline constexpr int kBackwardKeys = 128;

/// Some live keys of one sequence and KV head.
struct KeyBlock {
  Sequence sequence;
  int kv_head;
  Range keys;

  /// The rows that see any of the keys.
  Range rows(const Problem& problem) const {
    const auto viewers = [&](int key) {
      return problem.mask.viewers(key, sequence.queries.length, sequence.keys);
    };
    const int group = problem.group.value();
    return {viewers(keys.begin).begin * group, viewers(keys.end - 1).end * group};
  }

  bool is_hidden_from(const Problem& problem, Range tile_rows) const {
    return hides_tile(problem, sequence, kv_head, tile_rows, keys);
  }

  QueryRow locate(const Problem& problem, int row) const {
    return {{sequence.q_page(problem), sequence.queries.offset + problem.group.quotient(row)},
            kv_head * problem.group.value() + problem.group.remainder(row)};
  }

  Slot slot(int key) const { return {sequence.cache_row, sequence.key_offset + key}; }
};

/// A thread's float32 tiles, with any contents.
struct alignas(64) BackwardStorage {
  static constexpr size_t kMaxStride = padded_stride(kMaxBackwardHeadDim);
  static constexpr size_t kKeyStride = padded_stride(kBackwardKeys);

  std::array<float, kMaxBackwardHeadDim * kKeyStride> key_columns;    ///< [dim][key]
  std::array<float, kMaxBackwardHeadDim * kKeyStride> value_columns;  ///< [dim][key]
  std::array<float, kBackwardKeys * kMaxStride> keys;                 ///< [key][dim]
  std::array<float, kBackwardKeys * kMaxStride> grad_k;               ///< [key][dim]
  std::array<float, kBackwardKeys * kMaxStride> grad_v;               ///< [key][dim]
  std::array<float, kBackwardRows * kMaxStride> queries;              ///< [row][dim]
  std::array<float, kBackwardRows * kMaxStride> grad_out;             ///< [row][dim]
  std::array<float, kBackwardRows * kKeyStride> weights;      ///< [row][key], logits at first
  std::array<float, kBackwardRows * kKeyStride> grad_logits;  ///< [row][key]
};

template <class Machine>
class BackwardBlock {
 public:
  BackwardBlock(const BackwardProblem& problem, BackwardRows& rows, BackwardStorage& storage)
      : problem_(problem), all_rows_(rows), storage_(storage) {}

  void start(const KeyBlock& block) {
    block_ = block;
    // The values pass through the tile in which the keys then stay.
    load_columns(by_key(storage_.value_columns), problem_.v);
    load_columns(by_key(storage_.key_columns), problem_.k);
    std::fill(grad_k().row(0), grad_k().row(key_count()), 0.F);
    std::fill(grad_v().row(0), grad_v().row(key_count()), 0.F);
  }

  /// Adds the block's weights to the totals of at most `kBackwardRows` rows.
  void weigh(Range rows) {
    compute_logits(rows);
    const float cap = problem_.softcap;
    for (int row = 0; row < rows.size(); ++row) {
      const QueryRow place = block_.locate(problem_, rows.begin + row);
      const Range seen = visible(row);
      if (seen.empty()) continue;
      float* values = weights().row(row);
      for (int key = first_lane(seen); cap > 0 && key < seen.end; key += kLanes) {
        V::store(values + key, cap * V::tanh(V::load(values + key) / cap));
      }
      make_weights(row, all_rows_.statistics(place), 0);
      all_rows_.add_to_total(place, std::reduce(values + seen.begin, values + seen.end, 0.0));
    }
  }

  /// Adds the share of at most `kBackwardRows` rows to the block's own gradients.
  void visit(Range rows) {
    compute_logits(rows);
    load_rows(grad_out(), problem_.grad_out);
    multiply_columns(grad_logits(), grad_out(), by_key(storage_.value_columns), problem_.v.width,
                     1);
    for (int row = 0; row < rows.size(); ++row) differentiate_softmax(row);
    add_product(grad_v(), transposed(weights()), grad_out(),
                {.rows = key_count(), .columns = padded(problem_.v.width), .depth = rows.size()});
    add_product(grad_k(), transposed(grad_logits()), queries(),
                {.rows = key_count(), .columns = padded(problem_.k.width), .depth = rows.size()});
  }

  /// Adds the block's share to the sums of the rows last visited, which other blocks also add to.
  void add_to_grad_q() const {
    add_product(all_rows_.sums(block_.locate(problem_, rows_.begin)), as_stored(grad_logits()),
                by_dim(storage_.keys, problem_.k),
                {.rows = rows_.size(), .columns = padded(problem_.k.width), .depth = key_count()});
  }

  void finish() const {
    for (int key = 0; key < key_count(); ++key) {
      if (is_dead(key)) continue;
      const Slot slot = block_.slot(block_.keys.begin + key);
      write_scaled(problem_.grad_k.row(slot, block_.kv_head), grad_k().row(key), problem_.scale,
                   problem_.dtype, problem_.k.width);
      write_row(problem_.grad_v.row(slot, block_.kv_head), grad_v().row(key), problem_.dtype,
                problem_.v.width);
    }
  }

 private:
  static constexpr int kLanes = Machine::kLanes;
  using V = Simd<kLanes>;
  using Floats = typename V::Floats;

  static int padded(int count) { return round_up(count, kLanes); }
  static int first_lane(Range keys) { return keys.begin / kLanes * kLanes; }
  int key_count() const { return block_.keys.size(); }

  bool is_dead(int key) const {
    return is_dead_key(problem_, block_.sequence, block_.keys.begin + key);
  }

  FlexRow flex(int row) const {
    return FlexRow::packed(problem_, block_.sequence, block_.kv_head, rows_.begin + row);
  }

  RowSlice slice(float* values) const { return {.keys = block_.keys, .data = values}; }

  Tile by_key(auto& array) const { return {array.data(), padded_stride(key_count())}; }
  static Tile by_dim(auto& array, const PagedTensor& tensor) {
    return {array.data(), padded_stride(tensor.width)};
  }

  Tile grad_k() const { return by_dim(storage_.grad_k, problem_.k); }
  Tile grad_v() const { return by_dim(storage_.grad_v, problem_.v); }
  Tile queries() const { return by_dim(storage_.queries, problem_.q); }
  Tile grad_out() const { return by_dim(storage_.grad_out, problem_.v); }
  Tile weights() const { return by_key(storage_.weights); }
  Tile grad_logits() const { return by_key(storage_.grad_logits); }

  void load_columns(Tile columns, const PagedTensor& tensor) const {
    const Tile tile = by_dim(storage_.keys, tensor);
    for (int key = 0; key < key_count(); ++key) {
      const char* source = tensor.row(block_.slot(block_.keys.begin + key), block_.kv_head);
      read_padded_row(tile.row(key), source, problem_.dtype, tensor.width, kLanes);
      if (is_dead(key)) std::fill_n(tile.row(key), tensor.width, 0.F);
    }
    for (int column = 0; column < tensor.width; ++column) {
      // The lanes past the last key are computed and dropped. Zeros keep them off any slow path.
      V::store(columns.row(column) + padded(key_count()) - kLanes, Floats{});
      for (int key = 0; key < key_count(); ++key) columns.row(column)[key] = tile.row(key)[column];
    }
  }

  void load_rows(Tile tile, const PagedTensor& tensor) const {
    for (int row = 0; row < rows_.size(); ++row) {
      const auto [slot, head] = block_.locate(problem_, rows_.begin + row);
      read_padded_row(tile.row(row), tensor.row(slot, head), problem_.dtype, tensor.width, kLanes);
    }
  }

  /// The logits are rounded as the forward pass rounded them, so none exceeds its row's LSE.
  void multiply_columns(Tile result, Tile rows, Tile columns, int width, float scale) const {
    multiply<Machine>(
        as_stored(rows), columns,
        {.rows = rows_.size(), .columns = padded(key_count()), .depth = width},
        [=](int row, int key, Floats dots) { V::store(result.row(row) + key, dots * scale); });
  }

  void compute_logits(Range rows) {
    rows_ = rows;
    load_rows(queries(), problem_.q);
    multiply_columns(weights(), queries(), by_key(storage_.key_columns), problem_.k.width,
                     problem_.scale);
  }

  /// exp(logit - lse), less the share `excess` of it.
  static Floats weights_of(Floats logits, const RowStatistics& statistics, float excess) {
    // The gap is about ln(keys), so what its rounding drops is several roundings of a weight.
    const auto [gap, dropped] = V::subtract_exactly(V::broadcast(statistics.peak), logits);
    // Only a hidden key, in a lane beside those that are seen, can lie above the LSE.
    const Floats weights = V::exp(-V::max(gap + statistics.rest, Floats{}));
    // Of an infinite gap, `dropped` is NaN.
    return weights > 0 ? weights - weights * (dropped + excess) : weights;
  }

  /// From a row's capped logits, in place. Those outside `visible(row)` are left undefined.
  void make_weights(int row, const RowStatistics& statistics, float excess) const {
    float* values = weights().row(row);
    const Range seen = visible(row);
    if (problem_.alibi) flex(row).add_bias(slice(values));
    for (int key = first_lane(seen); key < seen.end; key += kLanes) {
      V::store(values + key, weights_of(V::load(values + key), statistics, excess));
    }
    if (problem_.custom) flex(row).hide(slice(values), 0);
  }

  /// Turns a row's logits into weights, and the gradients of its weights into those of its logits.
  void differentiate_softmax(int row) const {
    const QueryRow place = block_.locate(problem_, rows_.begin + row);
    const RowStatistics statistics = all_rows_.statistics(place);
    const float cap = problem_.softcap;
    float* weight_row = weights().row(row);
    float* grad_row = grad_logits().row(row);
    const Range seen = visible(row);

    if (problem_.dropout) flex(row).drop(slice(grad_row));
    for (int key = first_lane(seen); key < seen.end; key += kLanes) {
      Floats grads = V::load(grad_row + key) - statistics.delta;
      if (cap > 0) {
        const Floats tanh = V::tanh(V::load(weight_row + key) / cap);
        V::store(weight_row + key, cap * tanh);
        grads *= (1 - tanh) * (1 + tanh);
      }
      V::store(grad_row + key, grads);
    }
    make_weights(row, statistics, all_rows_.excess(place));
    for (int key = first_lane(seen); key < seen.end; key += kLanes) {
      V::store(grad_row + key, V::load(weight_row + key) * V::load(grad_row + key));
    }
    if (problem_.custom) flex(row).hide(slice(grad_row), 0);
    if (problem_.dropout) flex(row).drop(slice(weight_row));
    for (float* values : {weight_row, grad_row}) {
      std::fill(values, values + seen.begin, 0.F);
      std::fill(values + seen.end, values + key_count(), 0.F);
    }
  }

  /// The keys that a row of the tile sees, counted from the block's first.
  Range visible(int row) const {
    const Sequence& sequence = block_.sequence;
    const Range seen = problem_.mask.visible(problem_.group.quotient(rows_.begin + row),
                                             sequence.queries.length, sequence.keys);
    return {clamped(seen.begin - block_.keys.begin, 0, key_count()),
            clamped(seen.end - block_.keys.begin, 0, key_count())};
  }

  /// Under a narrow window these sums have a few large terms, so their slices are short.
  static void add_product(Tile sums, LeftOperand a, Tile b, ProductShape shape) {
    constexpr int kSlice = 8;
    multiply<Machine, kSlice>(a, b, shape, [sums](int row, int column, Floats product) {
      float* slot = sums.row(row) + column;
      V::store(slot, V::load(slot) + product);
    });
  }

  const BackwardProblem& problem_;
  BackwardRows& all_rows_;
  BackwardStorage& storage_;
  KeyBlock block_{};
  Range rows_{};
};

}  // namespace pagewarp::cpu
