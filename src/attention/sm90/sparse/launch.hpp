// What the host knows of the sparse kernels: their tiles, and their entry points.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "attention/problem/sparse_problem.hpp"
#include "attention/schedule/list_schedule.hpp"
#include "attention/schedule/list_union.hpp"
#include "attention/sm90/decode/shapes.hpp"

namespace pagewarp::gpu::fwd::sparse {

struct Call {
  const Problem& problem;
  ListSchedule schedule;
  float* states;
  int sms;  ///< That the call may use.
  bool has_margin;
  cudaStream_t stream;
};

/// Finishes the shared tiles, after either kernel.
void launch_merges(const Call& call);

namespace mla {

inline constexpr int kTileRows = 64;
inline constexpr int kBlockKeys = 64;

/// For each token of a tile, a bit for each key of a block that it does not list.
struct alignas(16) BlockMasks {
  uint64_t unlisted[kMaxUnionTokens];
};

/// In the workspace: a list of each source for each tile, with room for all its tokens' entries.
struct ListUnions {
  int32_t* entries[2];
  int32_t* counts[2];
  BlockMasks* masks;
  int tile_blocks;

  PAGEWARP_HOST_DEVICE BlockMasks* masks_of(int tile) const {
    return masks + int64_t{tile} * tile_blocks;
  }
};

void launch_unions(const Call& call, const std::array<SlotLists, 2>& sources,
                   const ListUnions& unions);

/// `unions` counts only if a tile has several tokens.
void launch(const Call& call, const std::array<SlotLists, 2>& sources, const ListUnions& unions);

}  // namespace mla

namespace gqa {

inline constexpr int kCtasPerSm = 2;

/// No model with lists has narrower heads, so those run padded and save the build a third.
constexpr bool is_compiled(const decode::Shape& shape) { return shape.width >= 128; }

/// A row of the decode kernel's table.
inline int shape_for(const Problem& problem) {
  const auto* shape = std::ranges::find_if(decode::kShapes, [&](const decode::Shape& candidate) {
    return is_compiled(candidate) && candidate.holds(problem);
  });
  return static_cast<int>(shape - decode::kShapes.begin());
}

void launch_bfloat16(const Call& call, const BlockLists& blocks);
void launch_float16(const Call& call, const BlockLists& blocks);
void launch_float8(const Call& call, const BlockLists& blocks);

}  // namespace gqa
}  // namespace pagewarp::gpu::fwd::sparse
