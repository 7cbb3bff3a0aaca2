// The decode kernel's query warp. Over a 16-bit cache it gathers the rows as they are. Over an FP8
// cache it turns them into float16, so that the keys need only the cheapest widening.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/sm90/decode/config.cuh"
#include "attention/sm90/decode/products.cuh"
#include "attention/sm90/producer/query_rows.cuh"

namespace pagewarp::gpu::fwd::decode {

/// 16 columns of a query, as pairs.
struct Run {
  static constexpr int kPairs = 8;
  static constexpr int kColumns = 2 * kPairs;
  uint32_t pairs[kPairs];
};

/// Zeros for a null address. FP8 comes back as float16.
template <class T>
PAGEWARP_DEVICE Run read_run(const char* address) {
  const auto* words = reinterpret_cast<const uint4*>(address);
  const uint4 low = address == nullptr ? uint4{} : words[0];
  if constexpr (std::is_same_v<T, Fp8>) {
    const uint2 wide[]{ptx::widen<__half>(low.x), ptx::widen<__half>(low.y),
                       ptx::widen<__half>(low.z), ptx::widen<__half>(low.w)};
    return {wide[0].x, wide[0].y, wide[1].x, wide[1].y, wide[2].x, wide[2].y, wide[3].x, wide[3].y};
  } else {
    const uint4 high = address == nullptr ? uint4{} : words[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
}

/// Turns bfloat16 into float16, divided by the power of two that it returns. That brings the row's
/// largest element, which `kLanes` neighbouring lanes look for, to 2^14. Elements down to 2^-31 of
/// it stay exact, and smaller ones are below the rounding of a score's sum.
template <int kLanes>
PAGEWARP_DEVICE float fit_to_float16(Run& run) {
  float2 values[Run::kPairs];
  float largest = 0x1p-100F;
  PAGEWARP_UNROLL
  for (int i = 0; i < Run::kPairs; ++i) {
    values[i] = ptx::unpack<__nv_bfloat16>(run.pairs[i]);
    largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
  }
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  constexpr uint32_t kExponentBits = 0x7F800000;
  const float divisor = __uint_as_float(__float_as_uint(largest) & kExponentBits) * 0x1p-14F;
  const float factor = ptx::reciprocal(divisor);
  PAGEWARP_UNROLL
  for (int i = 0; i < Run::kPairs; ++i) {
    run.pairs[i] = ptx::pack<__half>(values[i].x * factor, values[i].y * factor);
  }
  return divisor;
}

/// As many rows as the registers hold.
inline constexpr int kRowsInHand = 8;

template <class Config, class QueryOf>
PAGEWARP_DEVICE void convert_queries(const Problem& problem, QueryOf query_of, int first_row,
                                     typename Config::QueryTile::View tile, QueryScales& scales) {
  using Query = typename Config::Query;
  constexpr int kLanesPerRow = Config::kShape.width / Run::kColumns;
  constexpr int kRowsPerRound = kWarpThreads / kLanesPerRow;
  constexpr int kRounds = kRowsInHand / kRowsPerRound;
  const int lane = fresh_lane_index();
  const int column = lane % kLanesPerRow * Run::kColumns;
  const auto row_in = [&](int round) {
    return first_row + round * kRowsPerRound + lane / kLanesPerRow;
  };

  // All the loads first, so that they wait for memory together.
  Run runs[kRounds];
  PAGEWARP_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const char* query = query_of(row_in(round));
    const bool live = query != nullptr && column < problem.q.width;
    runs[round] = read_run<Query>(live ? query + column * sizeof(Query) : nullptr);
  }

  PAGEWARP_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Run& run = runs[round];
    float divisor = 1;
    if constexpr (std::is_same_v<Query, __nv_bfloat16>) divisor = fit_to_float16<kLanesPerRow>(run);
    scales.rows[row_in(round)] = divisor;
    uint4 halves[2];
    PAGEWARP_UNROLL
    for (int i = 0; i < Run::kPairs; ++i) {
      reinterpret_cast<uint32_t*>(halves)[place_of_pair(i)] = run.pairs[i];
    }
    reinterpret_cast<uint4&>(tile(row_in(round), column)) = halves[0];
    reinterpret_cast<uint4&>(tile(row_in(round), column + Run::kColumns / 2)) = halves[1];
  }
}

template <class Config>
inline constexpr int kQueryArrivals =
    Config::kFp8Cache ? 1 : PagedGather<typename Config::QueryTile::View>::kArrivals;

/// Null for a row that is not in use.
PAGEWARP_DEVICE const char* used_query(const Problem& problem, const WorkItem& item, int row) {
  return row < item.used_rows(problem) ? item.query(problem, row) : nullptr;
}

template <class Config>
class QueryLoader {
 public:
  PAGEWARP_DEVICE QueryLoader(const Problem& problem, SharedMemory<Config>& shared)
      : problem_(problem), shared_(shared), writer_(shared.query_pipeline) {}

  /// `query_of(row)` is as `used_query`.
  template <class QueryOf>
  PAGEWARP_DEVICE void load(const WorkItem& item, QueryOf query_of) {
    const auto [stage, full] = writer_.acquire();
    if constexpr (Config::kFp8Cache) {
      const ItemScales scales = read_scales(problem_, item);
#pragma unroll 1
      for (int row = 0; row < kTileRows; row += kRowsInHand) {
        convert_queries<Config>(problem_, query_of, row, shared_.queries[stage],
                                shared_.scales[stage]);
      }
      shared_.scales[stage].item = scales;
      full.arrive_as_warp();
    } else {
      using Gather = PagedGather<typename Config::QueryTile::View>;
      Gather::load(shared_.queries[stage], Gather::rows_at(problem_.q.width, query_of), full);
    }
  }

 private:
  const Problem& problem_;
  SharedMemory<Config>& shared_;
  PipelineWriter<Config::QueryTile::kStages> writer_;
};

}  // namespace pagewarp::gpu::fwd::decode
