// Block-sparse GQA, for prefill and decode. Each token has keys of its own, so every tile is a
// decode step: this is the decode kernel's consumer and query warp, behind other loaders and the
// lists' static tile scheduler.
#pragma once

#include <cstddef>

#include "attention/problem/listed_token.hpp"
#include "attention/sm90/decode/barriers.cuh"
#include "attention/sm90/decode/consumer.cuh"
#include "attention/sm90/decode/output.cuh"
#include "attention/sm90/decode/queries.cuh"
#include "attention/sm90/sparse/gqa/listed_keys.cuh"
#include "attention/sm90/sparse/launch.hpp"
#include "attention/sm90/sparse/live_entries.cuh"
#include "runtime/cuda.hpp"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::fwd::sparse::gqa {

static_assert(kCtasPerSm == decode::kRoles.ctas_per_sm);

template <class Stored, int kShapeIndex>
struct Config : decode::Config<Stored, kShapeIndex> {
  using Queue = ItemQueue<ListedItem, 4>;
};

struct ListParams {
  Params call;
  KeyLists lists;
  Divisor block_size;
  ListSchedule schedule;
};

PAGEWARP_DEVICE ListedItem make_item(const ListParams& params, const ListPart& part,
                                     int block_keys) {
  const Problem& problem = params.call.problem;
  ListedItem item{params.schedule.item(part.tile, part.result_state), {}, {}, params.block_size};
  const Slot query{item.sequence.entry, item.sequence.queries.offset};
  const ListedToken token =
      ListedToken::read(problem, QueryToken::at(problem.queries, problem.batch, query));
  item.sequence = token.sequence;
  item.sequence.queries.length = 1;  // A merge reads the states of a padding token too.
  item.visible_slots = token.visible;
  item.list = params.lists.of(query, item.kv_head);
  item.list.size = token.visible.empty() ? 0 : live_entries(item.list);
  item.blocks = params.schedule.blocks_of(
      part, ceil_div(item.list.size * params.block_size.value(), block_keys));
  return item;
}

template <class Config>
PAGEWARP_DEVICE void schedule_tiles(const ListParams& params, typename Config::Queue& queue) {
  PipelineWriter writer(queue.pipeline);
  const auto publish = [&](const ListedItem& item) {
    const auto [stage, full] = writer.acquire();
    if (lane_index() == 0) queue.items[stage] = item;
    full.arrive_as_warp();
  };
  ptx::wait_for_earlier_grids();
#pragma unroll 1
  for (int index = 0; index < params.schedule.parts(blockIdx.x); ++index) {
    publish(make_item(params, params.schedule.part(blockIdx.x, index), Config::kShape.block_keys));
  }
  publish({});
}

template <class Config>
__global__ void __launch_bounds__(decode::kThreads, kCtasPerSm)
    sparse_gqa_kernel(const __grid_constant__ ListParams params) {
  auto& shared = shared_memory<decode::SharedMemory<Config>>();
  const Problem& problem = params.call.problem;
  allow_next_grid_unless(params.call.has_margin);
  if (threadIdx.x == 0) decode::init_barriers(params.call, shared);
  __syncthreads();  // The scheduler waits for earlier grids, and the others for its first item.

  const int warp = warp_index();
  if (warp >= kWarpgroupWarps) {
    ptx::grow_registers<decode::kRoles.consumer_registers()>();
    decode::Consumer<Config> consumer(params.call, shared);
    shared.queue.for_each([&](const ListedItem& item) {
      consumer.attend(
          item, [&](auto& scores, int block) { mask_listed(scores, item, block); },
          [&](auto& output, const auto& totals) {
            decode::write_output<Config>(params.call, item, item.result_state, output, totals);
          });
    });
    return;
  }
  ptx::shrink_registers<decode::kRoles.server_registers>();
  if (warp == 0) {
    schedule_tiles<Config>(params, shared.queue);
  } else if (warp == 1) {
    decode::QueryLoader<Config> loader(problem, shared);
    shared.queue.for_each([&](const WorkItem& item) {
      loader.load(item, [&](int row) { return decode::used_query(problem, item, row); });
    });
  } else if (warp == 2) {
    load_listed<Config, Operand::keys>(problem, shared.keys, shared.key_pipeline, shared.queue);
  } else {
    load_listed<Config, Operand::values>(problem, shared.values, shared.value_pipeline,
                                         shared.queue);
  }
}

inline ListParams make_list_params(const Call& call, const BlockLists& blocks) {
  const Problem& problem = call.problem;
  ListParams params{{}, blocks.lists, Divisor(blocks.block_size), call.schedule};
  params.call.path = LoadPath::gather;
  params.call.has_margin = call.has_margin;
  params.call.problem = problem;
  params.call.logits = LogitMap::of(problem.scale, problem.softcap);
  params.call.schedule.tiling.cluster_size = 1;
  params.call.states = States::of(problem, call.states);
  return params;
}

template <class Stored>
void launch(const Call& call, const BlockLists& blocks) {
  with_row<decode::kShapes.size()>(shape_for(call.problem), [&]<size_t kRow>() {
    constexpr decode::Shape kShape = decode::kShapes[kRow];
    if constexpr (is_compiled(kShape) &&
                  (sizeof(Stored) == 1) == (kShape.cache == decode::Cache::fp8)) {
      using Chosen = Config<Stored, kRow>;
      static_assert(sizeof(decode::SharedMemory<Chosen>) <= decode::kSharedBytes);
      launch_with_shared<sparse_gqa_kernel<Chosen>, decode::SharedMemory<Chosen>>(
          {.ctas = call.schedule.ctas, .threads = decode::kThreads}, make_list_params(call, blocks),
          call.stream);
    }
  });
}

}  // namespace pagewarp::gpu::fwd::sparse::gqa
