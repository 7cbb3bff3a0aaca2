// A storer warp: carries one consumer's subtiles to `out`, so that the consumer never waits for a
// copy or for its other warps.
#pragma once

#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "gemm/sm90/consumer_part.cuh"
#include "gemm/sm90/params.cuh"

namespace pagewarp::gemm {

template <class Config, class View>
class Storer {
  using Out = typename View::Element;
  using Layout = typename View::Layout;
  static constexpr int kStages = Config::kShape.out_stages;
  static constexpr bool kByRows = View::kMajor == Major::row;

 public:
  PAGEWARP_DEVICE Storer(const Problem& problem, SharedMemory<Config>& shared, int consumer)
      : problem_(problem), shared_(shared), consumer_(consumer), part_(consumer) {}

  PAGEWARP_DEVICE void run() {
    if (kByRows && has_only_aligned_tiles() && !starts_from_out<View>(problem_)) {
      for_each_tile([&](const WorkItem& item) { store_tile_by_tma(item); });
    } else {
      for_each_tile([&](const WorkItem& item) { store_tile(item); });
    }
  }

 private:
  /// Where a subtile starts in the item's descriptor.
  struct Corner {
    int token;
    int feature;
  };

  /// TMA stores from a box's first row on, and in whole runs of 16 bytes.
  PAGEWARP_DEVICE static bool tma_can_store(Range tokens, Range features) {
    return tokens.begin == 0 && (kByRows ? features : tokens).end * sizeof(Out) % kAlignment == 0;
  }

  /// Of a result by rows. A tile starts before its tokens where TMA needs that of the inputs.
  PAGEWARP_DEVICE bool has_only_aligned_tiles() const {
    const bool start_at_tokens =
        problem_.ragged != Ragged::tokens || problem_.inputs.major == Major::row;
    return start_at_tokens && problem_.ragged != Ragged::everything &&
           tma_can_store({}, {0, problem_.result_features(problem_.features)});
  }

  template <class Store>
  PAGEWARP_DEVICE void for_each_tile(Store store) {
    shared_.queue.for_each([&](const WorkItem& item) {
      if (part_.takes_next_item()) store(item);
    });
  }

  PAGEWARP_DEVICE int count_subtiles(const WorkItem& item) const {
    return ceil_div(item.tokens.live.end, View::kRows) * slabs();
  }

  /// `store_tile` for the usual tile, by one lane and with no test for each subtile. The consumer
  /// waits for every turn of this loop, which shows where tiles are shallow.
  PAGEWARP_DEVICE void store_tile_by_tma(const WorkItem& item) {
    const int subtiles = uniform(count_subtiles(item));
    auto& pipeline = shared_.subtile_pipelines[consumer_];
    if (ptx::elect_one()) {
      const CUtensorMap* const map = item.maps + kOutMap;
      const int first_result = item.first_result;
      auto offering = next_offer_;
      auto storing = next_store_;
      const auto offer_next = [&] {
        ptx::mbarrier_arrive_if(true, ptx::shared_address(&pipeline.full[offering.stage]));
        offering.advance();
      };
      for (int subtile = 0; subtile < lesser(kStages, subtiles); ++subtile) offer_next();
#pragma unroll 1
      for (int subtile = 0; subtile < subtiles; ++subtile, storing.advance()) {
        const Corner corner = corner_of(first_result, subtile);
        pipeline.empty[storing.stage].wait(storing.parity);
        store_by_tma(map, storing.stage, corner);
        cuda::ptx::cp_async_bulk_commit_group();
        if (subtile > 0 && subtile - 1 + kStages < subtiles) {
          cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<1>{});
          offer_next();
        }
      }
      cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    }
    __syncwarp();
    next_offer_.advance(subtiles);
    next_store_.advance(subtiles);
  }

