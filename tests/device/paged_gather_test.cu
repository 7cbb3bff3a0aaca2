#include "pagewarp/device/paged_gather.cuh"

#include <climits>

#include "paged_store.cuh"

namespace pagewarp::test::gather {

using PagedGatherLoad = HopperTest;

using Wide = Destination<80, 192, 128>;
using Swizzle128 = Destination<80, 128, 128>;
using Swizzle64 = Destination<40, 96, 64>;
using Swizzle32 = Destination<48, 48, 32>;

/// Each warp gathers an equal share of the rows. `addresses`, if given, replace the page table.
template <class Shared, int kWarps>
__global__ void gather_tile(PagedTensor tensor, PageTable table, TileOrigin origin,
                            const char* const* addresses, uint16_t* image) {
  auto& shared = poisoned_shared_memory<Shared>();
  constexpr int kShare = Shared::View::kRows / kWarps;
  const int first_row = warp_index() * kShare;
  auto share = shared.view().template rows<kShare>(first_row);
  using Gather = PagedGather<decltype(share)>;

  if (threadIdx.x == 0) shared.full.init(kWarps * Gather::kArrivals);
  __syncthreads();

  origin.token += first_row;
  if (addresses != nullptr) {
    const auto address_of = [&](int row) { return addresses[first_row + row]; };
    Gather::load(share, Gather::rows_at(tensor.width, address_of), shared.full);
  } else {
    const Gather loader(tensor, table);
    loader.load(share, loader.look_up(origin), shared.full);
  }
  shared.full.wait(0);
  shared.dump(image);
}

template <class Shared = Swizzle128, int kWarps = 1>
testing::AssertionResult gathers(const PagedStore& store, const char* const* addresses = nullptr) {
  const DeviceArray<uint16_t> image(Shared::kElements);
  run(gather_tile<Shared, kWarps>,
      {.threads = kWarps * kWarpThreads, .shared_bytes = sizeof(Shared)}, store.tensor(),
      store.table(), store.origin(), addresses, image.data());
  return Shared::holds(image.to_host().data(), store);
}

template <class Shared = Swizzle128, int kWarps = 1>
testing::AssertionResult gathers(const Source& source) {
  return gathers<Shared, kWarps>(PagedStore(source))
         << " (page size " << source.page_size << ", first token " << source.token << ")";
}

constexpr int kPageSizes[]{kNoTable, 1, 3, 16, 100};

TEST_F(PagedGatherLoad, AnyPageSizeFromAnyFirstToken) {
  for (int page_size : kPageSizes) {
    for (int token : {0, 1, 37, kCapacity - 80}) {
      EXPECT_TRUE(gathers({.page_size = page_size, .token = token}));
    }
  }
}

TEST_F(PagedGatherLoad, NarrowSwizzles) {
  for (int page_size : kPageSizes) {
    const Range live{70, 101};
    EXPECT_TRUE(gathers<Swizzle64>({.page_size = page_size, .width = 96, .token = 67}));
    EXPECT_TRUE(gathers<Swizzle32>({.page_size = page_size, .width = 48, .token = 67}));
    EXPECT_TRUE(
        gathers<Swizzle64>({.page_size = page_size, .width = 72, .token = 67, .live = live}));
    EXPECT_TRUE(
        gathers<Swizzle32>({.page_size = page_size, .width = 40, .token = 67, .live = live}));
  }
}

TEST_F(PagedGatherLoad, LeftPadAndDeadTailAreZeros) {
  for (int page_size : kPageSizes) {
    EXPECT_TRUE(gathers({.page_size = page_size, .live = {37, 200}}));
    EXPECT_TRUE(gathers({.page_size = page_size, .token = 37, .live = {37, 104}}));
    EXPECT_TRUE(gathers({.page_size = page_size, .token = -9, .live = {0, 50}}));
    EXPECT_TRUE(gathers({.page_size = page_size, .live = {41, 42}}));
    EXPECT_TRUE(gathers({.page_size = page_size, .live = {0, 0}}));
    EXPECT_TRUE(gathers({.page_size = page_size, .token = kCapacity - 5}));
  }
}

TEST_F(PagedGatherLoad, ColumnOriginAndColumnsPastTheWidth) {
  EXPECT_TRUE(gathers({.page_size = 3, .width = 256, .column = 72}));
  EXPECT_TRUE(gathers({.page_size = 3, .width = 256, .column = 200}));
  for (int width : {8, 64, 72, 120}) {
    EXPECT_TRUE(gathers({.page_size = 3, .width = width})) << "width " << width;
  }
}

TEST_F(PagedGatherLoad, KeysWiderThanValues) {
  EXPECT_TRUE(gathers<Wide>({.page_size = 3, .width = 192, .token = 5, .live = {5, 71}}));
  EXPECT_TRUE(gathers<Swizzle128>({.page_size = 3, .width = 128, .token = 5, .live = {5, 71}}));
}

TEST_F(PagedGatherLoad, PageOutsideThePoolIsZeros) {
  for (int id : {-1, PagedStore::pool_pages(16), INT_MAX, INT_MIN}) {
    EXPECT_TRUE(gathers({.page_size = 16, .bad_entry = BadEntry{2, id}})) << "id " << id;
  }
}

TEST_F(PagedGatherLoad, HeadMajorAndBroadcastTensors) {
  EXPECT_TRUE(gathers({.page_size = 3, .strides = Strides::head_major, .live = {2, 70}}));
  EXPECT_TRUE(gathers({.page_size = 3, .strides = Strides::zero_for_heads, .live = {2, 70}}));
  EXPECT_TRUE(gathers({.strides = Strides::zero_for_pages, .live = {2, 70}}));
  EXPECT_TRUE(gathers({.strides = Strides::zero_for_tokens, .live = {2, 70}}));
}

TEST_F(PagedGatherLoad, FourWarpsShareATile) {
  for (int page_size : kPageSizes) {
    const Source source{.page_size = page_size, .width = 104, .token = 61, .live = {64, 150}};
    EXPECT_TRUE((gathers<Destination<96, 128, 128>, 4>(source)));
    EXPECT_TRUE((gathers<Destination<64, 16, 32>, 4>(source)));
  }
}

TEST_F(PagedGatherLoad, RowsGivenByAddress) {
  const PagedStore store({.page_size = 1, .width = 72, .live = {3, 77}});
  std::vector<const char*> addresses;
  for (int row = 0; row < Swizzle128::View::kRows; ++row)
    addresses.push_back(store.row_address(row));
  EXPECT_TRUE(gathers(store, DeviceArray(addresses).data()));
}

}  // namespace pagewarp::test::gather
