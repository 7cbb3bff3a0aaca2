// The key warp and the value warp of both forward kernels. They turn blocks of a sequence into
// tiles, by TMA or by a cp.async gather, so that no consumer knows whether the KV cache is dense,
// packed or paged.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/producer/block_lists.cuh"
#include "attention/sm90/producer/cluster_gather.cuh"
#include "attention/sm90/producer/odd_gather.cuh"
#include "attention/sm90/producer/prefetch.cuh"
#include "attention/sm90/producer/work_queue.cuh"
#include "pagewarp/device/paged_gather.cuh"
#include "pagewarp/device/paged_tma.cuh"

namespace pagewarp::gpu::fwd {

enum class Operand { keys, values };

/// Streams the blocks of every item through one pipeline, each as some tiles side by side.
template <class Config, int kParts, class Loader, class Tile, class Blocks>
PAGEWARP_DEVICE void stream_blocks(const Params& params, Operand operand, Loader loader, Tile& tile,
                                   Pipeline<Tile::kStages>& pipeline, WorkQueue& queue,
                                   Blocks places) {
  constexpr bool kIsTma = std::is_same_v<Loader, PagedTmaLoader<typename Tile::View>>;
  constexpr bool kPassesOn = std::is_same_v<Loader, ClusterGather<typename Tile::View>>;
  static_assert(!kPassesOn || kParts == 1, "a cluster gather has one load on its way at a time");
  // Fetching a work id and making its item takes about as long as this many blocks, and listing its
  // blocks under a custom mask much longer.
  const int lookahead = Blocks::kIsListed && params.problem.custom ? 16 : 2;
  // Tiles in flight under stream-K. More than HBM needs lets some SMs run ahead of the others, and
  // the ranges then end far apart. A gather takes so long to issue that it needs a second one.
  constexpr int kStreamedTiles =
      lesser(kParts * greater(32 * 1024 / Tile::Layout::kBytes, kIsTma ? 1 : 2), Tile::kStages);
  const Problem& problem = params.problem;
  PipelineWriter writer(pipeline);
  queue.for_each([&](const QueuedItem& item) {
    const Sequence& sequence = item.sequence;
    const Range blocks = item.blocks;
    const Range live = sequence.live_keys(problem);
    TileOrigin origin{.sequence = sequence.cache_row,
                      .token = sequence.key_offset + blocks.begin * Tile::View::kRows,
                      .head = item.kv_head,
                      .column = 0,
                      .live = {sequence.key_offset + live.begin, sequence.key_offset + live.end}};
    const bool requests = operand == Operand::keys && item.source != Source::stream_k;
    const int request_block = requests ? greater(blocks.begin, blocks.end - lookahead) : -1;
    const bool streamed = item.source != Source::tile_queue;
    const bool read_once =
        streamed || sequence.used_rows(problem) <= params.schedule.cluster_rows.value();
    const auto policy = read_once ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      if (block == request_block) queue.mailbox.request_next();
      if constexpr (Blocks::kIsListed) {
        origin.token = sequence.key_offset + places.block_at(item, block) * Tile::View::kRows;
      }
      auto lookup = loader.look_up(origin);
      if constexpr (kPassesOn) loader.pass_on();  // The block before, under this lookup.
      origin.token += Tile::View::kRows;
      if constexpr (!kIsTma && Config::kPrefetchesGathers) {
        constexpr int kLeastBlocks = 32;  // A shorter item only starts later for it.
        if (streamed && blocks.size() >= kLeastBlocks && block + 2 < blocks.end) {
          prefetch_block<typename Config::Stored, Config::kShape.width, Tile::View::kRows>(
              operand == Operand::keys ? problem.k : problem.v, problem.page_table, origin);
        }
      }
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) {
        lookup.origin.column = part * Tile::View::kColumns;
        if (streamed) writer.wait_for_all_but(kStreamedTiles - 1);
        const auto [stage, full] = writer.acquire();
        if constexpr (kPassesOn) {
          loader.load(tile[stage], lookup, full);
        } else {
          loader.load(tile[stage], lookup, full, policy);
        }
      }
    }
    if constexpr (kPassesOn) loader.pass_on();
  });
}

/// What `load_blocks` adds to the count of a tile's barrier.
template <class Tile>
PAGEWARP_DEVICE int arrivals_of_fill(const Params& params) {
  using View = typename Tile::View;
  static_assert(ClusterGather<View>::kArrivals == PagedTmaLoader<View>::kArrivals);
  return params.path == LoadPath::gather ? PagedGather<View>::kArrivals
                                         : PagedTmaLoader<View>::kArrivals;
}

template <class Config, int kParts, class Tile, class Blocks>
PAGEWARP_DEVICE void load_tiles(const Params& params, Operand operand, Tile& tile,
                                Pipeline<Tile::kStages>& pipeline, WorkQueue& queue,
                                Blocks places) {
  using View = typename Tile::View;
  const bool is_keys = operand == Operand::keys;
  const PagedTensor& tensor = is_keys ? params.problem.k : params.problem.v;
  const PageTable& table = params.problem.page_table;
  const auto stream = [&](auto loader) {
    stream_blocks<Config, kParts>(params, operand, loader, tile, pipeline, queue, places);
  };
  if constexpr (Config::kReadsOddWidths) {
    const CachePadding& padding = params.problem.padding;
    if (const int columns = is_keys ? padding.keys : padding.values; columns > 0) [[unlikely]] {
      return stream(OddGather<View>(tensor, table, columns));
    }
  }
  if (params.path == LoadPath::gather) return stream(PagedGather<View>(tensor, table));
  if constexpr (Config::kSharesGathers) {
    if (params.path == LoadPath::cluster_gather) return stream(ClusterGather<View>(tensor, table));
  }
  const Multicast cluster{static_cast<uint16_t>((1 << params.schedule.tiling.cluster_size) - 1)};
  stream(PagedTmaLoader<View>(is_keys ? params.key_map : params.value_map, table, cluster));
}

/// The key warp or the value warp. Where their tiles are alike, they run one copy of the code.
template <class Config, class Blocks = BlockRanges>
PAGEWARP_DEVICE void load_blocks(const Params& params, Operand operand, auto& shared,
                                 Blocks places = {}) {
  constexpr int kKeyParts = Config::kKeyParts;
  constexpr int kValueParts = Config::kValueParts;
  const bool is_keys = operand == Operand::keys;
  if constexpr (std::is_same_v<decltype(shared.keys), decltype(shared.values)> &&
                kKeyParts == kValueParts) {
    load_tiles<Config, kKeyParts>(params, operand, is_keys ? shared.keys : shared.values,
                                  is_keys ? shared.key_pipeline : shared.value_pipeline,
                                  shared.queue, places);
  } else if (is_keys) {
    load_tiles<Config, kKeyParts>(params, operand, shared.keys, shared.key_pipeline, shared.queue,
                                  places);
  } else {
    load_tiles<Config, kValueParts>(params, operand, shared.values, shared.value_pipeline,
                                    shared.queue, places);
  }
}

}  // namespace pagewarp::gpu::fwd
