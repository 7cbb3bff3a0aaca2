// Sparse attention's sources of tiles. All rows of an item share a list, so a key that they do not
// see is left out of the block: it is never read, and there is nothing to mask.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "attention/cpu/key_block.hpp"
#include "attention/problem/sparse_problem.hpp"

namespace pagewarp::cpu {

/// A list of blocks of the item's sequence, cut to the keys that its token sees.
class ListedBlocks {
 public:
  ListedBlocks(const Problem& problem, const WorkItem& item, const BlockLists& blocks, Slot query,
               Range visible)
      : problem_(problem),
        item_(item),
        blocks_(blocks),
        list_(blocks.lists.of(query, item.kv_head)),
        visible_(visible) {}

  int advance() {
    int keys = 0;
    while (keys < kBlockKeys) {
      if (!pending_.empty()) {
        positions_[keys++] = pending_.begin++;
      } else if (next_ < list_.size) {
        pending_ = blocks_.keys_of(list_.entries[next_++], visible_);
      } else {
        break;
      }
    }
    return keys;
  }

  void read(Operand operand, int key, float* row) const {
    read_sequence_key(problem_, item_, operand, positions_[key], row);
  }

  void mask(Tile /*logits*/) const {}

 private:
  const Problem& problem_;
  const WorkItem& item_;
  const BlockLists& blocks_;
  KeyList list_;
  Range visible_;
  int next_ = 0;
  Range pending_{};  ///< What is left of the latest entry.
  std::array<int, kBlockKeys> positions_{};
};

/// A list of slots in each of the latent caches.
class ListedSlots {
 public:
  ListedSlots(const SparseProblem& problem, Slot query) : problem_(problem), query_(query) {}

  int advance() {
    int keys = 0;
    for (; source_ < problem_.sources.size(); ++source_, next_ = 0) {
      const auto& [cache, lists] = problem_.sources[source_];
      for (const KeyList list = lists.of(query_, 0); next_ < list.size; ++next_) {
        if (keys == kBlockKeys) return keys;
        const int slot = list.entries[next_];
        if (cache.holds(slot)) keys_[keys++] = cache[slot];
      }
    }
    return keys;
  }

  void read(Operand operand, int key, float* row) const {
    const LatentKey& stored = keys_[key];
    const CacheFormat format = problem_.sources[0].cache.format;
    if (operand == Operand::keys) {
      const DType dtype = format == CacheFormat::plain ? problem_.rows.dtype : DType::bfloat16;
      read_row(row, stored.rotary, dtype, problem_.rows.k.width);
    } else if (format == CacheFormat::plain) {
      read_row(row, stored.latent, problem_.rows.dtype, kLatentDim);
    } else if (format == CacheFormat::ds_v3_2) {
      dequantise<V32Record>(stored, row, [&](int group) {
        return read_element(stored.scales, DType::float32, group);
      });
    } else {
      dequantise<V4Record>(stored, row, [&](int group) {
        const auto exponent = static_cast<uint8_t>(stored.scales[group]);
        return std::ldexp(1.F, exponent - V4Record::kExponentBias);
      });
      read_row(row + V4Record::kCodes, stored.rotary, DType::bfloat16, kRotaryDim);
    }
  }

  void mask(Tile /*logits*/) const {}

 private:
  template <class Record, class ScaleOf>
  static void dequantise(const LatentKey& stored, float* row, ScaleOf scale_of) {
    read_row(row, stored.latent, DType::float8_e4m3, Record::kCodes);
    for (int first = 0; first < Record::kCodes; first += Record::kGroup) {
      const float scale = scale_of(first / Record::kGroup);
#pragma omp simd
      for (int column = first; column < first + Record::kGroup; ++column) row[column] *= scale;
    }
  }

  const SparseProblem& problem_;
  Slot query_;
  size_t source_ = 0;
  int next_ = 0;  ///< In that source's list.
  std::array<LatentKey, kBlockKeys> keys_{};
};

}  // namespace pagewarp::cpu
