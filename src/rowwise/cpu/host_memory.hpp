// Strips in the host's memory.
#pragma once

#include <cstring>

#include "rowwise/problem/strip.hpp"
#include "runtime/cpu/elements.hpp"

namespace pagewarp::cpu {

/// The `Memory` of strip.hpp.
struct HostMemory {
  template <int N>
  static Floats<N> read(const char* source, DType dtype) {
    Floats<N> floats{};
    read_row(floats.at, source, dtype, N);
    return floats;
  }

  static void write(char* target, DType dtype, const Strip& strip) {
    write_row(target, strip.at, dtype, kStripColumns);
  }

  static void write_first(char* target, DType dtype, const Strip& strip, int columns) {
    write_row(target, strip.at, dtype, columns);
  }

  static void write_fp8(char* target, const Strip& strip) {
    for (const float x : strip.at) *target++ = static_cast<char>(Float8::narrow(x));
  }

  static void copy(char* target, const char* source, DType dtype) {
    std::memmove(target, source, column_offset(kStripColumns, dtype));
  }
};

}  // namespace pagewarp::cpu
