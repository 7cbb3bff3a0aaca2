// Rows that see no key, such as a CUDA graph's padding. As work items they would cost as much as
// short sequences, so the tile scheduler writes them itself while the other warps are at work.
#pragma once

#include "attention/schedule/cascade.hpp"
#include "attention/sm90/common/row_state.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::fwd::decode {

template <class Out>
PAGEWARP_DEVICE void write_empty_token(const Problem& problem, Slot slot) {
  const int runs = problem.out.width * sizeof(Out) / sizeof(uint4);
#pragma unroll 1
  for (int index = lane_index(); index < problem.out.heads * runs; index += kWarpThreads) {
    const int head = index / runs;
    reinterpret_cast<uint4*>(problem.out.row(slot, head))[index % runs] = {};
    if (index % runs == 0 && problem.lse.data != nullptr) {
      problem.lse.at(slot, head) = finish_row<Out>(problem, RowTotal::of_no_keys(), head).lse;
    }
  }
  __syncwarp();
}

/// The part of `cta`, which is one of `ctas`. A whole warp makes the call, and each lane looks at a
/// sequence. The batch's are dealt to the CTAs, and the padding around them a token at a time.
template <class Out>
PAGEWARP_DEVICE void write_empty_rows(const Problem& problem, int cta, int ctas) {
  if (problem.prefix.is_this_pass) return;
  const int paddings = sequence_count(problem) - problem.batch;
#pragma unroll 1
  for (int first = -paddings; cta + first * ctas < problem.batch; first += kWarpThreads) {
    const int turn = first + lane_index();
    const int index = turn < 0 ? problem.batch - 1 - turn : cta + turn * ctas;
    const bool exists = turn < 0 || index < problem.batch;
    const Sequence sequence = exists ? read_sequence(problem, index) : Sequence{};
    Range own = empty_rows(sequence);
    if (turn < 0) own.begin += cta;
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, !own.empty()); left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const Range tokens = from_lane(own, lane);
      const int page = from_lane(sequence.q_page(problem), lane);
#pragma unroll 1
      for (int token = tokens.begin; token < tokens.end; token += first + lane < 0 ? ctas : 1) {
        write_empty_token<Out>(problem, {page, token});
      }
    }
  }
}

}  // namespace pagewarp::gpu::fwd::decode
