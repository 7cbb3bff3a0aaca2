// How validation reads index arrays that lie on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "runtime/launch.hpp"

namespace pagewarp {

/// Host copies of a GPU's arrays, which live as long as it does. Each copy waits for the stream.
class HostMirror {
 public:
  explicit HostMirror(const gpu::Launch& launch) : launch_(launch) {}

  /// Points `array`, unless it is absent, at a copy of itself.
  template <class T>
  void redirect(const T*& array, size_t entries) {
    if (array != nullptr) array = copy(array, entries, 1, entries);
  }

  void redirect(SequenceExtents& extents, size_t batch) {
    redirect(extents.offsets, batch + 1);
    redirect(extents.used, batch);
    redirect(extents.left_pad, batch);
  }

  /// For a table whose rows have `capacity` slots.
  void redirect(PageTable& table, size_t rows, int capacity) {
    redirect_rows(table.ids, table.row_stride, rows, table.page_size.quotient(capacity));
  }

  /// For contiguous rows that start `stride` entries apart. It may change the stride.
  template <class T>
  void redirect_rows(const T*& array, int64_t& stride, size_t rows, size_t columns) {
    if (array == nullptr || rows == 0) return;
    const auto step = static_cast<size_t>(stride);
    if (step <= columns) {  // Rows that touch or overlap are one run.
      redirect(array, (rows - 1) * step + columns);
    } else {
      array = copy(array, columns, rows, step);
      stride = static_cast<int64_t>(columns);
    }
  }

  /// A copy without gaps of rows that start `stride` entries apart.
  template <class T>
  const T* copy(const T* source, size_t columns, size_t rows, size_t stride) {
    std::vector<std::byte>& host = copies_.emplace_back(rows * columns * sizeof(T));
    if (!host.empty()) {
      gpu::copy_to_host(host.data(), source, columns * sizeof(T), rows, stride * sizeof(T),
                        launch_);
    }
    return reinterpret_cast<const T*>(host.data());
  }

 private:
  gpu::Launch launch_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace pagewarp
