// The producer warpgroup: a warp each for the schedule, the queries, the keys and the values. Only
// this file knows how the tensors lie in memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/forward/config.cuh"
#include "attention/forward/scales.cuh"
#include "attention/forward/scheduler.cuh"
#include "attention/forward/team_gather.cuh"
#include "pagewarp/device/paged_gather.cuh"
#include "pagewarp/device/paged_tma.cuh"

namespace pagewarp::gpu::fwd {

inline constexpr int kLoaderWarps = 3;

/// The rows to gather for a tile of queries. Those not in use become zeros.
template <class View>
PAGEWARP_DEVICE auto query_rows(const Problem& problem, const PagedTensor& tensor,
                                const WorkItem& item, int first_row, int first_column) {
  return PagedGather<View>::rows_at(tensor.width - first_column, [&](int row) -> const char* {
    row += first_row;
    if (row >= item.used_rows(problem)) return nullptr;
    return item.query_in(tensor, problem, row) + first_column * sizeof(typename View::Element);
  });
}

template <class Config>
inline constexpr int kQueryArrivals =
    kWarpThreads * (Config::kShape.form == Form::latent ? 1 + Config::kValueParts : 1) +
    Config::kFp8Cache;

/// A box also brings whatever follows the rows in use. No result depends on that, but multiplying
/// it takes more power than zeros do, so a tile that is mostly unused is gathered.
template <class View>
PAGEWARP_DEVICE void load_rows(const Params& params, const PagedTensor& tensor,
                               const CUtensorMap& map, const WorkItem& item, int first_row,
                               int first_column, View tile, Barrier& full) {
  const Problem& problem = params.problem;
  if (params.row_path == LoadPath::gather ||
      item.used_rows(problem) - first_row <= View::kRows / 4) {
    return PagedGather<View>::load(
        tile, query_rows<View>(problem, tensor, item, first_row, first_column), full);
  }
  const QueryRow corner = item.locate(problem, first_row);
  const bool elected = ptx::elect_one();
  if (elected) {
    full.arrive_expecting(View::Layout::kBytes);
    for_each_row_box(tile, corner, first_column, [&](uint32_t box, const int32_t (&at)[4]) {
      ptx::tma_load(box, &map, at, ptx::shared_address(&full), ptx::L2Policy::evict_first());
    });
  }
  __syncwarp();
  ptx::mbarrier_arrive_if(!elected, ptx::shared_address(&full));  // As many as a gather makes.
}

template <class Config>
PAGEWARP_DEVICE void load_queries(const Params& params, SharedMemory<Config>& shared) {
  const Problem& problem = params.problem;
  uint32_t parities = ~0U;  // A bit for each consumer.
  shared.queue.for_each([&](const QueuedItem& item) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::QueryTile::kStages; ++consumer) {
      if (!item.has_rows_for(problem, consumer)) break;
      Pipeline<1>& pipeline = shared.query_pipelines[consumer];
      pipeline.empty[0].wait(parities >> consumer & 1);
      parities ^= 1 << consumer;
      load_rows(params, problem.q, params.query_map, item, consumer * kFragmentRows, 0,
                shared.queries[consumer], pipeline.full[0]);

      if constexpr (Config::kShape.form == Form::latent) {
#pragma unroll 1
        for (int part = 0; part < Config::kValueParts; ++part) {
          load_rows(params, problem.qv, params.latent_query_map, item, 0,
                    part * Config::kValueColumns, shared.latent_queries[part], pipeline.full[0]);
        }
      }
      if constexpr (Config::kFp8Cache) {
        shared.scales[consumer] = read_scales(problem, item);
        pipeline.full[0].arrive_as_warp();
      }
    }
  });
}

enum class Operand { keys, values };

/// Streams the blocks of every item through one pipeline, each as `kParts` tiles side by side.
template <Operand kOperand, int kParts, class Loader, class Tile>
PAGEWARP_DEVICE void stream_blocks(const Params& params, Loader loader, Tile& tile,
                                   Pipeline<Tile::kStages>& pipeline, WorkQueue& queue) {
  // Drawing and redeeming a ticket takes about as long as this many blocks.
  constexpr int kNoticeBlocks = 2;
  // Tiles in flight on the line. More than HBM needs lets some SMs run ahead of the others, and the
  // shares then end far apart. A gather takes so long to issue that it needs a second one.
  constexpr bool kIsTma = std::is_same_v<Loader, PagedTmaLoader<typename Tile::View>>;
  constexpr bool kPassesOn = std::is_same_v<Loader, TeamGather<typename Tile::View>>;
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
    const int notice =
        item.source == Source::line ? -1 : greater(blocks.begin, blocks.end - kNoticeBlocks);
    const bool streamed = item.source != Source::ticket;
    const bool read_once =
        streamed || sequence.used_rows(problem) <= params.schedule.team_rows.value();
    const auto policy = read_once ? ptx::L2Policy::evict_first() : ptx::L2Policy::normal();
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      if (kOperand == Operand::keys && block == notice) queue.desk.give_notice();
      auto lookup = loader.look_up(origin);
      if constexpr (kPassesOn) loader.pass_on();  // The block before, under this lookup.
      origin.token += Tile::View::kRows;
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) {
        lookup.origin.column = part * Tile::View::kColumns;
        if (streamed) writer.wait_for_all_but(kStreamedTiles - 1);
        const auto [stage, full] = writer.acquire();
        if constexpr (kIsTma) {
          loader.load(tile[stage], lookup, full, policy);
        } else {
          loader.load(tile[stage], lookup, full);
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
  static_assert(TeamGather<View>::kArrivals == PagedTmaLoader<View>::kArrivals);
  return params.path == LoadPath::gather ? PagedGather<View>::kArrivals
                                         : PagedTmaLoader<View>::kArrivals;
}

template <class Config, Operand kOperand, class Tile>
PAGEWARP_DEVICE void load_blocks(const Params& params, Tile& tile,
                                 Pipeline<Tile::kStages>& pipeline, WorkQueue& queue) {
  using View = typename Tile::View;
  constexpr bool kIsKeys = kOperand == Operand::keys;
  constexpr int kParts = kIsKeys ? Config::kKeyParts : Config::kValueParts;
  const PagedTensor& tensor = kIsKeys ? params.problem.k : params.problem.v;
  const PageTable& table = params.problem.page_table;
  const auto stream = [&](auto loader) {
    stream_blocks<kOperand, kParts>(params, loader, tile, pipeline, queue);
  };
  if (params.path == LoadPath::gather) return stream(PagedGather<View>(tensor, table));
  if constexpr (Config::kSharesGathers) {
    if (params.path == LoadPath::team_gather) return stream(TeamGather<View>(tensor, table));
  }
  const Multicast team{static_cast<uint16_t>((1 << params.schedule.tiling.team) - 1)};
  stream(PagedTmaLoader<View>(kIsKeys ? params.key_map : params.value_map, table, team));
}

template <class Config>
PAGEWARP_DEVICE void produce(const Params& params, SharedMemory<Config>& shared, int warp) {
  if (warp == 0) {
    Scheduler(params.problem, params.schedule, params.plan, shared.queue).run(params.merger);
  } else if (warp == 1) {
    load_queries(params, shared);
  } else if (warp == 2) {
    load_blocks<Config, Operand::keys>(params, shared.keys, shared.key_pipeline, shared.queue);
  } else {
    load_blocks<Config, Operand::values>(params, shared.values, shared.value_pipeline,
                                         shared.queue);
  }
}

}  // namespace pagewarp::gpu::fwd
