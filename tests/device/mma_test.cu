#include "pagewarp/device/mma.cuh"

#include "support.cuh"

namespace pagewarp::test::products {

using Mma = HopperTest;
using Bf16 = __nv_bfloat16;
using Fp16 = __half;

/// A matrix of any size, of integers from -8 to 7: every product and sum here is exact.
struct Matrix {
  uint32_t seed;

  PAGEWARP_HOST_DEVICE float operator()(int row, int column) const {
    const uint32_t mixed = (seed << 20 | row << 10 | column) * 0x9E3779B1;
    return static_cast<int>((mixed ^ mixed >> 15) * 0x85EBCA6B >> 28) - 8;
  }
};

constexpr Matrix kA{1}, kB{2}, kC{3};

float dot(Matrix a, int row, Matrix b, int column, int depth) {
  float sum = 0;
  for (int k = 0; k < depth; ++k) sum += a(row, k) * b(k, column);
  return sum;
}

/// The whole CTA calls it, and may then multiply.
template <class View>
PAGEWARP_DEVICE void fill(View tile, Matrix matrix) {
#pragma unroll 1
  for (int i = threadIdx.x; i < View::kRows * View::kColumns; i += blockDim.x) {
    const int row = i / View::kColumns, column = i % View::kColumns;
    tile(row, column) = typename View::Element(matrix(row, column));
  }
  fence_tile_writes();
  __syncthreads();
}

/// Calls `visit(value, row, column)` for this thread's part of the matrix.
template <int kColumns, class Visit>
PAGEWARP_DEVICE void for_each(Accumulator<kColumns>& matrix, Visit visit) {
  PAGEWARP_UNROLL
  for (int c = 0; c < matrix.kColumnsPerThread; ++c) {
    visit(matrix(0, c), fragment_row(0), fragment_column(c));
    visit(matrix(1, c), fragment_row(1), fragment_column(c));
  }
}

template <int kColumns>
PAGEWARP_DEVICE void store(Accumulator<kColumns>& matrix, float* out) {
  for_each(matrix, [&](float value, int row, int column) { out[row * kColumns + column] = value; });
}

/// Compares 64 rows with `expected(row, column)`.
template <class Expected>
testing::AssertionResult equals(const float* got, int columns, Expected expected) {
  for (int i = 0; i < kFragmentRows * columns; ++i) {
    const int row = i / columns, column = i % columns;
    if (got[i] == expected(row, column)) continue;
    return testing::AssertionFailure() << "row " << row << ", column " << column << " is " << got[i]
                                       << ", not " << expected(row, column);
  }
  return testing::AssertionSuccess();
}

enum class Left { row_major, column_major, loaded, rounded, stored };

/// A[kM, kK] and B[kK, kN]. The length of a tile's contiguous axis decides its swizzle.
template <class T, Left kLeft_, Major kRight, int kN_, int kK_, int kM_ = 128>
struct Product {
  static constexpr Left kLeft = kLeft_;
  static constexpr int kM = kM_, kN = kN_, kK = kK_;
  using Registers = RegisterTile<T, kK>;

  SharedTile<T, kM, kK, 2,
             kLeft == Left::column_major || kLeft == Left::stored ? Major::column : Major::row>
      a;
  SharedTile<T, kK, kN, 2, kRight> b;
};

// Two warpgroups multiply the first and the last 64 rows of A. A second CTA does the same, because
// its shared addresses carry its rank.
constexpr int kWarpgroups = 2;
constexpr int kCtas = 2;

template <class P>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroupThreads)
    multiply(Matrix a, Matrix b, Matrix c, int stage, Accumulate accumulate, float* out) {
  auto& shared = poisoned_shared_memory<P>();
  fill(shared.a[stage], a);
  fill(shared.b[stage], b);

  const int warpgroup = warp_index() / kWarpgroupWarps;
  const int first_row = warpgroup * (P::kM - kFragmentRows);
  const auto slice = shared.a[stage].template rows<kFragmentRows>(first_row);

  // C varies only within a block of 8 x 8, which keeps the unrolled code short.
  Accumulator<P::kN> result;
  for_each(result, [&](float& value, int row, int column) {
    value = accumulate == Accumulate::yes ? c(row & 7, column & 7) : nanf("");
  });

  if constexpr (P::kLeft == Left::loaded) {
    typename P::Registers left;
    left.load(slice);
    mma(result, left, shared.b[stage], accumulate);
  } else if constexpr (P::kLeft == Left::stored) {
    // Through the registers, element by element, and back into the other stage.
    typename P::Registers left;
    left.load(slice);
    Accumulator<P::kK> unpacked;
    PAGEWARP_UNROLL
    for (int i = 0; i < unpacked.kValues; ++i) unpacked(i % 2, i / 2) = left(i % 2, i / 2);
    left.round_from(unpacked);
    const auto copy = shared.a[stage ^ 1].template rows<kFragmentRows>(first_row);
    left.store(copy);
    fence_tile_writes();
    __syncthreads();
    mma(result, copy, shared.b[stage], accumulate);
    if (unpacked(1, 3) != a(first_row + fragment_row(1), fragment_column(3)))
      result(0, 0) = nanf("");
  } else if constexpr (P::kLeft == Left::rounded) {
    // Just short of each integer, so that truncation would miss it.
    Accumulator<P::kK> unrounded;
    for_each(unrounded, [&](float& value, int row, int column) {
      value = a(first_row + row, column) * (1 - 0x1p-14F);
    });
    typename P::Registers left;
    left.round_from(unrounded);
    mma(result, left, shared.b[stage], accumulate);
  } else {
    mma(result, slice, shared.b[stage], accumulate);
  }
  store(result, out + (cluster_rank() * kWarpgroups + warpgroup) * kFragmentRows * P::kN);
}

