// The ways in which a listed group can break a rule. The GPU skips such a group, and validation
// names it.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "group_list.hpp"

namespace pagewarp::test {

inline constexpr int kSpoiledGroup = 1;

inline ListCase case_to_spoil() {
  return {.sizes = {{20, 32, 40}, {9, 48, 24}, {33, 16, 8}},
          .bias = DType::float32,
          .activation = Activation::swiglu};
}

struct Spoiler {
  const char* message;  ///< How the refusal starts.
  void (*spoil)(GroupList&);
};

inline const auto kSpoilers = std::to_array<Spoiler>({
    {"sizes[1, 0] is -1; expected 0 to 1073741824", [](GroupList& list) { list.size(1, 0) = -1; }},
    {"sizes[1, 1] is 2147483647; expected 0 to",
     [](GroupList& list) { list.size(1, 1) = std::numeric_limits<int32_t>::max(); }},
    {"sizes[1, 2] is -2147483648; expected 0 to",
     [](GroupList& list) { list.size(1, 2) = std::numeric_limits<int32_t>::min(); }},
    {"sizes[1, 1] is 40; expected a multiple of 16", [](GroupList& list) { list.size(1, 1) = 40; }},
    {"a.addresses[1] is 0; expected a multiple of 16 other than 0",
     [](GroupList& list) { list.address(GroupList::kA, 1) = 0; }},
    {"b.addresses[1] is 0x", [](GroupList& list) { list.address(GroupList::kB, 1) += 8; }},
    {"out.addresses[1] is 0x", [](GroupList& list) { list.address(GroupList::kOut, 1) += 2; }},
    {"a.strides[1] is 28; expected a multiple of 8 that is at least 24",
     [](GroupList& list) { list.stride(GroupList::kA, 1) = 28; }},
    {"b.strides[1] is -32; expected", [](GroupList& list) { list.stride(GroupList::kB, 1) = -32; }},
    {"out.strides[1] is 4611686018427387904; expected",
     [](GroupList& list) { list.stride(GroupList::kOut, 1) = int64_t{1} << 62; }},
    {"bias[1] is 0x", [](GroupList& list) { list.address(GroupList::kBias, 1) += 2; }},
});

}  // namespace pagewarp::test
