// The order in which every warp goes through an item.
#pragma once

#include "attention/schedule/backward_queue.hpp"
#include "attention/sm90/backward/visits.cuh"
#include "pagewarp/device/warp.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::bwd {

struct StepPlace {
  int tile;
  int head;
  bool is_last;
  /// A step without one only keeps the pipelines going, for an item whose keys no query sees.
  Visit visit;
};

/// Under the call's own masks. Only the adders need the rank, and work it out for themselves.
PAGEWARP_DEVICE Visit visit_in_range(Range unmasked_tiles, int tile) {
  return {0, unmasked_tiles.contains(tile)};
}

/// Whether a warp keeps an item's bounds in registers, or has none to spare and reads them again.
enum class Bounds { kept, read_again };

template <Bounds kBounds, class Step>
PAGEWARP_DEVICE void walk_range(const BackwardItem& item, Step step) {
  const auto bounds_of = [](const Range& range) -> decltype(auto) {
    if constexpr (kBounds == Bounds::kept) {
      return Range{uniform(range.begin), uniform(range.end)};
    } else {
      return range;
    }
  };
  const Range& heads = bounds_of(item.heads);
  const Range& tiles = bounds_of(item.tiles);
  const Range unmasked{uniform(item.unmasked_tiles.begin), uniform(item.unmasked_tiles.end)};
  int tile = uniform(item.first_tile);
  int head = heads.begin;
#pragma unroll 1
  for (int left = uniform(item.steps()); left > 0; --left) {
    step(StepPlace{tile, head, left == 1, visit_in_range(unmasked, tile)});
    if (++head == heads.end) {
      head = heads.begin;
      tile = (tile == tiles.begin ? tiles.end : tile) - 1;
    }
  }
}

/// What an item does at each of the 32 tiles from `top` down, a lane to each.
PAGEWARP_DEVICE Visit own_visit(const Call& call, const BackwardItem& item, int top, int last) {
  const int tile = top - fresh_lane_index();
  if (!call.problem.custom)
    return tile < last ? Visit{} : visit_in_range(item.unmasked_tiles, tile);
  return tile < last || item.visits == nullptr ? Visit{} : item.visits[tile];
}

/// The item's last tile is a step in any case.
template <class Step>
PAGEWARP_DEVICE void walk_visits(const Call& call, const BackwardItem& item, Step step) {
  const int last = uniform(item.first_tile + 1 - item.run_tiles);
  const Range heads{uniform(item.heads.begin), uniform(item.heads.end)};
  int top = uniform(item.first_tile) + kWarpThreads;
  int head = heads.begin;
  unsigned pending = 0;
  Visit own{};
#pragma unroll 1
  for (bool is_last = false; !is_last;) {
#pragma unroll 1
    while (pending == 0) {
      top -= kWarpThreads;
      own = own_visit(call, item, top, last);
      pending = uniform(__ballot_sync(kWholeWarp, own.happens() || top - lane_index() == last));
    }
    const int lane = __ffs(pending) - 1;
    const bool ends_tile = head == heads.end - 1;
    is_last = ends_tile && top - lane == last;
    step(StepPlace{top - lane, head, is_last, from_lane(own, lane)});
    head = ends_tile ? heads.begin : head + 1;
    if (ends_tile) pending &= pending - 1;
  }
}

/// Calls `step(place)` for each step of an item. A whole warp makes the call.
template <class Config, Bounds kBounds = Bounds::kept, class Step>
PAGEWARP_DEVICE void for_each_step(const Call& call, const BackwardItem& item, Step step) {
  if constexpr (Config::kFlex) {
    walk_visits(call, item, step);
  } else {
    walk_range<kBounds>(item, step);
  }
}

/// Gives an item its visits. It leaves out the tiles before an item's first visit and after its
/// last, so that only one warp passes over them. A whole warp makes the call.
PAGEWARP_DEVICE void trim_to_visits(const Call& call, BackwardItem& item) {
  Range visited{item.tiles.end - 1, 0};
  const Visit* visits = visits_of(call, item);
  if (visits != nullptr) {
#pragma unroll 4
    for (int tile = item.tiles.begin + lane_index(); tile < item.tiles.end; tile += kWarpThreads) {
      if (visits[tile].happens()) visited = {lesser(visited.begin, tile), tile + 1};
    }
  }
  const int begin = __reduce_min_sync(kWholeWarp, visited.begin);
  item.tiles = {begin, greater(__reduce_max_sync(kWholeWarp, visited.end), begin + 1)};
  item.first_tile = item.tiles.end - 1;
  item.visits = visits;
}

}  // namespace pagewarp::gpu::bwd
