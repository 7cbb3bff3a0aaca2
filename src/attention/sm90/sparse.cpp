#include "attention/sm90/sparse.hpp"

#include "attention/sm90/sparse/launch.hpp"
#include "runtime/cuda.hpp"
#include "runtime/workspace_cutter.hpp"

namespace pagewarp::gpu {
namespace {

using fwd::sparse::Call;
namespace gqa = fwd::sparse::gqa;
namespace mla = fwd::sparse::mla;

float* take_states(WorkspaceCutter& cutter, const Problem& problem, const ListTiling& tiling) {
  float* states = nullptr;
  cutter.take(states,
              static_cast<size_t>(most_list_states(problem, tiling)) * state_floats(problem));
  return states;
}

mla::ListUnions take_unions(WorkspaceCutter& cutter, const SparseProblem& problem,
                            const ListTiling& tiling) {
  // A split with no keys reads the block past its list's end.
  mla::ListUnions unions{
      .entries = {}, .counts = {}, .masks = nullptr, .tile_blocks = tiling.blocks + 1};
  if (tiling.tokens == 1) return unions;
  const size_t tiles = ceil_div(static_cast<int>(problem.rows.q.tokens()), tiling.tokens);
  cutter.take(unions.masks, tiles * unions.tile_blocks);
  for (int source = 0; source < 2; ++source) {
    const int top = problem.sources.at(source).lists.top;
    cutter.take(unions.entries[source], tiles * tiling.tokens * top);
    cutter.take(unions.counts[source], top > 0 ? tiles : 0);
  }
  return unions;
}

/// Dequantising a block takes one CTA longer than multiplying it. So where a token's heads make
/// pairs of tiles, a cluster shares that work, and counts as one CTA of twice the rows.
ListTiling slot_tiling(const SparseProblem& problem, int sms) {
  const bool pairs_up = problem.sources[0].cache.format != CacheFormat::plain && sms > 1 &&
                        ceil_div(problem.rows.q.heads, mla::kTileRows) % 2 == 0;
  const int cluster_size = pairs_up ? 2 : 1;
  ListTiling tiling{.rows = cluster_size * mla::kTileRows,
                    .blocks = 0,
                    .ctas = sms / cluster_size,
                    .tokens = union_tokens(problem, mla::kTileRows)};
  for (const SlotLists& source : problem.sources) {
    tiling.blocks += ceil_div(tiling.tokens * source.lists.top, mla::kBlockKeys);
  }
  return tiling;
}

int usable_sms(const Launch& launch) {
  return lesser(hardware_for(launch).sms - launch.sm_margin, kMaxSms);
}

template <class Attend>
void attend_and_merge(const Problem& problem, const ListTiling& tiling, float* states,
                      const Launch& launch, Attend attend) {
  const CurrentDevice current(launch.device);
  const Call call{.problem = problem,
                  .schedule = make_list_schedule(problem, tiling),
                  .states = states,
                  .sms = usable_sms(launch),
                  .has_margin = launch.sm_margin > 0,
                  .stream = static_cast<cudaStream_t>(launch.stream)};
  attend(call);
  if (call.schedule.shared_tiles > 0) launch_merges(call);
}

}  // namespace

size_t slots_workspace_bytes(const SparseProblem& problem) {
  if (problem.rows.batch_invariant) return 0;
  const ListTiling tiling = slot_tiling(problem, kMaxSms);
  WorkspaceCutter cutter(nullptr);
  take_states(cutter, problem.rows, tiling);
  take_unions(cutter, problem, tiling);
  return cutter.bytes();
}

void attend_slots(const SparseProblem& problem, const Launch& launch) {
  const ListTiling tiling = slot_tiling(problem, usable_sms(launch));
  WorkspaceCutter cutter(launch.workspace);
  float* states = take_states(cutter, problem.rows, tiling);
  const mla::ListUnions unions = take_unions(cutter, problem, tiling);
  attend_and_merge(problem.rows, tiling, states, launch, [&](const Call& call) {
    if (tiling.tokens > 1) mla::launch_unions(call, problem.sources, unions);
    mla::launch(call, problem.sources, unions);
  });
}

size_t blocks_workspace_bytes(const Problem& problem) {
  if (problem.batch_invariant) return 0;
  WorkspaceCutter cutter(nullptr);
  take_states(cutter, problem,
              {.rows = fwd::decode::kTileRows, .blocks = 0, .ctas = kMaxSms * gqa::kCtasPerSm});
  return cutter.bytes();
}

void attend_blocks(const Problem& problem, const BlockLists& blocks, const Launch& launch) {
  const int block_keys = fwd::decode::kShapes.at(gqa::shape_for(problem)).block_keys;
  // CTAs spread over all SMs before they pair up, so a margin allows only one for each.
  const ListTiling tiling{
      .rows = fwd::decode::kTileRows,
      .blocks = ceil_div(blocks.lists.top * blocks.block_size, block_keys),
      .ctas = usable_sms(launch) * (launch.sm_margin > 0 ? 1 : gqa::kCtasPerSm)};
  const auto wide = problem.dtype == DType::bfloat16 ? gqa::launch_bfloat16 : gqa::launch_float16;
  const auto run = problem.fp8_cache ? gqa::launch_float8 : wide;
  WorkspaceCutter cutter(launch.workspace);
  attend_and_merge(problem, tiling, take_states(cutter, problem, tiling), launch,
                   [&](const Call& call) { run(call, blocks); });
}

std::string describe_blocks(const Problem& problem, const Launch& launch) {
  using std::to_string;
  hardware_for(launch);
  const fwd::decode::Shape& shape = fwd::decode::kShapes.at(gqa::shape_for(problem));
  return std::string("wgmma lists of blocks") + (problem.fp8_cache ? " over an FP8 cache" : "") +
         ", widths " + to_string(shape.width) + "/" + to_string(shape.width) + ", tiles of " +
         to_string(fwd::decode::kTileRows) + " x " + to_string(shape.block_keys) +
         ", cp.async gather";
}

}  // namespace pagewarp::gpu
