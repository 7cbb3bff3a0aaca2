// One work item on one thread, over the keys that a source gives it.
//
// The first product is taken transposed, keys · queriesᵀ, so that the only tile to transpose is
// the queries', once. Every step covers just the rows and keys that exist, the rows rounded up to a
// vector: a one-token query does not pay for a tile.
#pragma once

#include <algorithm>
#include <array>

#include "attention/cpu/key_block.hpp"
#include "attention/cpu/output.hpp"
#include "attention/cpu/row_state.hpp"
#include "attention/cpu/softmax.hpp"
#include "attention/schedule/work_item.hpp"
#include "runtime/cpu/elements.hpp"
#include "runtime/cpu/simd.hpp"
#include "runtime/cpu/tile_product.hpp"

namespace pagewarp::cpu {

/// A thread's float32 tiles, with any contents. An item touches only as much as it needs.
struct alignas(64) TileStorage {
  static constexpr size_t kMaxStride = padded_stride(kMaxHeadDim);
  static_assert(kMaxStride >= kMaxHeadDim + 2, "a state has a total after its sums");
  static constexpr size_t kMaxQueryWidth = kMaxLatentKeyDim + kMaxHeadDim;

  std::array<float, kMaxQueryWidth * kTileRows> queries;     ///< [dim][row], q and then qv
  std::array<float, kBlockKeys * kMaxStride> block;          ///< [key][dim], keys or values
  std::array<float, size_t{kBlockKeys} * kTileRows> logits;  ///< [key][row]
  std::array<float, kTileRows * kMaxStride> output;          ///< [row][dim]
  std::array<float, kTileRows * kMaxStride> earlier;         ///< The states of earlier segments.
};

template <class Machine>
class AttentionTile {
 public:
  AttentionTile(const Problem& problem, const States& states, TileStorage& storage)
      : problem_(problem), states_(states), storage_(storage) {}

  /// For an item of one segment.
  void run(const WorkItem& item, KeySource auto source) {
    begin(item);
    finish(source);
  }

  /// Then call `set_aside` for each segment but the last, and `finish` for that.
  void begin(const WorkItem& item) {
    item_ = item;
    rows_ = clamped(item.used_rows(problem_), 0, kTileRows);
    earlier_ = states_;
    first_earlier_ = item.prior_state;
    load_queries(problem_.q, queries());
    if (problem_.is_latent()) load_queries(problem_.qv, latent_queries());
  }

  void set_aside(KeySource auto source) {
    attend(source);
    const States own{storage_.earlier.data(), TileStorage::kMaxStride, problem_.v.width};
    for (int row = 0; row < rows_; ++row) own.store(row, state_so_far(row));
    earlier_ = own;
    first_earlier_ = 0;
  }

  void finish(KeySource auto source) {
    attend(source);
    for (int row = 0; row < lesser(item_.reserved_rows(problem_), kTileRows); ++row) {
      deliver_row(problem_, states_, item_, row,
                  row < rows_ ? state_so_far(row) : RowState{.sums = output().row(row)});
    }
  }

 private:
  static constexpr int kLanes = Machine::kLanes;
  using V = Simd<kLanes>;
  using Floats = typename V::Floats;

  int padded_rows() const { return round_up(rows_, kLanes); }
  Tile queries() const { return {storage_.queries.data(), padded_rows()}; }
  Tile latent_queries() const { return {queries().row(problem_.q.width), padded_rows()}; }
  Tile block_tile(int width) const { return {storage_.block.data(), padded_stride(width)}; }
  Tile logits() const { return {storage_.logits.data(), padded_rows()}; }
  Tile output() const { return {storage_.output.data(), padded_stride(problem_.v.width)}; }

  int width_of(Operand operand) const {
    return operand == Operand::keys ? problem_.k.width : problem_.v.width;
  }

  float factor(const Descale& descale) const {
    return descale.data == nullptr ? 1 : *descale.at(item_.sequence.entry, item_.kv_head);
  }

  void attend(KeySource auto& source) {
    if (rows_ > 0) run_on(Machine{}, [&](Machine) { attend_blocks(source); });
  }

