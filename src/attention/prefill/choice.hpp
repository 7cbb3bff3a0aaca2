// Chooses the kernel, the load path and the grid from what the host knows: shapes, never lengths.
// Only the kernel's shape decides a result's bits, and it follows from the widths alone.
#pragma once

#include <string>

#include "plan/problem.hpp"
#include "plan/work_item.hpp"

namespace pagewarp::gpu::prefill {

enum class LoadPath { tma, gather };

struct Choice {
  int shape;  ///< Its row in `kShapes`.
  LoadPath path;
  int box_rows;   ///< For the TMA path.
  Tiling tiling;  ///< A team of 2 is a cluster that multicasts.
  int ctas;
};

/// `sms` are those that the call may use.
Choice choose(const Problem& problem, int sms, int l2_bytes);

std::string describe(const Choice& choice);

}  // namespace pagewarp::gpu::prefill