struct Sizes {
  int m, n, k, shared_bytes;
};

/// Runs `kernel` on each stage, from zero and accumulating.
testing::AssertionResult multiplies(void (*kernel)(Matrix, Matrix, Matrix, int, Accumulate, float*),
                                    Sizes sizes) {
  const int elements = kFragmentRows * sizes.n;
  for (int stage : {0, 1}) {
    for (Accumulate accumulate : {Accumulate::no, Accumulate::yes}) {
      const DeviceArray<float> out(kCtas * kWarpgroups * elements);
      run(kernel, {kCtas, kWarpgroups * kWarpgroupThreads, sizes.shared_bytes}, kA, kB, kC, stage,
          accumulate, out.data());

      const std::vector<float> got = out.to_host();
      for (int part = 0; part < kCtas * kWarpgroups; ++part) {
        const int first_row = part % kWarpgroups * (sizes.m - kFragmentRows);
        auto result = equals(&got[part * elements], sizes.n, [&](int row, int column) {
          const float start = accumulate == Accumulate::yes ? kC(row & 7, column & 7) : 0;
          return start + dot(kA, first_row + row, kB, column, sizes.k);
        });
        if (result) continue;
        return result << " (rank " << part / kWarpgroups << ", rows from " << first_row
                      << ", stage " << stage << ", accumulate " << static_cast<int>(accumulate)
                      << ")";
      }
    }
  }
  return testing::AssertionSuccess();
}

template <class T, Left kLeft, Major kRight, int kN, int kK, int kM = 128>
testing::AssertionResult multiplies() {
  using P = Product<T, kLeft, kRight, kN, kK, kM>;
  return multiplies(multiply<P>, {kM, kN, kK, sizeof(P)});
}

// In each test the contiguous axes under study are 128 or 256, 96, and 48 or 80 elements long:
// several panels of the 128-, 64- and 32-byte swizzles.

TEST_F(Mma, RowMajorByColumnMajor) {
  EXPECT_TRUE((multiplies<Bf16, Left::row_major, Major::column, 128, 128>()));
  EXPECT_TRUE((multiplies<Fp16, Left::row_major, Major::column, 24, 96>()));
  EXPECT_TRUE((multiplies<Bf16, Left::row_major, Major::column, 8, 48, 72>()));
}

TEST_F(Mma, EightBitElements) {
  using Fp8 = __nv_fp8_e4m3;
  EXPECT_TRUE((multiplies<Fp8, Left::row_major, Major::column, 48, 96>()));
  EXPECT_TRUE((multiplies<Fp8, Left::loaded, Major::column, 128, 128>()));
}

TEST_F(Mma, RowMajorByRowMajor) {
  EXPECT_TRUE((multiplies<Fp16, Left::row_major, Major::row, 256, 32>()));
  EXPECT_TRUE((multiplies<Bf16, Left::row_major, Major::row, 96, 64>()));
  EXPECT_TRUE((multiplies<Fp16, Left::row_major, Major::row, 48, 16>()));
}

TEST_F(Mma, ColumnMajorLeft) {
  EXPECT_TRUE((multiplies<Bf16, Left::column_major, Major::column, 16, 64, 128>()));
  EXPECT_TRUE((multiplies<Fp16, Left::column_major, Major::row, 32, 32, 96>()));
  EXPECT_TRUE((multiplies<Bf16, Left::column_major, Major::row, 16, 48, 80>()));
}

TEST_F(Mma, LeftLoadedIntoRegisters) {
  EXPECT_TRUE((multiplies<Bf16, Left::loaded, Major::column, 176, 128>()));
  EXPECT_TRUE((multiplies<Fp16, Left::loaded, Major::row, 64, 96>()));
  EXPECT_TRUE((multiplies<Fp16, Left::stored, Major::row, 64, 48>()));
  EXPECT_TRUE((multiplies<Bf16, Left::stored, Major::column, 8, 128>()));
  EXPECT_TRUE((multiplies<Fp16, Left::loaded, Major::column, 8, 48, 72>()));
}