  void attend_blocks(KeySource auto& source) {
    softmax_.start(padded_rows());
    std::fill(output().row(0), output().row(rows_), 0.F);
    while (const int keys = source.advance()) {
      load_block(source, Operand::keys, keys);
      set_logits(keys);
      load_block(source, Operand::values, keys);
      if (problem_.is_latent()) add_latent_logits(keys);
      if (problem_.softcap > 0) cap_logits(keys);
      source.mask(logits());
      softmax_.update(logits(), keys, padded_rows());
      if constexpr (requires { source.drop(logits()); }) source.drop(logits());
      add_values(keys);
    }
    if (problem_.v_descale.data != nullptr) scale_output(factor(problem_.v_descale));
  }

  void load_queries(const PagedTensor& tensor, Tile tile) const {
    const int width = tensor.width;
    // The lanes past the last row are computed and dropped. Zeros keep them off any slow path.
    std::fill(tile.row(0), tile.row(width), 0.F);

    const DType dtype = problem_.fp8_queries ? DType::float8_e4m3 : problem_.dtype;
    float* query = storage_.block.data();
    for (int row = 0; row < rows_; ++row) {
      read_row(query, item_.query_in(tensor, problem_, row), dtype, width);
      for (int column = 0; column < width; ++column) tile.row(column)[row] = query[column];
    }
  }

  /// Copying costs little beside the products, and leaves them one layout and one type to read.
  void load_block(const KeySource auto& source, Operand operand, int keys) const {
    const int width = width_of(operand);
    const Tile tile = block_tile(width);
    for (int key = 0; key < keys; ++key) {
      source.read(operand, key, tile.row(key));
      std::fill(tile.row(key) + width, tile.row(key) + round_up(width, kLanes), 0.F);
    }
  }

  /// The scale is applied here and not inside the exponential: fused with the subtraction of the
  /// maximum, it would leave a rounding error that overflows the exponential for huge logits.
  void set_logits(int keys) const {
    multiply_block(
        Operand::keys, keys, queries(),
        [tile = logits(), scale = logit_scale(problem_.k_descale)](int key, int row, Floats dots) {
          V::store(tile.row(key) + row, dots * scale);
        });
  }

  void add_latent_logits(int keys) const {
    const Descale& descale = problem_.keys_hold_values ? problem_.k_descale : problem_.v_descale;
    multiply_block(Operand::values, keys, latent_queries(),
                   [tile = logits(), scale = logit_scale(descale)](int key, int row, Floats dots) {
                     float* slot = tile.row(key) + row;
                     V::store(slot, V::load(slot) + dots * scale);
                   });
  }

  float logit_scale(const Descale& descale) const {
    return problem_.scale * factor(problem_.q_descale) * factor(descale);
  }

  template <class Finish>
  void multiply_block(Operand operand, int keys, Tile columns, Finish finish) const {
    const int width = width_of(operand);
    multiply<Machine>(as_stored(block_tile(width)), columns,
                      {.rows = keys, .columns = padded_rows(), .depth = width}, finish);
  }

  void cap_logits(int keys) const {
    const float cap = problem_.softcap;
    const Tile tile = logits();
    for (float* slot = tile.row(0); slot < tile.row(keys); slot += kLanes) {
      V::store(slot, cap * V::tanh(V::load(slot) / cap));
    }
  }

  /// A block is summed apart and then added, so rounding grows with the blocks and not the keys.
  void add_values(int keys) const {
    multiply<Machine>(transposed(logits()), block_tile(problem_.v.width),
                      {.rows = rows_, .columns = round_up(problem_.v.width, kLanes), .depth = keys},
                      [tile = output(), this](int row, int column, Floats sums) {
                        float* slot = tile.row(row) + column;
                        V::store(slot, V::load(slot) * softmax_.rescale(row) + sums);
                      });
  }

  void scale_output(float scale) const {
    for (float* slot = output().row(0); slot < output().row(rows_); slot += kLanes) {
      V::store(slot, V::load(slot) * scale);
    }
  }

  RowState state_so_far(int row) const {
    const RowState state{output().row(row), softmax_.total(row)};
    if (first_earlier_ == kNoState) return state;
    return fold(earlier_.load(first_earlier_ + row), state, problem_.v.width);
  }

  const Problem& problem_;
  const States& states_;
  TileStorage& storage_;
  OnlineSoftmax<kLanes, kTileRows> softmax_;
  WorkItem item_{};
  int rows_ = 0;      ///< Of the item, in use.
  States earlier_{};  ///< Where the states of the keys before this segment lie.
  int first_earlier_ = kNoState;
};

}  // namespace pagewarp::cpu
