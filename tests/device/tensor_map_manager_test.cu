#include "pagewarp/device/tensor_map_manager.cuh"

#include <numeric>

#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tensor_map.cuh"
#include "pagewarp/device/tile.cuh"
#include "support.cuh"

namespace pagewarp::test::manager {

using MapManager = HopperTest;

constexpr int kRows = 16;
constexpr int kColumns = 64;
constexpr int kTileElements = kRows * kColumns;
constexpr int kVersions = 500;
constexpr int kPoolElements = 1 << 15;
constexpr int kWarps = 6;
constexpr int kSource = 0;
constexpr int kTarget = 1;

/// A matrix in the pool. Each differs from the one before in all but its stride, which is kept for
/// two versions, so that a version must start as a copy of the last.
struct Window {
  int offset;
  int rows;
  int columns;
  int stride;
  int box_rows;

  PAGEWARP_HOST_DEVICE static Window of(int manager, int version) {
    const int n = manager * kVersions + version;
    return {n * 37 % 2000 * 8, 1 + n % kRows, 1 + n * 11 % kColumns, kColumns + n / 2 % 7 * 8,
            n % 3 == 0 ? kRows / 2 : kRows};
  }
};

template <int kSlots>
struct Shared {
  SharedTile<uint16_t, kRows, kColumns, kSlots> tiles[kWarps];
  TensorMaps<2> staging[kWarps];
  Barrier landed[kWarps][kSlots];
};

template <MapEditing kEditing, int kSlots>
PAGEWARP_DEVICE auto make_manager(TensorMaps<2>* slots, TensorMaps<2>& staging) {
  if constexpr (kEditing == MapEditing::staged) {
    return TensorMapManager<kEditing, 2, kSlots>(slots, staging);
  } else {
    return TensorMapManager<kEditing, 2, kSlots>(slots);
  }
}

/// Each warp with a bit in `warps` copies its windows into whole tiles of `out`. It makes a version
/// while the loads of the `kSlots - 1` before it are in flight.
template <MapEditing kEditing, int kSlots>
__global__ void copy_windows(const __grid_constant__ CUtensorMap model, unsigned warps,
                             TensorMaps<2>* slots, const uint16_t* pool, uint16_t* out) {
  auto& shared = poisoned_shared_memory<Shared<kSlots>>();
  const int warp = warp_index();
  if ((warps >> warp & 1) == 0) return;
  const int index = blockIdx.x * __popc(warps) + __popc(warps & ((1 << warp) - 1));
  if (lane_index() < kSlots) shared.landed[warp][lane_index()].init(1);
  fence_barrier_init();

  auto manager = make_manager<kEditing, kSlots>(slots + index * kSlots, shared.staging[warp]);
  manager.init(kSource, model);
  manager.init(kTarget, model);
  for (int version = 0; version < kVersions + kSlots; ++version) {
    const int slot = version % kSlots;
    const uint32_t tile = shared.tiles[warp][slot].address;
    Barrier& landed = shared.landed[warp][slot];
    if (version >= kSlots) {
      landed.wait((version / kSlots - 1) % 2);
      if (lane_index() == 0) {
        ptx::tma_store(&slots[index * kSlots + slot].maps[kTarget], {0, 0}, tile,
                       ptx::L2Policy::normal());
        cuda::ptx::cp_async_bulk_commit_group();
        cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
      }
      __syncwarp();
    }
    if (version >= kVersions) continue;

    const Window window = Window::of(index, version);
    manager.begin();
    if (lane_index() == 3) {
      const auto source = manager[kSource];
      source.set_address(pool + window.offset);
      source.template set_extent<0>(window.columns);
      source.template set_extent<1>(window.rows);
      source.template set_box<1>(window.box_rows);
      if (version % 2 == 0) source.template set_stride<1>(window.stride * sizeof(uint16_t));
    } else if (lane_index() == 20) {
      manager[kTarget].set_address(out + (index * kVersions + version) * kTileElements);
    }
    const CUtensorMap* maps = manager.publish();
    if (lane_index() == 0) {
      landed.arrive_expecting(kTileElements * sizeof(uint16_t));
      for (int row = 0; row < kRows; row += window.box_rows) {
        ptx::tma_load(tile + row * kColumns * sizeof(uint16_t), maps + kSource, {0, row},
                      ptx::shared_address(&landed), ptx::L2Policy::normal());
      }
    }
    __syncwarp();
  }
}

template <MapEditing kEditing, int kSlots>
testing::AssertionResult copies_every_window(unsigned warps, int ctas = 1) {
  const int managers = ctas * __builtin_popcount(warps);
  std::vector<uint16_t> values(kPoolElements);
  std::iota(values.begin(), values.end(), 1);
  const DeviceArray<uint16_t> pool(values);
  const DeviceArray<uint16_t> out(size_t{1} * managers * kVersions * kTileElements);
  const DeviceArray<TensorMaps<2>> slots(managers * kSlots);
  const CUtensorMap model = encode_tensor_map<SwizzledLayout<uint16_t, kRows, kColumns>>(
      pool.data(), {kColumns, kRows}, {kColumns * sizeof(uint16_t)}, kRows);
  run(copy_windows<kEditing, kSlots>,
      {.ctas = ctas, .threads = kWarps * kWarpThreads, .shared_bytes = sizeof(Shared<kSlots>)},
      model, warps, slots.data(), pool.data(), out.data());

  const std::vector<uint16_t> got = out.to_host();
  const uint16_t* next = got.data();
  for (int n = 0; n < managers * kVersions; ++n) {
    const Window window = Window::of(n / kVersions, n % kVersions);
    for (int i = 0; i < kTileElements; ++i, ++next) {
      const int row = i / kColumns;
      const int column = i % kColumns;
      const bool inside = row < window.rows && column < window.columns;
      const int expected = inside ? 1 + window.offset + row * window.stride + column : 0;
      if (*next == expected) continue;
      return testing::AssertionFailure() << "version " << n << " has " << *next << " at (" << row
                                         << ", " << column << "), not " << expected;
    }
  }
  return testing::AssertionSuccess();
}

TEST_F(MapManager, StagedInSharedMemory) {
  EXPECT_TRUE((copies_every_window<MapEditing::staged, 1>(0b1)));
}

TEST_F(MapManager, InPlaceInGlobalMemory) {
  EXPECT_TRUE((copies_every_window<MapEditing::in_place, 1>(0b1)));
}

TEST_F(MapManager, UpdatesWhileCopiesAreInFlight) {
  EXPECT_TRUE((copies_every_window<MapEditing::staged, 4>(0b100000)));
  EXPECT_TRUE((copies_every_window<MapEditing::in_place, 4>(0b100000)));
}

TEST_F(MapManager, TwoWarpsOfEachCtaAtOnce) {
  EXPECT_TRUE((copies_every_window<MapEditing::staged, 4>(0b010010, 2)));
  EXPECT_TRUE((copies_every_window<MapEditing::in_place, 4>(0b010010, 2)));
}

}  // namespace pagewarp::test::manager
