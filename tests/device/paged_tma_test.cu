#include "pagewarp/device/paged_tma.cuh"

#include <climits>
#include <string>

#include "paged_store.cuh"

namespace pagewarp::test::tma {

using PagedTmaLoad = HopperTest;

// Boxes of 8, 16 and 24 rows all divide 48.
using Swizzle128 = Destination<48, 128, 128>;
using Swizzle64 = Destination<48, 96, 64>;
using Swizzle32 = Destination<48, 48, 32>;
using Tall = Destination<256, 64, 128>;

enum class Descriptor { parameter, global, replaced_on_device };

/// How a tile is loaded.
struct Method {
  int box_rows = 16;
  Descriptor descriptor = Descriptor::parameter;
  int ctas = 1;
  uint16_t ranks = 0;

  PAGEWARP_HOST_DEVICE bool delivers_to(int rank) const {
    return ranks == 0 || (ranks >> rank & 1);
  }
};

struct Params {
  PagedTensorMap map;
  PagedTensorMap* global_map;
  const char* data;  ///< The address that a replacement writes into `global_map`.
  PageTable table;
  TileOrigin origin;
  Method method;
  uint16_t* images;  ///< One for each CTA.
};

/// The whole warp calls it.
PAGEWARP_DEVICE const PagedTensorMap& prepare_map(const Params& params) {
  namespace isa = cuda::ptx;
  if (params.method.descriptor == Descriptor::parameter) return params.map;

  PagedTensorMap& map = *params.global_map;
  const auto prepare = [&](CUtensorMap* descriptor) {
    if (params.method.descriptor == Descriptor::replaced_on_device && lane_index() == 0) {
      isa::tensormap_replace_global_address(isa::space_global, descriptor, params.data);
      isa::fence_proxy_tensormap_generic(isa::sem_release, isa::scope_gpu);
    }
    __syncwarp();
    // Also after a copy from the host: an earlier descriptor at this address may still be cached.
    isa::fence_proxy_tensormap_generic(isa::sem_acquire, isa::scope_sys, descriptor,
                                       isa::n32_t<sizeof(CUtensorMap)>{});
  };
  prepare(&map.plain);
  prepare(&map.clipping);
  return map;
}

template <class Shared>
__global__ void load_tile(const __grid_constant__ Params params) {
  using Loader = PagedTmaLoader<typename Shared::View>;
  auto& shared = poisoned_shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.full.init(Loader::kArrivals);
    fence_barrier_init();
  }
  sync_cluster();

  if (params.method.delivers_to(cluster_rank())) {
    const Loader loader(prepare_map(params), params.table, Multicast{params.method.ranks});
    loader.load(shared.view(), loader.look_up(params.origin), shared.full);
    shared.full.wait(0);
  }
  // Every copy has landed before a CTA outside the mask looks at its tile, and before any exits.
  sync_cluster();
  shared.dump(params.images + cluster_rank() * Shared::kElements);
}

template <class Shared>
testing::AssertionResult untouched(const uint16_t* image) {
  for (int i = 0; i < Shared::kElements; ++i) {
    if (image[i] != kPoison)
      return testing::AssertionFailure() << "element " << i << " was written";
  }
  return testing::AssertionSuccess();
}

template <class Shared = Swizzle128>
testing::AssertionResult loads(const Source& source, const Method& method = {}) {
  const PagedStore store(source);
  Source nothing_live = source;
  nothing_live.live = {0, 0};
  const PagedStore decoy(nothing_live);
  const PagedStore& encoded = method.descriptor == Descriptor::replaced_on_device ? decoy : store;

  const auto map =
      encode_paged_tensor_map<typename Shared::View>(encoded.tensor(), method.box_rows);
  const DeviceArray global_map(std::vector{map});
  const DeviceArray<uint16_t> images(method.ctas * Shared::kElements);
  run(load_tile<Shared>, {.ctas = method.ctas, .shared_bytes = sizeof(Shared)},
      Params{map, global_map.data(), store.tensor().data, store.table(), store.origin(), method,
             images.data()});

  const std::vector<uint16_t> dumps = images.to_host();
  for (int rank = 0; rank < method.ctas; ++rank) {
    const uint16_t* image = &dumps[rank * Shared::kElements];
    auto result = method.delivers_to(rank) ? Shared::holds(image, store) : untouched<Shared>(image);
    if (result) continue;
    return result << " (rank " << rank << ", page size " << source.page_size << ", box of "
                  << method.box_rows << " rows, live from " << source.live.begin << " to "
                  << source.live.end << ")";
  }
  return testing::AssertionSuccess();
}

