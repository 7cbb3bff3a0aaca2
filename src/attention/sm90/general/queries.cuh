// The general kernel's query warp. It brings each consumer's rows by TMA, or gathers them.
#pragma once

#include <cstdint>

#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/row_boxes.cuh"
#include "attention/sm90/producer/query_rows.cuh"
#include "pagewarp/device/paged_gather.cuh"

namespace pagewarp::gpu::fwd::general {

template <class Config>
inline constexpr int kQueryArrivals =
    kWarpThreads * (Config::kLatent ? 1 + Config::kValueParts : 1) + Config::kScalesComeWithQueries;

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

      if constexpr (Config::kLatent) {
#pragma unroll 1
        for (int part = 0; part < Config::kValueParts; ++part) {
          load_rows(params, problem.qv, params.latent_query_map, item, 0,
                    part * Config::kValueColumns, shared.latent_queries[part], pipeline.full[0]);
        }
      }
      if constexpr (Config::kScalesComeWithQueries) {
        shared.scales[consumer] = read_scales(problem, item);
        pipeline.full[0].arrive_as_warp();
      }
    }
  });
}

}  // namespace pagewarp::gpu::fwd::general
