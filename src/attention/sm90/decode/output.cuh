// Where a decode item's transposed sums go: to `out` and the LSE, or to states. A thread has single
// elements of its queries' rows, but eight lanes together still fill a sector of a state.
#pragma once

#include "attention/sm90/common/output.cuh"
#include "attention/sm90/decode/products.cuh"
#include "attention/sm90/decode/softmax.cuh"

namespace pagewarp::gpu::fwd::decode {

/// Calls `visit(sum, column)` for what the thread has of its query `c`.
template <class Config, int kSlabs, class Visit>
PAGEWARP_DEVICE void for_each_sum(Slab (&output)[kSlabs], int c, Visit visit) {
  PAGEWARP_UNROLL
  for (int i = 0; i < kSlabs * kRowsPerThread; ++i) {
    const int slab = i / kRowsPerThread;
    visit(output[slab](i % kRowsPerThread, c), output_column<Config>(slab, i % kRowsPerThread));
  }
}

template <class Config, int kSlabs>
PAGEWARP_DEVICE void write_state(const States& states, int state, bool used, int c,
                                 Slab (&output)[kSlabs], RowTotal total) {
  float* sums = states.sums(state);
  ptx::store_if(used && fragment_row(0) == 0, states.total(state), {total.reference, total.sum});
  for_each_sum<Config>(output, c, [&](float sum, int column) {
    ptx::store_if(used && column < states.width, sums + column, sum);
  });
}

/// Finishes the thread's query `c`. The whole warp makes the call.
template <class Config, int kSlabs>
PAGEWARP_DEVICE void write_query(const Params& params, const WorkItem& item, int result_state,
                                 int c, Slab (&output)[kSlabs], RowTotal total) {
  using Out = typename Config::Out;
  const Problem& problem = params.problem;
  const int row = fragment_column(c);
  const bool used = row < item.used_rows(problem);
  const bool writes_total = fragment_row(0) == 0;

  if (item.prior_state != kNoState) {
    const int prior = prior_state_of(problem, item, row);
    const float* earlier = params.states.sums(prior);
    const Fold fold = total.follow(params.states.read_total(prior));
    for_each_sum<Config>(output, c,
                         [&](float& sum, int column) { sum = fold(earlier[column], sum); });
  }

  if (result_state != kNoState) {
    return write_state<Config>(params.states, result_state + row, used, c, output, total);
  }

  const bool reserved = row < item.reserved_rows(problem);
  const QueryRow place = item.locate(problem, row);
  const RowResult result =
      finish_row<Out>(problem, used ? total : RowTotal::of_no_keys(), place.head);
  ptx::store_if(reserved && writes_total && problem.lse.data != nullptr,
                &problem.lse.at(place.slot, place.head), result.lse);
  auto* elements = reinterpret_cast<uint16_t*>(problem.out.row(place.slot, place.head));
  for_each_sum<Config>(output, c, [&](float sum, int column) {
    // A NaN among an empty row's sums would survive the factor.
    const uint32_t rounded =
        pack_as<Out>(problem.dtype, result.factor == 0 ? 0 : sum * result.factor, 0);
    ptx::store_if(reserved && column < problem.out.width, elements + column,
                  static_cast<uint16_t>(rounded));
  });
}

/// `result_state` stands in for the item's.
template <class Config, int kSlabs>
PAGEWARP_DEVICE void write_output(const Params& params, const WorkItem& item, int result_state,
                                  Slab (&output)[kSlabs], const PerQuery<RowTotal>& totals) {
  // A pair of each thread's queries covers this many of the tile's.
  constexpr int kRowsPerPair = 8;
  PAGEWARP_UNROLL
  for (int c = 0; c < kOwnQueries; ++c) {
    if (c / 2 * kRowsPerPair >= item.reserved_rows(params.problem)) return;
    write_query<Config>(params, item, result_state, c, output, totals.of[c]);
  }
}

}  // namespace pagewarp::gpu::fwd::decode
