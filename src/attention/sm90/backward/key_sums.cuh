// Where the gradients of an item's keys and values go, straight from the registers.
//
// If a block has several parts, the first leaves its sums in the workspace, the next have L2 add
// theirs, and the last reads them and writes the gradient. The order is fixed, so these gradients
// are always repeatable. A warp only ever meets its own 16 keys, so each has a count of its own and
// none waits for another. The runs of a long item carry their sums on in the same way.
#pragma once

#include <cstdint>

#include "attention/sm90/backward/params.cuh"
#include "attention/sm90/backward/progress.cuh"
#include "attention/sm90/common/runs.cuh"

namespace pagewarp::gpu::bwd {

template <class Config>
class KeySums {
  using T = typename Config::Element;
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kKeyColumns = kShape.key_columns();
  static constexpr int kValueColumns = kShape.value_columns();
  static constexpr int kRowFloats = kKeyColumns + kValueColumns;

 public:
  /// `first_row` is the consumer's first key within the block.
  PAGEWARP_DEVICE KeySums(const Params& params, const BackwardItem& item, int consumer,
                          int first_row)
      : params_(params),
        item_(item),
        consumer_(consumer),
        first_key_(item.first_key + first_row + warp_index() % kWarpgroupWarps * kWarpRows),
        keys_(item.sequence.keys - first_key_) {
    if (keys_ > 0 && item.part > 0) progress().wait_for(item.part);
    __syncwarp();
  }

  PAGEWARP_DEVICE void write_keys(Accumulator<kKeyColumns>& sums) const {
    write(sums, 0, params_.problem.grad_k, params_.problem.scale);
  }

  PAGEWARP_DEVICE void write_values(Accumulator<kValueColumns>& sums) const {
    write(sums, kKeyColumns, params_.problem.grad_v,
          Config::kFlex ? params_.problem.dropout.scale() : 1);
  }

  /// After the writes.
  PAGEWARP_DEVICE void hand_on() const {
    __syncwarp();
    const bool ends_part = item_.is_last_run && !item_.is_last_part;
    if (keys_ > 0 && ends_part && lane_index() == 0) progress().advance();
    __syncwarp();
  }

 private:
  PAGEWARP_DEVICE Slot slot(int row) const {
    return {item_.sequence.cache_row, item_.sequence.key_offset + first_key_ + row};
  }

  PAGEWARP_DEVICE int64_t scratch_row(int row) const {
    return Scratch::row(params_.problem.k, slot(row), item_.kv_head);
  }

  PAGEWARP_DEVICE Progress progress() const {
    return Progress(params_.scratch.key_adds + scratch_row(0) * kConsumers + consumer_);
  }

  template <int kWidth>
  PAGEWARP_DEVICE void write(Accumulator<kWidth>& sums, int first_float,
                             const PagedTensor& gradient, float scale) const {
    const int lane = fresh_lane_index();
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const int row = lane / kQuadThreads + 8 * r;
      const bool live = row < keys_;
      // A lane keeps four of its own columns side by side. Only it reads them back.
      auto* carried = reinterpret_cast<float4*>(params_.scratch.key_sums +
                                                scratch_row(row) * kRowFloats + first_float) +
                      lane % kQuadThreads;
      if (!item_.opens_key_sums() && !item_.closes_key_sums()) {
        PAGEWARP_UNROLL
        for (int c = 0; c < sums.kColumnsPerThread; c += 4) {
          ptx::add_if(live, carried + c,
                      {sums(r, c), sums(r, c + 1), sums(r, c + 2), sums(r, c + 3)});
        }
        continue;
      }
      if (!item_.opens_key_sums()) {
        PAGEWARP_UNROLL
        for (int c = 0; c < sums.kColumnsPerThread; c += 4) {
          const float4 earlier = ptx::load_if(live, carried + c, {});
          sums(r, c) += earlier.x;
          sums(r, c + 1) += earlier.y;
          sums(r, c + 2) += earlier.z;
          sums(r, c + 3) += earlier.w;
        }
      }
      if (item_.closes_key_sums()) {
        const int first = first_column<Config>(params_);
        store_runs<T>(gradient.row(slot(row), item_.kv_head) + first * sizeof(T),
                      live ? gradient.width - first : 0, sums, r, scale);
      } else {
        PAGEWARP_UNROLL
        for (int c = 0; c < sums.kColumnsPerThread; c += 4) {
          const auto bits = [&](int i) { return __float_as_uint(sums(r, c + i)); };
          ptx::store_if(live, reinterpret_cast<uint4*>(carried + c),
                        uint4{bits(0), bits(1), bits(2), bits(3)});
        }
      }
    }
  }

  const Params& params_;
  const BackwardItem& item_;
  const int consumer_;
  const int first_key_;  ///< The warp's.
  const int keys_;       ///< From there to the sequence's end.
};

}  // namespace pagewarp::gpu::bwd
