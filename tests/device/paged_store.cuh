// The tensor that the two loaders' tests read, and the shared memory that they must leave behind.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "support.cuh"

namespace pagewarp::test {

inline constexpr int kNoTable = 0;
/// Tokens that a sequence has room for.
inline constexpr int kCapacity = 768;

enum class Strides { token_major, head_major, zero_for_heads, zero_for_pages, zero_for_tokens };

/// A table entry that names no page of the pool, although its tokens are live.
struct BadEntry {
  int index;
  int32_t id;
};

/// A store, and where in it a tile begins.
struct Source {
  int page_size = kNoTable;
  int width = 128;
  Strides strides = Strides::token_major;
  int token = 0;
  int column = 0;
  Range live = {0, kCapacity};
  std::optional<BadEntry> bad_entry = {};
};

/// Only the live tokens of one head of one sequence hold numbers. All else is poison: other heads,
/// other sequences, a gap after each row, and a page on either side of the pool. Table entries
/// without a live token are -1.
class PagedStore {
 public:
  /// Twice what the sequence needs.
  static int pool_pages(int page_size) { return 2 * ceil_div(kCapacity, page_size); }

  explicit PagedStore(const Source& source)
      : source_(source), tensor_(shape()), ids_(table_entries()), pool_(pool_contents()) {
    tensor_.data = reinterpret_cast<char*>(pool_.data()) + tensor_.page_stride;
  }

  const PagedTensor& tensor() const { return tensor_; }

  PageTable table() const {
    if (!paged()) return {};
    return {
        .ids = ids_.data(), .row_stride = kTableStride, .page_size = Divisor(source_.page_size)};
  }

  TileOrigin origin() const {
    return {kSequence, source_.token, kHead, source_.column, source_.live};
  }

  /// Where the tile's row lies on the device, or null if it is to be zeros.
  const char* row_address(int row) const {
    const int token = source_.token + row;
    return readable(token) ? tensor_.data + byte_offset(token) : nullptr;
  }

  uint16_t expected(int row, int column) const {
    const int token = source_.token + row;
    column += source_.column;
    return readable(token) && column < source_.width ? value(token, column) : 0;
  }

 private:
  static constexpr int kSequences = 3;
  static constexpr int kSequence = 1;
  static constexpr int kHeads = 2;
  static constexpr int kHead = 1;
  /// Odd, so that a row of the table is aligned to no more than an entry.
  static constexpr int kTableStride = kCapacity + 1;

  bool paged() const { return source_.page_size != kNoTable; }

  bool readable(int token) const {
    const auto& bad = source_.bad_entry;
    return source_.live.contains(token) && !(bad && token / source_.page_size == bad->index);
  }

  /// Neither zero nor poison.
  uint16_t value(int token, int column) const {
    if (source_.strides == Strides::zero_for_tokens) token = 0;
    return 1 + (token * 257 + column) % 65521;
  }

  /// Every other page, from the pool's last downwards.
  int page_id(int index) const { return tensor_.pages - 1 - 2 * index; }

  int64_t byte_offset(int token) const {
    const int page = paged() ? page_id(token / source_.page_size) : kSequence;
    return page * tensor_.page_stride + token % tensor_.page_size * tensor_.token_stride +
           kHead * tensor_.head_stride;
  }

  PagedTensor shape() const {
    const int tokens = paged() ? source_.page_size : kCapacity;
    const int64_t row_bytes = source_.width * sizeof(uint16_t) + 16;
    const bool head_major = source_.strides == Strides::head_major;
    PagedTensor tensor{.pages = paged() ? pool_pages(tokens) : kSequences,
                       .page_size = tokens,
                       .heads = kHeads,
                       .width = source_.width,
                       .page_stride = tokens * kHeads * row_bytes,
                       .token_stride = head_major ? row_bytes : kHeads * row_bytes,
                       .head_stride = head_major ? tokens * row_bytes : row_bytes};
    if (source_.strides == Strides::zero_for_heads) tensor.head_stride = 0;
    if (source_.strides == Strides::zero_for_pages) tensor.page_stride = 0;
    if (source_.strides == Strides::zero_for_tokens) tensor.token_stride = 0;
    return tensor;
  }

  std::vector<int32_t> table_entries() const {
    std::vector<int32_t> ids(kSequences * kTableStride, -1);
    if (!paged()) return ids;
    int32_t* row = &ids[kSequence * kTableStride];
    for (int token = source_.live.begin; token < source_.live.end; ++token) {
      row[token / source_.page_size] = page_id(token / source_.page_size);
    }
    if (source_.bad_entry) row[source_.bad_entry->index] = source_.bad_entry->id;
    return ids;
  }

  std::vector<uint16_t> pool_contents() const {
    const size_t page_elements = size_t(tensor_.page_size) * kHeads * (source_.width + 8);
    std::vector<uint16_t> pool((tensor_.pages + 2) * page_elements, kPoison);
    for (int token = source_.live.begin; token < source_.live.end; ++token) {
      uint16_t* row = &pool[(tensor_.page_stride + byte_offset(token)) / sizeof(uint16_t)];
      for (int column = 0; column < source_.width; ++column) row[column] = value(token, column);
    }
    return pool;
  }

  Source source_;
  PagedTensor tensor_;
  DeviceArray<int32_t> ids_;
  DeviceArray<uint16_t> pool_;
};

/// A load fills the middle stage of three, so that a stray write shows in one of the others.
template <int kRows, int kColumns, int kSwizzleBytes>
struct Destination {
  using Tile = SharedTile<uint16_t, kRows, kColumns, 3>;
  using View = typename Tile::View;
  static constexpr int kStageElements = kRows * kColumns;
  static constexpr int kElements = Tile::kStages * kStageElements;

  Tile tile;
  Barrier full;

  PAGEWARP_DEVICE View view() const { return tile[1]; }

  /// Copies all stages as they lie.
  PAGEWARP_DEVICE void dump(uint16_t* image) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < kElements; i += blockDim.x) {
      image[i] = reinterpret_cast<const uint16_t*>(&tile)[i];
    }
  }

  /// Compares a dump with the PTX ISA's statement of the swizzle, rather than with tile.cuh's: the
  /// address bits from 7 up are added, without carry, to those from 4 up.
  static testing::AssertionResult holds(const uint16_t* image, const PagedStore& store) {
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        const int panel = 2 * column / kSwizzleBytes;
        const int plain =
            2 * kStageElements + (panel * kRows + row) * kSwizzleBytes + 2 * column % kSwizzleBytes;
        const int swizzled = plain ^ (plain >> 7 & (kSwizzleBytes / 16 - 1)) << 4;
        if (image[swizzled / 2] == store.expected(row, column)) continue;
        return testing::AssertionFailure()
               << "row " << row << ", column " << column << " is " << image[swizzled / 2]
               << ", not " << store.expected(row, column);
      }
    }
    for (int i = 0; i < kStageElements; ++i) {
      if (image[i] == kPoison && image[2 * kStageElements + i] == kPoison) continue;
      return testing::AssertionFailure() << "element " << i << " of another stage was written";
    }
    return testing::AssertionSuccess();
  }
};

}  // namespace pagewarp::test
