// The decode kernel's query warp. Over a 16-bit cache it gathers the rows as they are. Over an FP8
// cache it turns them into float16, so that the keys need only the cheapest widening.
#pragma once

#include <cstdint>

#include "attention/sm90/common/fit_to_float16.cuh"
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

/// Zeros for a null address. FP8 fills only the first half of the pairs.
PAGEWARP_DEVICE Run read_run(const char* address, bool is_fp8) {
  const auto* words = reinterpret_cast<const uint4*>(address);
  const uint4 low = address == nullptr ? uint4{} : words[0];
  const uint4 high = address == nullptr || is_fp8 ? uint4{} : words[1];
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

/// Returns what it divided the row by. `kLanes` neighbouring lanes hold one.
template <int kLanes>
PAGEWARP_DEVICE float turn_into_float16(const Problem& problem, Run& run) {
  if (problem.fp8_queries) {
    const Run narrow = run;
    PAGEWARP_UNROLL
    for (int i = 0; i < Run::kPairs; i += 2) {
      const uint2 wide = ptx::widen<__half>(narrow.pairs[i / 2]);
      run.pairs[i] = wide.x;
      run.pairs[i + 1] = wide.y;
    }
    return 1;
  }
  if (problem.dtype == DType::float16) return 1;
  const float divisor = fitting_divisor(largest_magnitude<kLanes>(run.pairs));
  divide_into_float16(run.pairs, divisor);
  return divisor;
}

/// As many rows as the registers hold.
inline constexpr int kRowsInHand = 8;

template <class Config, class QueryOf>
PAGEWARP_DEVICE void convert_queries(const Problem& problem, QueryOf query_of, int first_row,
                                     typename Config::QueryTile::View tile, QueryScales& scales) {
  constexpr int kLanesPerRow = Config::kShape.width / Run::kColumns;
  constexpr int kRowsPerRound = kWarpThreads / kLanesPerRow;
  constexpr int kRounds = kRowsInHand / kRowsPerRound;
  const int lane = fresh_lane_index();
  const int column = lane % kLanesPerRow * Run::kColumns;
  const int offset = column * (problem.fp8_queries ? 1 : 2);
  const auto row_in = [&](int round) {
    return first_row + round * kRowsPerRound + lane / kLanesPerRow;
  };

  // All the loads first, so that they wait for memory together.
  Run runs[kRounds];
  PAGEWARP_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const char* query = query_of(row_in(round));
    const bool live = query != nullptr && column < problem.q.width;
    runs[round] = read_run(live ? query + offset : nullptr, problem.fp8_queries);
  }

  PAGEWARP_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Run& run = runs[round];
    scales.rows[row_in(round)] = turn_into_float16<kLanesPerRow>(problem, run);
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
