// With so few routes, a launch to sort them would take longer than the sort. So every CTA sorts
// them for itself. The sort is stable, so all CTAs agree on each tile's routes.
#pragma once

#include "moe/sm90/claim.cuh"
#include "moe/sm90/streaming/config.cuh"

namespace pagewarp::experts::streaming {

/// A few tokens give so few routes that a counting sort's barriers would be most of its time.
PAGEWARP_DEVICE bool one_warp_sorts(const Params& params) {
  return params.product.routes <= kWarpThreads;
}

/// The deepest under which few more experts need another tile, and read their weights again. Only
/// the device can tell: real routers crowd a few experts, whatever the mean is.
PAGEWARP_DEVICE Split choose_split(const Params& params, const int (&token_tiles)[kSplitChoices]) {
  const int most_tiles = token_tiles[0] + token_tiles[0] / 32;
  int bits = 0;
  PAGEWARP_UNROLL
  for (int deeper = 1; deeper < kSplitChoices; ++deeper) {
    if (token_tiles[deeper] <= most_tiles) bits = deeper;
  }
  return {uniform(lesser(bits, params.deepest.bits))};
}

/// Every warp finds the same order by votes, and writes the same tables.
template <class Shared>
PAGEWARP_DEVICE Split sort_in_warp(const Params& params, Shared& shared) {
  const int lane = lane_index();
  const int expert = lane < params.product.routes ? params.routes.choices.expert_of(lane) : -1;
  const auto [peers, lower] = compare_experts(expert);
  const int rank = __popc(peers & ((1U << lane) - 1));
  const auto openers = [&](Split split) {
    return __ballot_sync(kWholeWarp, expert >= 0 && (rank & (split.tile_tokens() - 1)) == 0);
  };
  int token_tiles[kSplitChoices];
  PAGEWARP_UNROLL
  for (int bits = 0; bits < kSplitChoices; ++bits) token_tiles[bits] = __popc(openers({bits}));
  const Split split = choose_split(params, token_tiles);

  const int place = __popc(lower) + rank;
  shared.route_at[place] = static_cast<uint16_t>(lane);
  shared.expert_at[place] = expert;
  shared.ends[0] = {};
  shared.ends[place + 1] = {static_cast<uint16_t>(__popc(lower | peers)),
                            static_cast<uint16_t>(__popc((lower | peers) & openers(split)))};
  __syncwarp();
  return split;
}

/// The first third of a counting sort, whose counters start at 0. Every thread of the CTA makes the
/// call, which ends with a `__syncthreads`.
template <class Shared>
PAGEWARP_DEVICE void count_routes(const Params& params, Shared& shared) {
  int token_tiles[kSplitChoices]{};
#pragma unroll 2
  for (int route = threadIdx.x; route < params.product.routes; route += kThreads) {
    const int expert = params.routes.choices.expert_of(route);
    shared.expert_of[route] = static_cast<int16_t>(expert);
    const int earlier = expert >= 0 ? atomicAdd(&shared.cursors[expert], 1) : -1;
    PAGEWARP_UNROLL
    for (int bits = 0; bits < kSplitChoices; ++bits) {
      token_tiles[bits] += (earlier & (Split{bits}.tile_tokens() - 1)) == 0;
    }
  }
  PAGEWARP_UNROLL
  for (int bits = 0; bits < kSplitChoices; ++bits) {
    const int of_warp = __reduce_add_sync(kWholeWarp, token_tiles[bits]);
    if (lane_index() == 0 && of_warp > 0) atomicAdd(&shared.token_tiles[bits], of_warp);
  }
  __syncthreads();
}

/// The second third, after which the weights' loader can start. All threads make this call too.
template <class Shared>
PAGEWARP_DEVICE void sum_counts(const Params& params, Split split, Shared& shared) {
  constexpr int kOwn = 4;  // Experts of a thread.
  const int first = threadIdx.x * kOwn;
  const bool has_any = first < params.product.experts;
  Ends own[kOwn]{};
  PAGEWARP_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const int count = has_any ? shared.cursors[first + i] : 0;
    own[i] = {static_cast<uint16_t>(count), static_cast<uint16_t>(split.tiles_for(count))};
  }
  Ends end =
      shared.scan.of(own[0] + own[1] + own[2] + own[3], ceil_div(params.product.experts, kOwn))
          .before;
  if (threadIdx.x == 0) shared.ends[0] = {};
  if (has_any) {
    PAGEWARP_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      shared.cursors[first + i] = end.places;
      shared.ends[first + i + 1] = end = end + own[i];
    }
  }
  __syncthreads();
}

/// All but `place_routes`, by every thread of the CTA.
template <class Shared>
PAGEWARP_DEVICE Split sort_routes(const Params& params, Shared& shared) {
  if (one_warp_sorts(params)) return sort_in_warp(params, shared);
  count_routes(params, shared);
  const Split split = choose_split(params, shared.token_tiles);
  sum_counts(params, split, shared);
  return split;
}

/// The counting sort's last third, by one warp.
template <class Shared>
PAGEWARP_DEVICE void place_routes(const Params& params, Shared& shared) {
  for (int first = 0; first < params.product.routes; first += kWarpThreads) {
    const int route = first + lane_index();
    const int place =
        claim_next(shared.cursors, route < params.product.routes ? shared.expert_of[route] : -1);
    if (place >= 0) shared.route_at[place] = static_cast<uint16_t>(route);
  }
  __syncwarp();
}

}  // namespace pagewarp::experts::streaming