struct Paging {
  int page_size;
  int box_rows;
};

constexpr Paging kPagings[]{{kNoTable, 48}, {kNoTable, 16}, {8, 8},   {16, 16},
                            {24, 24},       {24, 8},        {256, 16}};

TEST_F(PagedTmaLoad, WithoutATableFromAnyFirstToken) {
  for (int token : {0, 1, 37, kCapacity - 48}) {
    EXPECT_TRUE(loads({.token = token}, {.box_rows = 48})) << "token " << token;
  }
}

TEST_F(PagedTmaLoad, EveryPagingAndSwizzle) {
  for (auto [page_size, box_rows] : kPagings) {
    // The tile from 240 crosses a page of 256, and the last one ends with the last page.
    for (int token : {0, 240, kCapacity - 48}) {
      SCOPED_TRACE(token);
      EXPECT_TRUE(loads<Swizzle128>({.page_size = page_size, .token = token}, {box_rows}));
      EXPECT_TRUE(loads<Swizzle64>({.page_size = page_size, .token = token}, {box_rows}));
      EXPECT_TRUE(loads<Swizzle32>({.page_size = page_size, .token = token}, {box_rows}));
    }
  }
}

TEST_F(PagedTmaLoad, FewestAndMostBoxes) {
  EXPECT_TRUE(loads<Tall>({.page_size = 256, .token = 256, .live = {0, 501}}, {.box_rows = 256}));
  EXPECT_TRUE(loads<Tall>({.page_size = 8, .token = 256, .live = {259, 509}}, {.box_rows = 8}));
}

TEST_F(PagedTmaLoad, BoxesShorterThanTheSwizzlePeriod) {
  EXPECT_TRUE(loads<Swizzle128>({.page_size = 2, .live = {3, 45}}, {.box_rows = 2}));
  EXPECT_TRUE(loads<Swizzle64>({.page_size = 2, .live = {3, 45}}, {.box_rows = 2}));
  EXPECT_TRUE(loads<Swizzle32>({.page_size = 4, .live = {3, 45}}, {.box_rows = 4}));
}

TEST_F(PagedTmaLoad, ColumnOriginAndColumnsPastTheWidth) {
  EXPECT_TRUE(loads({.page_size = 16, .width = 256, .column = 72}));
  EXPECT_TRUE(loads({.page_size = 16, .width = 256, .column = 200}));
  for (int width : {8, 40, 72}) {
    SCOPED_TRACE(width);
    EXPECT_TRUE(loads<Swizzle128>({.page_size = 16, .width = width}));
    EXPECT_TRUE(loads<Swizzle64>({.page_size = 16, .width = width}));
    EXPECT_TRUE(loads<Swizzle32>({.page_size = 16, .width = width}));
  }
}

TEST_F(PagedTmaLoad, DeadTailIsZeros) {
  for (auto [page_size, box_rows] : kPagings) {
    for (int rows : {1, 15, 16, 17, 47}) {
      EXPECT_TRUE(
          loads({.page_size = page_size, .token = 240, .live = {0, 240 + rows}}, {box_rows}));
    }
  }
}

// Without a page stride the tokens open the allocation, so a clipped box starts before it.
TEST_F(PagedTmaLoad, DeadTailInTheFirstBoxOfAnAllocation) {
  EXPECT_TRUE(loads({.strides = Strides::zero_for_pages, .live = {0, 1}}, {.box_rows = 48}));
}