  /// A stage is offered again once the store after its own has been issued, so that two overlap.
  PAGEWARP_DEVICE void store_tile(const WorkItem& item) {
    const int subtiles = count_subtiles(item);
    int offered = 0;
#pragma unroll 1
    for (int subtile = 0; subtile < subtiles; ++subtile) {
      if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<1>{});
      __syncwarp();
#pragma unroll 1
      for (; offered < lesser(greater(subtile - 1, 0) + kStages, subtiles); ++offered)
        offer(item, corner_of(item.first_result, offered));
      store(item, corner_of(item.first_result, subtile));
    }
    if (ptx::elect_one()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

  PAGEWARP_DEVICE int slabs() const { return problem_.is_gated() ? 1 : Config::kConsumerSlabs; }

  /// Slabs vary fastest, so that neighbours in a row of `out` leave together.
  PAGEWARP_DEVICE Corner corner_of(int first_result, int subtile) const {
    const int slab = part_.first_slab() + (subtile & (slabs() - 1));
    return {(subtile >> (slabs() - 1)) * View::kRows, first_result + slab * kSlabFeatures};
  }

  PAGEWARP_DEVICE void offer(const WorkItem& item, Corner corner) {
    Barrier& ready = shared_.subtile_pipelines[consumer_].full[next_offer_.stage];
    if (!starts_from_out<View>(problem_)) {
      ready.arrive_as_warp();
    } else if (ptx::elect_one()) {
      ready.arrive_expecting(kSubtileBytes);
      for_each_box(next_offer_.stage, corner, [&](uint32_t box, const int32_t (&at)[2]) {
        ptx::tma_load(box, item.maps + kOutMap, at, ptx::shared_address(&ready),
                      ptx::L2Policy::normal());
      });
    }
    __syncwarp();
    next_offer_.advance();
  }

  PAGEWARP_DEVICE void store(const WorkItem& item, Corner corner) {
    const int stage = next_store_.stage;
    shared_.subtile_pipelines[consumer_].empty[stage].wait(next_store_.parity);
    next_store_.advance();

    const Range tokens{greater(item.tokens.live.begin - corner.token, 0),
                       lesser(item.tokens.live.end - corner.token, View::kRows)};
    const Range features{
        0, lesser(problem_.result_features(item.features) - corner.feature, View::kColumns)};
    const bool whole = tma_can_store(tokens, features);
    if (!whole) store_by_lanes(item, view(stage), corner, tokens, features);
    if (ptx::elect_one()) {
      if (whole) store_by_tma(item.maps + kOutMap, stage, corner);
      cuda::ptx::cp_async_bulk_commit_group();
    }
  }

  PAGEWARP_DEVICE void store_by_tma(const CUtensorMap* map, int stage, Corner corner) const {
    for_each_box(stage, corner, [&](uint32_t box, const int32_t (&at)[2]) {
      const auto policy = ptx::L2Policy::normal();
      adds() ? ptx::tma_add(map, at, box, policy) : ptx::tma_store(map, at, box, policy);
    });
  }

  /// For a subtile with an unaligned edge.
  PAGEWARP_DEVICE void store_by_lanes(const WorkItem& item, View subtile, Corner corner,
                                      Range tokens, Range features) const {
    const Range lines = kByRows ? tokens : features;
    const Range along = kByRows ? features : tokens;
    const int64_t stride = item.out.stride;
    char* const first = problem_.out.at(item.out, corner.token, corner.feature);
#pragma unroll 1
    for (int i = along.begin + lane_index(); i < along.end; i += kWarpThreads) {
#pragma unroll 4
      for (int line = lines.begin; line < lines.end; ++line) {
        Out* const place = reinterpret_cast<Out*>(first + line * stride) + i;
        const Out value = kByRows ? subtile(line, i) : subtile(i, line);
        if constexpr (std::is_same_v<Out, float>) {
          // No other thread adds here. An atomic rounds as TMA does, and waits for no load.
          if (adds()) {
            atomicAdd(place, value);
            continue;
          }
        }
        *place = value;
      }
    }
    __syncwarp();
  }

  template <class Issue>
  PAGEWARP_DEVICE void for_each_box(int stage, Corner corner, Issue issue) const {
    PAGEWARP_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      const int along = (kByRows ? corner.feature : corner.token) + panel * Layout::kPanelWidth;
      issue(view(stage).address + panel * Layout::kPanelBytes,
            {along, kByRows ? corner.token : corner.feature});
    }
  }

  PAGEWARP_DEVICE bool adds() const {
    return problem_.accumulate && !starts_from_out<View>(problem_);
  }
  PAGEWARP_DEVICE View view(int stage) const {
    return shared_.subtiles[consumer_][stage].template as<View>();
  }

  const Problem& problem_;
  SharedMemory<Config>& shared_;
  const int consumer_;
  ConsumerPart<Config> part_;
  RingPosition<kStages> next_offer_;
  RingPosition<kStages> next_store_;
};

}  // namespace pagewarp::gemm
