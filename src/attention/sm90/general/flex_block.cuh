// What a custom mask, ALiBi and dropout do to one block of a consumer's scores.
//
// The mask and dropout both give a row's bits 32 keys to a word. Each lane of a quad makes half
// of one of the quad's two rows, and they then exchange them, so that no bit is made twice.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/flex/alibi.cuh"
#include "attention/sm90/flex/dead_keys.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu::fwd::general {

/// The bits of one of a thread's rows. Byte i has those of the i-th pair of columns in each word.
class OwnBits {
 public:
  OwnBits() = default;

  /// Those of row `r`, from the `kWords` that each lane has made.
  template <int kWords>
  PAGEWARP_DEVICE static OwnBits gather(MaskRow::TwoWords made, int r) {
    const int shift = fresh_lane_index() % kQuadThreads * 2;
    OwnBits own{};
    PAGEWARP_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      const uint32_t word = __shfl_sync(kWholeWarp, i % kWords == 0 ? made.first : made.second,
                                        2 * r + i / kWords, kQuadThreads);
      own.bits_ |= (word >> shift & 0x03030303) << 2 * i;
    }
    return own;
  }

  PAGEWARP_DEVICE bool has(int c) const {
    return (bits_ & 1U << (8 * byte_of(c) + bit_of(c))) != 0;
  }

  /// Columns c and c + 1, each spread over 16 bits.
  PAGEWARP_DEVICE uint32_t pair_mask(int c) const {
    constexpr uint32_t kSignsOfFirstBytes = 0xCC88;
    return ptx::permute_bytes(bits_ << (7 - bit_of(c)), bits_ << (6 - bit_of(c)),
                              kSignsOfFirstBytes + 0x1111 * byte_of(c));
  }

 private:
  PAGEWARP_DEVICE static constexpr int byte_of(int c) { return c / 2 % 4; }
  PAGEWARP_DEVICE static constexpr int bit_of(int c) { return c / 8 * 2 + c % 2; }

  uint32_t bits_;
};

/// One of a tile's rows, within its sequence.
struct FlexRow {
  int query;
  int head;

  /// The thread's row `r`. `first_row` is the warpgroup's in the tile.
  PAGEWARP_DEVICE static FlexRow of(const Problem& problem, const WorkItem& item, int first_row,
                                    int r) {
    const QueryRow row = item.locate(problem, first_row + fresh_fragment_row(r));
    return {row.slot.token - item.sequence.queries.offset, row.head};
  }

  /// The one whose bits this lane makes.
  PAGEWARP_DEVICE static FlexRow of_lane(const Problem& problem, const WorkItem& item,
                                         int first_row) {
    return of(problem, item, first_row, fresh_lane_index() >> 1 & 1);
  }

  PAGEWARP_DEVICE MaskRow mask(const Problem& problem, const WorkItem& item) const {
    return item.sequence.mask_row(problem, query, head);
  }
};

template <int kKeys>
class FlexBlock {
  static_assert(kKeys <= kQuadThreads * kWordBits && kKeys % kWordBits == 0);
  static constexpr int kLaneWords = ceil_div(kKeys, 2 * kWordBits);