TEST_F(PagedTmaLoad, DeadFrontIsZeros) {
  for (auto [page_size, box_rows] : kPagings) {
    for (int rows : {1, 15, 16, 17, 47}) {
      EXPECT_TRUE(
          loads({.page_size = page_size, .token = 240, .live = {240 + rows, 300}}, {box_rows}));
    }
  }
}

TEST_F(PagedTmaLoad, WhollyDeadBoxesAreZeros) {
  EXPECT_TRUE(loads({.page_size = 8, .live = {13, 27}}, {.box_rows = 8}));
  for (Range live : {Range{0, 0}, Range{53, 53}, Range{0, 48}, Range{96, 200}}) {
    EXPECT_TRUE(loads({.page_size = 16, .token = 48, .live = live}));
    EXPECT_TRUE(loads({.token = 48, .live = live}));
  }
}

TEST_F(PagedTmaLoad, HeadMajorTensor) {
  for (auto [page_size, box_rows] : kPagings) {
    EXPECT_TRUE(loads({.page_size = page_size, .strides = Strides::head_major, .live = {0, 43}},
                      {box_rows}));
  }
}

TEST_F(PagedTmaLoad, BroadcastTensors) {
  EXPECT_TRUE(loads({.page_size = 16, .strides = Strides::zero_for_heads, .live = {3, 43}}));
  EXPECT_TRUE(loads({.strides = Strides::zero_for_pages, .live = {3, 43}}));
  EXPECT_TRUE(loads({.strides = Strides::zero_for_tokens, .live = {3, 43}}));
}

TEST_F(PagedTmaLoad, DescriptorInGlobalMemory) {
  EXPECT_TRUE(loads({.page_size = 16, .live = {3, 43}}, {.descriptor = Descriptor::global}));
}

TEST_F(PagedTmaLoad, BaseAddressReplacedOnTheDevice) {
  const Method method{.descriptor = Descriptor::replaced_on_device};
  EXPECT_TRUE(loads({.page_size = 16, .live = {3, 43}}, method));
  EXPECT_TRUE(loads({.token = 5, .live = {0, 43}}, method));
}

TEST_F(PagedTmaLoad, MulticastToAWholeCluster) {
  for (auto [page_size, box_rows] : kPagings) {
    const Source source{.page_size = page_size, .token = 240, .live = {0, 269}};
    EXPECT_TRUE(loads(source, {.box_rows = box_rows, .ctas = 2, .ranks = 0b11}));
    EXPECT_TRUE(loads(source, {.box_rows = box_rows, .ctas = 4, .ranks = 0b1111}));
    EXPECT_TRUE(loads<Swizzle32>(source, {.box_rows = box_rows, .ctas = 2, .ranks = 0b11}));
  }
}

TEST_F(PagedTmaLoad, MulticastToSomeRanks) {
  for (uint16_t ranks : {0b0011, 0b1010, 0b1101, 0b0100}) {
    EXPECT_TRUE(loads({.page_size = 16, .live = {3, 43}}, {.ctas = 4, .ranks = ranks}))
        << "ranks " << ranks;
  }
}

TEST_F(PagedTmaLoad, EveryCtaLoadsForItselfWithoutAMask) {
  EXPECT_TRUE(loads({.page_size = 16, .live = {3, 43}}, {.ctas = 2}));
}

struct SharedRing {
  static constexpr int kStages = 2;
  static constexpr int kCtas = 2;
  static constexpr int kRows = 16;
  static constexpr int kColumns = 64;
  using Tile = SharedTile<uint16_t, kRows, kColumns, kStages>;

  Tile tile;
  Pipeline<kStages> pipeline;
};

