// Chooses the kernel, the load path and the grid from what the host knows: shapes, never lengths.
// Under batch invariance only the kernel's shape decides a result's bits, and it follows from the
// widths alone.
#pragma once

#include <string>

#include "plan/problem.hpp"
#include "plan/schedule.hpp"

namespace pagewarp::gpu::fwd {

enum class LoadPath { tma, gather };

struct Choice {
  int shape;  ///< Its row in `kShapes`.
  LoadPath path;
  int box_rows;       ///< For the TMA path.
  Schedule schedule;  ///< A team of 2 is a cluster that multicasts.
};

/// The tiles of the kernel for these widths, with no team, gang or cache.
Tiling plain_tiling(const Problem& problem);

/// `sms` are those that the call may use.
Choice choose(const Problem& problem, int sms, int l2_bytes);

std::string describe(const Choice& choice);

}  // namespace pagewarp::gpu::fwd
