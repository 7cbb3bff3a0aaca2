#include "pagewarp/device/sequence_extents.hpp"

#include <array>
#include <climits>

#include "pagewarp/device/divisor.hpp"
#include "support.cuh"

namespace pagewarp::test::extents {

using Extents = HopperTest;

/// SequenceExtents with its arrays on the host. An empty one is absent.
struct Batch {
  int size;
  int capacity;
  Packing packing = Packing::separate;
  std::vector<int32_t> offsets = {};
  std::vector<int32_t> used = {};
  std::vector<int32_t> left_pad = {};
};

constexpr int kScratchTile = 64;

__global__ void describe(SequenceExtents batch, Extent* extents, int64_t* scratch) {
  const int entry = threadIdx.x;
  extents[entry] = batch[entry];
  scratch[entry] = batch.scratch_offset(entry, kScratchTile);
  if (entry == 0) scratch[blockDim.x] = batch.scratch_rows(blockDim.x, kScratchTile);
}

/// Each entry's offset, length and reserved slots.
using Triples = std::vector<std::array<int, 3>>;
/// Each entry's first scratch row, and then the rows that the array needs.
using Rows = std::vector<int64_t>;

struct Description {
  Triples extents;
  Rows scratch;
};

Description on_device(const Batch& batch) {
  const DeviceArray offsets(batch.offsets), used(batch.used), left_pad(batch.left_pad);
  const DeviceArray<Extent> extents(batch.size);
  const DeviceArray<int64_t> scratch(batch.size + 1);
  run(describe, {.threads = batch.size},
      SequenceExtents{batch.capacity, batch.packing, offsets.data(), used.data(), left_pad.data()},
      extents.data(), scratch.data());

  Description description{.extents = {}, .scratch = scratch.to_host()};
  for (auto [offset, length, reserved] : extents.to_host()) {
    description.extents.push_back({offset, length, reserved});
  }
  return description;
}

TEST_F(Extents, FixedLength) {
  const auto got = on_device({.size = 2, .capacity = 100});
  EXPECT_EQ(got.extents, (Triples{{0, 100, 100}, {0, 100, 100}}));
  EXPECT_EQ(got.scratch, (Rows{0, 128, 256}));
}

TEST_F(Extents, PackedOffsets) {
  const auto got = on_device(
      {.size = 4, .capacity = 200, .packing = Packing::packed, .offsets = {0, 5, 5, 133, 190}});
  EXPECT_EQ(got.extents, (Triples{{0, 5, 5}, {5, 0, 0}, {5, 128, 128}, {133, 57, 57}}));
  EXPECT_EQ(got.scratch, (Rows{0, 64, 128, 320, 448}));
}

TEST_F(Extents, SeparateStorageTakesOnlyLengthsFromOffsets) {
  const auto got = on_device({.size = 3, .capacity = 50, .offsets = {0, 40, 40, 90}});
  EXPECT_EQ(got.extents, (Triples{{0, 40, 50}, {0, 0, 50}, {0, 50, 50}}));
}

TEST_F(Extents, UsedLengthOverridesOffsets) {
  Batch batch{.size = 2, .capacity = 30, .offsets = {0, 10, 30}, .used = {4, 20}};
  EXPECT_EQ(on_device(batch).extents, (Triples{{0, 4, 30}, {0, 20, 30}}));
  batch.packing = Packing::packed;
  EXPECT_EQ(on_device(batch).extents, (Triples{{0, 4, 10}, {10, 20, 20}}));
}

TEST_F(Extents, LeftPadCountsAsUsed) {
  Batch batch{.size = 3, .capacity = 60, .used = {10, 20, 7}, .left_pad = {0, 3, 7}};
  EXPECT_EQ(on_device(batch).extents, (Triples{{0, 10, 60}, {3, 17, 57}, {7, 0, 53}}));
  batch.packing = Packing::packed;
  batch.offsets = {0, 10, 40, 60};
  EXPECT_EQ(on_device(batch).extents, (Triples{{0, 10, 10}, {13, 17, 27}, {47, 0, 13}}));
}

TEST_F(Extents, GarbageLengthsStayWithinTheCapacity) {
  const auto got = on_device({.size = 4,
                              .capacity = 50,
                              .used = {INT_MIN, INT_MAX, 20, 20},
                              .left_pad = {5, 5, INT_MIN, INT_MAX}});
  EXPECT_EQ(got.extents, (Triples{{0, 0, 50}, {5, 45, 45}, {0, 20, 50}, {20, 0, 30}}));
}

TEST_F(Extents, GarbageOffsetsStayWithinTheCapacity) {
  Batch batch{.size = 4, .capacity = 100, .offsets = {INT_MIN, 30, 10, INT_MAX, INT_MIN}};
  EXPECT_EQ(on_device(batch).extents,
            (Triples{{0, 30, 100}, {0, 0, 100}, {0, 100, 100}, {0, 0, 100}}));
  batch.packing = Packing::packed;
  const auto got = on_device(batch);
  EXPECT_EQ(got.extents, (Triples{{0, 30, 30}, {30, 0, 0}, {10, 90, 90}, {100, 0, 0}}));
  EXPECT_EQ(got.scratch, (Rows{0, 64, 128, 256, 320}));
}

TEST_F(Extents, ScratchOffsetsPassTwoToThe32) {
  EXPECT_EQ(on_device({.size = 5, .capacity = 1 << 30}).scratch,
            (Rows{0, 0x4000'0000, 0x8000'0000, 0xC000'0000, 0x1'0000'0000, 0x1'4000'0000}));
}

/// Dividend, divisor, quotient and remainder.
using Division = std::array<int, 4>;

__global__ void divide(int* divisions) {
  int* division = divisions + 4 * threadIdx.x;
  const Divisor divisor(division[1]);
  division[2] = divisor.quotient(division[0]);
  division[3] = divisor.remainder(division[0]);
}

TEST_F(Extents, DivisorIsExactToTheEndsOfItsRange) {
  const std::vector<Division> expected{{0, 1, 0, 0},
                                       {INT_MAX, 1, INT_MAX, 0},
                                       {2, 3, 0, 2},
                                       {3, 3, 1, 0},
                                       {INT_MAX, 3, 715'827'882, 1},
                                       {INT_MAX, 7, 306'783'378, 1},
                                       {INT_MAX - 2, 7, 306'783'377, 6},
                                       {255, 16, 15, 15},
                                       {16'777'216, 24, 699'050, 16},
                                       {INT_MAX, 100, 21'474'836, 47},
                                       {INT_MAX, (1 << 30) + 1, 1, (1 << 30) - 2},
                                       {INT_MAX - 1, INT_MAX, 0, INT_MAX - 1},
                                       {INT_MAX, INT_MAX, 1, 0}};
  std::vector<Division> unanswered = expected;
  for (Division& division : unanswered) division[2] = division[3] = -1;
  const DeviceArray divisions(unanswered);
  run(divide, {.threads = static_cast<int>(expected.size())},
      reinterpret_cast<int*>(divisions.data()));
  EXPECT_EQ(divisions.to_host(), expected);
}

}  // namespace pagewarp::test::extents
