// The producer warpgroup: turns a row's lists of slots into stages of bfloat16 keys. Its four warps
// each walk the schedule and fill a quarter of every stage, and never wait for each other.
#pragma once

#include "attention/sm90/sparse/live_entries.cuh"
#include "attention/sm90/sparse/mla/gather.cuh"
#include "attention/sm90/sparse/mla/records.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

/// A row's two lists, one after the other. The second begins a new block.
class RowLists {
 public:
  PAGEWARP_DEVICE RowLists(const Params& params, int row) : params_(params), row_(row) {
    PAGEWARP_UNROLL
    for (int source = 0; source < 2; ++source) {
      const bool counted = params.sources[source].lists.counts != nullptr;
      sizes_[source] = uniform(counted ? list(source).size : live_entries(list(source)));
    }
  }

  PAGEWARP_DEVICE int blocks() const { return first_blocks() + ceil_div(sizes_[1], kBlockKeys); }

  /// For the thread's `looked_up_row`.
  PAGEWARP_DEVICE int slot_in(int block) const {
    const bool second = block >= first_blocks();
    const int index = (block - (second ? first_blocks() : 0)) * kBlockKeys + looked_up_row();
    return index < (second ? sizes_[1] : sizes_[0]) ? list(second).entries[index] : -1;
  }

  /// With null addresses for a slot outside the cache.
  PAGEWARP_DEVICE LatentKey key_at(int block, int slot) const {
    const LatentCache& cache = params_.sources[block >= first_blocks()].cache;
    return cache.holds(slot) ? cache[slot] : LatentKey{};
  }

 private:
  PAGEWARP_DEVICE KeyList list(int source) const {
    return params_.sources[source].lists.of({0, row_}, 0);
  }

  PAGEWARP_DEVICE int first_blocks() const { return ceil_div(sizes_[0], kBlockKeys); }

  const Params& params_;
  int row_;
  int sizes_[2];
};

template <class Config>
class Loader {
  static constexpr bool kRotary = Config::kRotary;
  static constexpr int kClusterSize = Config::kClusterSize;

 public:
  static constexpr int kArrivals = kWarpgroupThreads + kWarpgroupWarps;

  PAGEWARP_DEVICE Loader(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared), writer_(shared.pipeline) {}

  PAGEWARP_DEVICE void run() {
    const ListSchedule& schedule = params_.schedule;
    const int cluster = blockIdx.x / kClusterSize;
    const int first_tile = schedule.part(cluster, 0).tile;
    prefetch_lists(first_tile);
    prefetch_queries(first_tile);
    ptx::wait_for_earlier_grids();
#pragma unroll 1
    for (int index = 0; index < schedule.parts(cluster); ++index) {
      if (index + 1 < schedule.parts(cluster)) {
        prefetch_lists(schedule.part(cluster, index + 1).tile);
      }
      load(schedule.part(cluster, index));
    }
    fill([&](int stage) { shared_.labels[stage].blocks = 0; });
  }

 private:
  /// `tensor` is `q` or `qv`. Null for a row that the tile does not use.
  PAGEWARP_DEVICE const char* query_in(const PagedTensor& tensor, int tile) const {
    const WorkItem item = own_rows<Config>(params_, tile);
    const QueryRow place = item.locate(params_.problem, looked_up_row());
    return looked_up_row() < item.used_rows(params_.problem)
               ? tensor.row({0, place.slot.token}, place.head)
               : nullptr;
  }

  PAGEWARP_DEVICE ptx::L2Policy key_policy() const {
    return params_.reads_keys_once ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
  }

  PAGEWARP_DEVICE int list_of(int tile) const { return params_.schedule.row_tiles.quotient(tile); }

  PAGEWARP_DEVICE void prefetch_lists(int tile) const {
    const int entry = fresh_thread_index() * (kLineBytes / sizeof(int32_t));
    PAGEWARP_UNROLL
    for (const SlotLists& source : params_.sources) {
      const KeyLists& lists = source.lists;
      if (entry < lists.top)
        ptx::prefetch_to_l2(lists.entries + list_of(tile) * lists.token_stride + entry);
    }
    __syncwarp();
  }

