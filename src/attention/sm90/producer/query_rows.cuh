// What the query warps of both forward kernels read for an item: its rows and its descales.
#pragma once

#include "attention/sm90/common/params.cuh"
#include "pagewarp/device/paged_gather.cuh"

namespace pagewarp::gpu::fwd {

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

PAGEWARP_DEVICE ItemScales read_scales(const Problem& problem, const WorkItem& item) {
  const auto read = [&](const Descale& descale) { return descale_of(descale, item); };
  const float scale = problem.scale * read(problem.q_descale) * read(problem.k_descale);
  return {LogitMap::of(scale, problem.softcap), read(problem.v_descale)};
}

}  // namespace pagewarp::gpu::fwd
