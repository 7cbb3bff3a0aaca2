// Cuts a caller's workspace into arrays, or, given none, measures how large it has to be.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pagewarp {

class WorkspaceCutter {
 public:
  explicit WorkspaceCutter(void* workspace)
      : start_(static_cast<char*>(workspace)),
        skipped_(-reinterpret_cast<uintptr_t>(workspace) % kAlignment) {}

  /// `array` becomes null if there is no workspace, or `count` is 0.
  template <class T>
  void take(T*& array, size_t count) {
    const size_t offset = skipped_ + taken_;
    taken_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    array = start_ == nullptr || count == 0 ? nullptr : reinterpret_cast<T*>(start_ + offset);
  }

  /// Enough for the arrays so far, wherever the workspace begins.
  size_t bytes() const { return taken_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 128;

  char* start_;
  size_t skipped_;
  size_t taken_ = 0;
};

}  // namespace pagewarp
