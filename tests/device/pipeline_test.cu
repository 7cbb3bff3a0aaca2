#include "pagewarp/device/pipeline.cuh"

#include "support.cuh"

namespace pagewarp::test::ring {

using Ring = HopperTest;

constexpr int kReaders = 3;
constexpr int kItems = 1200;
constexpr int kWords = kItems * kWarpThreads;

template <int kStages>
struct Shared {
  Pipeline<kStages> pipeline;
  int words[kStages][kWarpThreads];
};

/// The warps take turns at being slow, so the ring runs empty at times and full at others.
PAGEWARP_DEVICE void dawdle(int warp, int item) {
  if (item / 50 % (kReaders + 1) == warp) __nanosleep(2000);
}

/// The last warp writes the integers in order. Each reader takes `kHeld` stages at a time, and
/// records and releases the newest first.
template <int kStages, int kHeld>
__global__ void count_through_ring(int* records) {
  static_assert(kHeld <= kStages && kItems % kHeld == 0);
  auto& shared = poisoned_shared_memory<Shared<kStages>>();
  if (threadIdx.x == 0) shared.pipeline.init(1, kReaders);
  __syncthreads();

  const int warp = warp_index();
  if (warp == kReaders) {
    PipelineWriter writer(shared.pipeline);
    for (int item = 0; item < kItems; ++item) {
      const auto [stage, full] = writer.acquire();
      dawdle(warp, item);
      shared.words[stage][lane_index()] = item * kWarpThreads + lane_index();
      full.arrive_as_warp();
    }
    return;
  }

  PipelineReader reader(shared.pipeline);
  int* record = records + warp * kWords + lane_index();
  for (int item = 0; item < kItems; item += kHeld) {
    int stages[kHeld];
    for (int i = 0; i < kHeld; ++i) stages[i] = reader.wait();
    for (int i = kHeld - 1; i >= 0; --i) {
      dawdle(warp, item);
      record[(item + i) * kWarpThreads] = shared.words[stages[i]][lane_index()];
      reader.release(stages[i]);
    }
  }
}

template <int kStages, int kHeld = 1>
testing::AssertionResult every_reader_sees_every_item() {
  const DeviceArray<int> records(kReaders * kWords);
  run(count_through_ring<kStages, kHeld>,
      {.threads = (kReaders + 1) * kWarpThreads, .shared_bytes = sizeof(Shared<kStages>)},
      records.data());
  const std::vector<int> got = records.to_host();
  for (int i = 0; i < kReaders * kWords; ++i) {
    if (got[i] == i % kWords) continue;
    return testing::AssertionFailure()
           << "reader " << i / kWords << " saw " << got[i] << ", not " << i % kWords;
  }
  return testing::AssertionSuccess();
}

__global__ void compare_skips(int* mismatches) {
  RingPosition<5> stepped;
  RingPosition<5> skipped;
  *mismatches = 0;
  for (int stages = 0; stages < 40; ++stages) {
    for (int i = 0; i < stages; ++i) stepped.advance();
    skipped.advance(stages);
    *mismatches += stepped.stage != skipped.stage || stepped.parity != skipped.parity;
  }
}

TEST_F(Ring, SkipsToWhereSingleStepsLead) {
  const DeviceArray<int> mismatches(1);
  run(compare_skips, {.threads = 1}, mismatches.data());
  EXPECT_EQ(mismatches.to_host()[0], 0);
}

TEST_F(Ring, WrapsManyLaps) {
  EXPECT_TRUE(every_reader_sees_every_item<1>());
  EXPECT_TRUE(every_reader_sees_every_item<2>());
  EXPECT_TRUE(every_reader_sees_every_item<5>());
}

TEST_F(Ring, ReadersHoldSeveralStagesAndReleaseOutOfOrder) {
  EXPECT_TRUE((every_reader_sees_every_item<2, 2>()));
  EXPECT_TRUE((every_reader_sees_every_item<4, 3>()));
}

}  // namespace pagewarp::test::ring