  PAGEWARP_DEVICE void prefetch_queries(int tile) const {
    prefetch_rows<kLatentDim * sizeof(Element)>(query_in(params_.problem.qv, tile));
    if (kRotary) prefetch_rows<kRotaryBytes>(query_in(params_.problem.q, tile));
    __syncwarp();
  }

  template <class Write>
  PAGEWARP_DEVICE void fill(Write write) {
    const auto [stage, full] = writer_.acquire();
    write(stage);
    full.arrive_after_copies();
    full.arrive_as_warp();
  }

  PAGEWARP_DEVICE void load(const ListPart& part) {
    shared_.loading[fresh_thread_index() / kWarpThreads] = {part.tile, part.result_state};
    const RowLists lists(params_, list_of(part.tile));
    const Range blocks = params_.schedule.blocks_of(part, lists.blocks());
    const int slot = lists.slot_in(blocks.begin);

    fill([&](int stage) {
      shared_.labels[stage].blocks = blocks.size();
      const Stage rows = shared_.ring[stage];
      const auto once = ptx::L2Policy::evict_first();
      gather_columns<kLatentDim>(rows, 0, query_in(params_.problem.qv, part.tile), once);
      if (kRotary)
        gather_columns<kRotaryDim>(rows, kLatentDim, query_in(params_.problem.q, part.tile), once);
    });

    const CacheFormat format = params_.sources[0].cache.format;
    if (kClusterSize == 1 && format == CacheFormat::plain) {
      load_plain(part, lists, blocks, slot);
    } else if (kRotary || format == CacheFormat::ds_v3_2) {
      load_records<Records<V32Record, kClusterSize>>(part, lists, blocks, slot);
    } else {
      load_records<Records<V4Record, kClusterSize>>(part, lists, blocks, slot);
    }
  }

  PAGEWARP_DEVICE void write_label(int stage, const ListPart& part, int block,
                                   const LatentKey& key) const {
    Label& label = shared_.labels[stage];
    const int thread = fresh_thread_index();
    label.hidden[thread / kWarpThreads] =
        static_cast<uint16_t>(__ballot_sync(kWholeWarp, key.latent == nullptr));
    label.destination = shared_.loading[thread / kWarpThreads];
    if constexpr (Config::kUnion) {
      label.is_wild = 0;
      if (thread < sizeof(BlockMasks) / kChunkBytes) {
        const auto* masks =
            reinterpret_cast<const char*>(params_.unions.masks_of(part.tile) + block);
        ptx::cp_async_16(ptx::shared_address(&label.masks) + thread * kChunkBytes,
                         masks + thread * kChunkBytes, false);
      }
      __syncwarp();
    }
  }

  /// A warp's loads return only after its earlier copies, so slots are read a block ahead.
  PAGEWARP_DEVICE void load_plain(const ListPart& part, const RowLists& lists, Range blocks,
                                  int slot) {
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int next_slot = lists.slot_in(block + 1);
      const LatentKey key = lists.key_at(block, slot);
      fill([&](int stage) {
        write_label(stage, part, block, key);
        gather_columns<Config::kWidth>(shared_.ring[stage], 0, key.latent, key_policy());
      });
      slot = next_slot;
    }
  }

  /// The warp waits for its own copies here. So they come from L2, where it asked for them a block
  /// earlier.
  template <class Records>
  PAGEWARP_DEVICE void load_records(const ListPart& part, const RowLists& lists, Range blocks,
                                    int slot) {
    LatentKey key = lists.key_at(blocks.begin, slot);
    __syncwarp();  // Or ptxas takes the loop for divergent, and spills.
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      slot = block + 1 < blocks.end ? lists.slot_in(block + 1) : -1;
      const auto [stage, full] = writer_.acquire();
      write_label(stage, part, block, key);
      Records::copy(shared_.ring[stage], key, key_policy());
      key = lists.key_at(block + 1, slot);
      Records::prefetch(key);
      __syncwarp();
      Records::dequantise(shared_.ring[stage], full);
      cuda::ptx::mbarrier_arrive(full.native());
      Records::finish(full);
    }
  }

  const Params& params_;
  SharedMemory& shared_;
  PipelineWriter<kStages> writer_;
};

}  // namespace pagewarp::gpu::fwd::sparse::mla