 public:
  /// The mask and ALiBi, for any block.
  PAGEWARP_DEVICE void edit(Accumulator<kKeys>& scores, const Problem& problem, const LogitMap& map,
                            const WorkItem& item, int first_row, int block, bool is_masked) {
    if (problem.alibi) [[unlikely]] {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const FlexRow row = FlexRow::of(problem, item, first_row, r);
        add_bias(scores, r, {problem, map, item.sequence.entry, row.head},
                 item.sequence.position_of(row.query) - block * kKeys);
      }
    }
    if (is_masked) {
      const MaskRow mask = FlexRow::of_lane(problem, item, first_row).mask(problem, item);
      hide(scores, problem, item.sequence, mask, fetch(problem, item.sequence, mask, block));
    }
  }

  /// Dropout's bits, for any block.
  PAGEWARP_DEVICE void draw(const Problem& problem, const WorkItem& item, int first_row,
                            int block) {
    draw(problem, problem.dropout.seed(), item.sequence, FlexRow::of_lane(problem, item, first_row),
         block);
  }

  /// What a masked block needs from memory.
  struct Fetched {
    int block;
    MaskRow::TwoWords shown;
    uint32_t seen;
  };

  PAGEWARP_DEVICE static Fetched fetch(const Problem& problem, const Sequence& sequence,
                                       const MaskRow& row, int block) {
    const unsigned first_of_warp = block * kKeys + flex::first_own_row();
    const uint32_t seen = problem.custom.seen_word(sequence.entry, first_of_warp / kWordBits);
    return {block, row.shown_words(own_key(block) / kWordBits), seen};
  }

  PAGEWARP_DEVICE void hide(Accumulator<kKeys>& scores, const Problem& problem,
                            const Sequence& sequence, const MaskRow& row, const Fetched& fetched) {
    const int key = own_key(fetched.block);
    const PerRow<OwnBits> visible =
        share(MaskRow::cut_to_intervals(fetched.shown, row, key, row, key + kWordBits));
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      PAGEWARP_UNROLL
      for (int c = 0; c < scores.kColumnsPerThread; ++c) {
        if (!visible.of[r].has(c)) scores(r, c) = -INFINITY;
      }
    }

    const auto rows_before = [&](int end) {
      return bits_of({0, lesser(end - fetched.block * kKeys, kKeys) - flex::first_own_row()});
    };
    const uint32_t alive = fetched.seen & rows_before(problem.custom.keys);
    dead_rows_ = problem.custom ? rows_before(sequence.keys) & ~alive : 0;
  }

  PAGEWARP_DEVICE void draw(const Problem& problem, uint64_t seed, const Sequence& sequence,
                            FlexRow row, int block) {
    const auto patch = [&](int i) {
      return Patch{sequence.entry, row.head, row.query,
                   static_cast<int>(own_key(block) / kPatchKeys) + i};
    };
    MaskRow::TwoWords made{};
#pragma unroll 1  // Four draws at once would spill.
    for (int word = kLaneWords - 1; word >= 0; --word) {
      made = {problem.dropout.kept(seed, patch(2 * word), patch(2 * word + 1)), made.first};
    }
    kept_ = share(made);
  }

  /// After the softmax has added the weights up.
  template <class Weights>
  PAGEWARP_DEVICE void drop(Weights& weights) const {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      PAGEWARP_UNROLL
      for (int c = 0; c < Accumulator<kKeys>::kColumnsPerThread; c += 2) {
        weights.pairs[c + r] &= kept_.of[r].pair_mask(c);
      }
    }
  }

  /// The block's values are the next that `values` will wait for.
  PAGEWARP_DEVICE void clear_dead_values(auto& values) const {
    const uint32_t dead = uniform(dead_rows_);
    if (dead == 0) [[likely]]
      return;
    const int stage = values.wait();
    values.put_back();
    flex::clear_rows(values[stage], dead);
  }

 private:
  /// The first of those whose bits this lane makes.
  PAGEWARP_DEVICE static unsigned own_key(int block) {
    return block * kKeys + (fresh_lane_index() & 1) * kLaneWords * kWordBits;
  }

  PAGEWARP_DEVICE static PerRow<OwnBits> share(MaskRow::TwoWords made) {
    return {OwnBits::gather<kLaneWords>(made, 0), OwnBits::gather<kLaneWords>(made, 1)};
  }

  PAGEWARP_DEVICE static void add_bias(Accumulator<kKeys>& scores, int r, flex::AlibiBias bias,
                                       int position) {
    const auto distance = static_cast<float>(position - fragment_column(0));
    PAGEWARP_UNROLL
    for (int c = 0; c < scores.kColumnsPerThread; ++c) {
      scores(r, c) = bias.added_to(scores(r, c), distance - static_cast<float>(c / 2 * 8 + c % 2));
    }
  }

  uint32_t dead_rows_ = 0;
  PerRow<OwnBits> kept_{};
};

}  // namespace pagewarp::gpu::fwd::general
