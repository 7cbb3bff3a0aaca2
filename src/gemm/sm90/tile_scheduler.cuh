// The grouped product's dynamic tile scheduler. Only the device knows the groups' sizes, so one
// warp turns each work id into a tile, and describes that tile to TMA.
//
// Every run of tiles gets descriptors of its own, cut to its tokens and to its group's depth. TMA
// then reads zeros past a group and writes nothing there, and the other warps need not know which
// axis is ragged, or whether the groups share a tensor at all. There are as many slots of
// descriptors as stages of the queue, so one is rewritten only when every warp has released its
// tiles.
#pragma once

#include <cstdint>

#include "gemm/sm90/params.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gemm {

class TileScheduler {
  using Manager = TensorMapManager<MapEditing::staged, kTileMaps, kQueueStages>;

 public:
  PAGEWARP_DEVICE TileScheduler(const Params& params, WorkQueue& queue)
      : params_(params),
        queue_(queue),
        manager_(reinterpret_cast<Manager::Maps*>(params.workspace->maps[blockIdx.x]),
                 queue.staged_maps) {}

  PAGEWARP_DEVICE void run() {
    PAGEWARP_UNROLL
    for (int map = 0; map < kTileMaps; ++map) manager_.init(map, params_.models[map]);
    ptx::wait_for_earlier_grids();

    PipelineWriter writer(queue_.pipeline);
    gpu::TileFetcher fetcher(queue_.mailbox);
    fetcher.expect_request();
    for (int64_t work_id = gpu::cluster_index();;) {
      const Place place = seek(work_id);
      const auto [stage, full] = writer.acquire();
      WorkItem& item = queue_.items[stage];
      if (place.index < 0) {
        item.height = 0;
        full.arrive_as_warp();
        return;
      }
      manager_.begin();
      if (lane_index() == 0) describe(item, place);
      const CUtensorMap* maps = manager_.publish();
      PAGEWARP_UNROLL
      for (int map = 0; map < kTileMaps; ++map) ptx::prefetch_tensor_map(maps + map);
      item.maps = maps;
      full.arrive_as_warp();
      publish_rest_of_run(writer, &item);
      work_id = params_.clusters +
                fetcher.fetch_next(params_.workspace->fetched, params_.tiling.cluster_size);
    }
  }

 private:
  struct Place {
    int index;  ///< Of its group, among those that the launch is for. Negative past the last tile.
    int tile;
  };

  PAGEWARP_DEVICE void publish_rest_of_run(PipelineWriter<kQueueStages>& writer,
                                           const WorkItem* last) const {
#pragma unroll 1
    for (int left = uniform(last->later_in_run); left > 0; --left) {
      const auto [stage, full] = writer.acquire();
      WorkItem& item = queue_.items[stage];
      gpu::copy_as_warp(item, *last);
      if (lane_index() == 0) {
        GroupTiles::advance(params_.problem, params_.tiling, item);
        item.opens_run = false;
      }
      full.arrive_as_warp();
      last = &item;
    }
  }

  PAGEWARP_DEVICE int count_groups() const {
    if (params_.groups == Groups::all) return params_.problem.group_count();
    const Survey& survey = params_.workspace->survey;
    const Groups other = survey.are_crowded ? Groups::if_sparse : Groups::if_crowded;
    return params_.groups == other ? 0 : survey.count;
  }

  struct Group {
    int id;
    Extents extents;
  };

  PAGEWARP_DEVICE Group read_group(int index, bool exists) const {
    const Problem& problem = params_.problem;
    if (params_.groups == Groups::all) return {index, exists ? problem.extents(index) : Extents{}};
    // It is read even past the count, so as not to wait for that first.
    const auto [group, tokens] = params_.workspace->survey.entries[index];
    const Range depth{0, group < problem.groups ? problem.depth : 0};
    return {group, {exists ? tokens : Range{}, problem.features, depth}};
  }

  /// The lanes look at 32 groups at once. Work ids only rise, so the search goes on where it ended.
  PAGEWARP_DEVICE Place seek(int64_t work_id) {
    const Problem& problem = params_.problem;
    const int count = count_groups();
    for (;; first_index_ += kWarpThreads) {
      const int index = first_index_ + lane_index();
      const Extents extents = read_group(index, index < count).extents;
      const int64_t tiles = GroupTiles(problem, params_.tiling, extents).count();
      const gpu::Sums<int64_t> sums = gpu::warp_sums(tiles);
      const int64_t tile = work_id - first_work_id_ - sums.before;
      const unsigned past = __ballot_sync(kWholeWarp, tile < tiles);
      if (past != 0) return gpu::from_lane(Place{index, static_cast<int>(tile)}, __ffs(past) - 1);
      first_work_id_ += sums.total;
      if (first_index_ + kWarpThreads >= count) return {-1, 0};
    }
  }

  PAGEWARP_DEVICE void describe(WorkItem& item, Place place) const {
    const Problem& problem = params_.problem;
    const auto [group, extents] = read_group(place.index, true);
    static_cast<Tile&>(item) =
        GroupTiles(problem, params_.tiling, extents).at(place.tile, cluster_rank());
    item.opens_run = true;
    item.features = extents.features;
    item.bias = problem.bias_of(group);
    // From here on the item is read back as needed: this warp has no registers to hold it.
    ptx::forget_memory();

    const Span& tokens = item.tokens;
    const Span& depth = item.depth;
    const Span features{0, {0, item.features}};
    const Span results{0, {0, problem.result_features(item.features)}};
    item.out = cut_map(kOutMap, problem.out, group, tokens, results);
    if (depth.live.empty()) return;
    cut_map(kWeightMap, problem.weights, group, features, depth);
    cut_map(kInputMap, problem.inputs, group, tokens, depth);
    if (problem.inputs.major == Major::row) {
      manager_[kInputMap].set_box<1>(item.height / params_.tiling.cluster_size);
    }
  }

  /// Points a descriptor at a part of the group's matrix, and returns that part.
  PAGEWARP_DEVICE Matrix cut_map(MapIndex map, const Operand& operand, int group, const Span& rows,
                                 const Span& columns) const {
    Matrix matrix = operand.of(group);
    matrix.data = operand.at(matrix, rows.origin, columns.origin);
    const bool by_rows = operand.major == Major::row;
    const auto editor = manager_[map];
    editor.set_address(matrix.data);
    editor.set_stride<1>(matrix.stride);
    editor.set_extent<0>((by_rows ? columns : rows).live.end);
    editor.set_extent<1>((by_rows ? rows : columns).live.end);
    return matrix;
  }

  const Params& params_;
  WorkQueue& queue_;
  Manager manager_;
  int first_index_ = 0;
  int64_t first_work_id_ = 0;  ///< Of the group at that index.
};

}  // namespace pagewarp::gemm
