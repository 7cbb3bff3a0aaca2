// Scratch memory that the caller lends to a call.
#pragma once

#include <cstddef>

namespace pagewarp {

/// Scratch memory on the device of the call: 16-byte aligned, with any contents.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

}  // namespace pagewarp