/// Warp 0 of each CTA multicasts a whole sequence tile by tile, and warp 1 copies it out.
__global__ void stream_sequence(const __grid_constant__ PagedTensorMap map, PageTable table,
                                TileOrigin origin, uint16_t* copies) {
  using S = SharedRing;
  using Loader = PagedTmaLoader<S::Tile::View>;
  auto& shared = poisoned_shared_memory<S>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(Loader::kArrivals, S::kCtas);
    fence_barrier_init();
  }
  sync_cluster();

  if (warp_index() == 0) {
    const Loader loader(map, table, Multicast{0b11});
    PipelineWriter writer(shared.pipeline);
    for (origin.token = 0; origin.token < kCapacity; origin.token += S::kRows) {
      const auto lookup = loader.look_up(origin);
      const auto [stage, full] = writer.acquire();
      loader.load(shared.tile[stage], lookup, full);
    }
  } else {
    PipelineReader reader(shared.pipeline);
    uint16_t* copy = copies + cluster_rank() * kCapacity * S::kColumns;
    for (int token = 0; token < kCapacity; token += S::kRows) {
      const int stage = reader.wait();
      // One reader dawdles, so a writer that heeded only its own CTA would overwrite the tile.
      if (cluster_rank() == 1) __nanosleep(5000);
#pragma unroll 1
      for (int i = lane_index(); i < S::kRows * S::kColumns; i += kWarpThreads) {
        copy[token * S::kColumns + i] = shared.tile[stage](i / S::kColumns, i % S::kColumns);
      }
      reader.release_to_cluster(stage, S::kCtas);
    }
  }
  sync_cluster();
}

TEST_F(PagedTmaLoad, MulticastRingWaitsForTheSlowerCta) {
  using S = SharedRing;
  const PagedStore store({.page_size = 8, .width = S::kColumns, .live = {3, kCapacity - 21}});
  const DeviceArray<uint16_t> copies(S::kCtas * kCapacity * S::kColumns);
  run(stream_sequence, {.ctas = S::kCtas, .threads = 2 * kWarpThreads, .shared_bytes = sizeof(S)},
      encode_paged_tensor_map<S::Tile::View>(store.tensor(), 8), store.table(), store.origin(),
      copies.data());

  const std::vector<uint16_t> got = copies.to_host();
  for (int row = 0; row < S::kCtas * kCapacity; ++row) {
    for (int column = 0; column < S::kColumns; ++column) {
      ASSERT_EQ(got[row * S::kColumns + column], store.expected(row % kCapacity, column))
          << "rank " << row / kCapacity << ", token " << row % kCapacity << ", column " << column;
    }
  }
}

TEST_F(PagedTmaLoad, PageOutsideThePoolIsZeros) {
  for (int id : {-1, PagedStore::pool_pages(16), INT_MAX, INT_MIN}) {
    EXPECT_TRUE(loads({.page_size = 16, .bad_entry = BadEntry{1, id}})) << "id " << id;
  }
}

template <class Shared>
testing::AssertionResult refuses(int box_rows) {
  try {
    encode_paged_tensor_map<typename Shared::View>(PagedTensor{}, box_rows);
  } catch (const std::invalid_argument& refusal) {
    const std::string message = refusal.what();
    if (message.starts_with("box_rows is " + std::to_string(box_rows) + ";")) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "refused with: " << message;
  }
  return testing::AssertionFailure() << "accepted";
}

// The refusals come before any call to the driver, so this runs without a GPU.
TEST(TensorMapEncoding, RefusesBadBoxRows) {
  EXPECT_TRUE(refuses<Swizzle128>(0));
  EXPECT_TRUE(refuses<Swizzle128>(-16));
  EXPECT_TRUE(refuses<Swizzle128>(32)) << "does not divide the tile";
  EXPECT_TRUE(refuses<Swizzle128>(96)) << "taller than the tile";
  EXPECT_TRUE(refuses<Tall>(4)) << "more boxes than lanes";
  EXPECT_TRUE(refuses<Swizzle32>(2)) << "boxes of 64 bytes";
}

}  // namespace pagewarp::test::tma