TEST_F(Mma, LeftRoundedFromAnAccumulator) {
  EXPECT_TRUE((multiplies<Bf16, Left::rounded, Major::row, 128, 80>()));
  EXPECT_TRUE((multiplies<Fp16, Left::rounded, Major::column, 40, 32>()));
}

/// A is 40 rows tall, which no product in order could take.
template <Major kRight>
struct Swapped {
  static constexpr int kM = 40, kK = 64;
  SharedTile<Bf16, kM, kK> a;
  SharedTile<Bf16, kK, kFragmentRows, 1, kRight> b;
};

template <class S>
__global__ void multiply_swapped(Matrix a, Matrix b, float* out) {
  auto& shared = poisoned_shared_memory<S>();
  fill(shared.a[0], a);
  fill(shared.b[0], b);
  Accumulator<S::kM> result{};
  mma<Operands::swapped>(result, shared.a[0], shared.b[0], Accumulate::no);
  store(result, out);
}

template <class S>
testing::AssertionResult gives_the_transpose() {
  const DeviceArray<float> out(kFragmentRows * S::kM);
  run(multiply_swapped<S>, {.threads = kWarpgroupThreads, .shared_bytes = sizeof(S)}, kA, kB,
      out.data());
  return equals(out.to_host().data(), S::kM,
                [](int row, int column) { return dot(kA, column, kB, row, S::kK); });
}

TEST_F(Mma, SwappedOperandsGiveTheTranspose) {
  EXPECT_TRUE(gives_the_transpose<Swapped<Major::row>>());
  EXPECT_TRUE(gives_the_transpose<Swapped<Major::column>>());
}

struct Pair {
  static constexpr int kN = 64, kK = 128;
  SharedTile<Fp16, kFragmentRows, kK> a;
  SharedTile<Fp16, kK, kN, 2> right;
};

__global__ void multiply_twice(Matrix a, Matrix b, Matrix c, float* ab, float* ac) {
  auto& shared = poisoned_shared_memory<Pair>();
  fill(shared.a[0], a);
  fill(shared.right[0], b);
  fill(shared.right[1], c);

  Accumulator<Pair::kN> first, second;
  auto first_done = mma_async(first, shared.a[0], shared.right[0], Accumulate::no);
  auto second_done = mma_async(second, shared.a[0], shared.right[1], Accumulate::no);
  first_done.wait(ExceptNewest<1>{});
  store(first, ab);
  second_done.wait();
  store(second, ac);
}

TEST_F(Mma, TwoProductsInFlight) {
  const DeviceArray<float> ab(kFragmentRows * Pair::kN), ac(kFragmentRows * Pair::kN);
  run(multiply_twice, {.threads = kWarpgroupThreads, .shared_bytes = sizeof(Pair)}, kA, kB, kC,
      ab.data(), ac.data());
  EXPECT_TRUE(equals(ab.to_host().data(), Pair::kN,
                     [](int row, int column) { return dot(kA, row, kB, column, Pair::kK); }));
  EXPECT_TRUE(equals(ac.to_host().data(), Pair::kN,
                     [](int row, int column) { return dot(kA, row, kC, column, Pair::kK); }));
}

struct QuadResults {
  uint32_t words[kQuadThreads];
  float max;
  float sum;
};

/// Word i of lane l starts as 10 l + i.
__global__ void exchange_in_quads(Matrix values, QuadResults* lanes) {
  QuadResults own;
  for (int i = 0; i < kQuadThreads; ++i) own.words[i] = 10 * lane_index() + i;
  quad_transpose(own.words);
  own.max = quad_max(values(0, lane_index()));
  own.sum = quad_sum(values(0, lane_index()));
  lanes[lane_index()] = own;
}

TEST_F(Mma, QuadsTransposeAndReduce) {
  const DeviceArray<QuadResults> lanes(kWarpThreads);
  run(exchange_in_quads, {}, kA, lanes.data());
  const std::vector<QuadResults> got = lanes.to_host();
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    SCOPED_TRACE(lane);
    float max = -INFINITY, sum = 0;
    for (int i = 0; i < kQuadThreads; ++i) {
      const int peer = lane - lane % kQuadThreads + i;
      EXPECT_EQ(static_cast<int>(got[lane].words[i]), 10 * peer + lane % kQuadThreads);
      max = fmaxf(max, kA(0, peer));
      sum += kA(0, peer);
    }
    EXPECT_EQ(got[lane].max, max);
    EXPECT_EQ(got[lane].sum, sum);
  }
}

}  // namespace pagewarp::test::products
