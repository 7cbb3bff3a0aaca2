// What the indexer's two kernels are given, and their entry points.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "indexer/problem/passes.hpp"

namespace pagewarp::gpu::index {

using indexer::Grade;
using indexer::kBlockKeys;

struct Pass {
  indexer::Problem problem;
  int64_t first_token;
  int rows;
  int row_grades;
  Grade* grades;
  int sms;
  bool has_margin;
  bool is_scored;  ///< False if no row can have more keys than it keeps, or the cache has none.

  PAGEWARP_HOST_DEVICE QueryToken token(int row) const { return problem.token(first_token + row); }
  PAGEWARP_HOST_DEVICE Grade* grades_of(int row) const {
    return grades + int64_t{row} * row_grades;
  }
};

/// Writes the grades of every row that sees more keys than it keeps.
void launch_scores(const Pass& pass, cudaStream_t stream);

void launch_top_k(const Pass& pass, cudaStream_t stream);

}  // namespace pagewarp::gpu::index
