// Matrices in shared memory, in the swizzled form that TMA writes and wgmma reads.
#pragma once

#include <cstdint>

#include "pagewarp/device/portable.hpp"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/major.hpp"

namespace pagewarp {

/// `kLines` lines of `kWidth` contiguous elements: the rows of a row-major matrix, or the columns
/// of a column-major one. The width is cut into panels of one swizzle span, stored one after the
/// other. In a panel, the 16-byte chunks of each line are permuted so that eight lines share no
/// bank.
template <class T, int kLines, int kWidth>
struct SwizzledLayout {
  using Element = T;                                     ///< Of 1, 2 or 4 bytes.
  static constexpr int kLineBytes = kWidth * sizeof(T);  ///< Across all panels.
  static_assert(kLines % 8 == 0 && kLineBytes % 32 == 0,
                "a tile needs a multiple of 8 lines, each a multiple of 32 bytes");

  /// The widest span that divides a line.
  static constexpr int kSpanBytes = kLineBytes % 128 == 0 ? 128 : kLineBytes % 64 == 0 ? 64 : 32;
  static constexpr int kPanelWidth = kSpanBytes / sizeof(T);  ///< In elements.
  static constexpr int kPanels = kWidth / kPanelWidth;        ///< Side by side in a line.
  static constexpr int kPanelBytes = kLines * kSpanBytes;     ///< Of all lines in one panel.
  static constexpr int kBytes = kPanels * kPanelBytes;        ///< Of the whole.
  /// The pattern repeats every eight lines, and is anchored to the address.
  static constexpr int kPeriodBytes = 8 * kSpanBytes;

  /// The byte offset of an element.
  PAGEWARP_HOST_DEVICE static constexpr uint32_t offset(uint32_t line, uint32_t element) {
    const uint32_t flip = line * kSpanBytes / 128 % (kSpanBytes / 16) * 16;
    const uint32_t in_line = element % kPanelWidth * uint32_t{sizeof(T)};
    return element / kPanelWidth * kPanelBytes + line * kSpanBytes + (in_line ^ flip);
  }

  /// The offset `elements` further along a line than `first`. The swizzle is an exclusive or, so a
  /// step within a panel is one too, if the two positions have no bit in common.
  PAGEWARP_HOST_DEVICE static constexpr uint32_t offset_after(uint32_t first, uint32_t elements) {
    return (first ^ offset(0, elements % kPanelWidth)) + elements / kPanelWidth * kPanelBytes;
  }
};

/// A matrix within a tile. All but its address is in the type.
template <class Layout_, int kRows_, int kColumns_, Major kMajor_>
struct TileView {
  using Layout = Layout_;                     ///< Of the whole tile.
  using Element = typename Layout::Element;   ///< The layout's.
  static constexpr int kRows = kRows_;        ///< Of this view.
  static constexpr int kColumns = kColumns_;  ///< Of this view.
  static constexpr Major kMajor = kMajor_;    ///< Whether the layout's lines are rows.

  uint32_t address;  ///< Of the first element, in shared memory.

  /// The bytes from `address` to an element.
  PAGEWARP_HOST_DEVICE static constexpr uint32_t offset(int row, int column) {
    return kMajor == Major::row ? Layout::offset(row, column) : Layout::offset(column, row);
  }

  /// An element, for ordinary loads and stores.
  PAGEWARP_DEVICE Element& operator()(int row, int column) const {
    return ptx::shared_at<Element>(address + offset(row, column));
  }

  /// `kCount` rows from `first`: a multiple of 8 if row-major, else of the panel's width.
  template <int kCount>
  PAGEWARP_DEVICE TileView<Layout, kCount, kColumns, kMajor> rows(int first) const {
    return {address + offset(first, 0)};
  }
};

/// The same memory, read with rows and columns exchanged.
template <class Layout, int kRows, int kColumns, Major kMajor>
PAGEWARP_DEVICE auto transposed(TileView<Layout, kRows, kColumns, kMajor> view) {
  constexpr Major kOther = kMajor == Major::row ? Major::column : Major::row;
  return TileView<Layout, kColumns, kRows, kOther>{view.address};
}

/// Storage for `kStages` matrices. Declare it in shared memory; `tile[stage]` views one of them.
template <class T, int kRows, int kColumns, int kStages_ = 1, Major kMajor = Major::row>
class alignas(1024) SharedTile {
 public:
  /// Of one stage.
  using Layout = std::conditional_t<kMajor == Major::row, SwizzledLayout<T, kRows, kColumns>,
                                    SwizzledLayout<T, kColumns, kRows>>;
  using View = TileView<Layout, kRows, kColumns, kMajor>;  ///< All of one stage.
  static constexpr int kStages = kStages_;                 ///< The matrices that it holds.

  /// The matrix of a stage.
  PAGEWARP_DEVICE View operator[](int stage) const {
    return {ptx::shared_address(bytes_) + stage * Layout::kBytes};
  }

 private:
  unsigned char bytes_[kStages * Layout::kBytes];
};

/// Between ordinary stores or `cp.async` to a tile and a product or TMA store that reads it.
PAGEWARP_DEVICE void fence_tile_writes() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace pagewarp
