// Chooses the kernel, the load path and the grid from what the host knows: shapes, never lengths.
// Under batch invariance only the tiles' sizes decide a result's bits, and they follow from the
// widths alone.
#pragma once

#include <string>

#include "plan/problem.hpp"
#include "plan/schedule.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu::fwd {

enum class Kernel { general, decode };

enum class LoadPath { tma, gather, team_gather };

/// Who joins the pieces of a tile: a kernel of its own, or the share that is last to finish one.
enum class Merger { kernel, last_share };

struct Choice {
  Kernel kernel;
  int shape;  ///< Its row in that kernel's `kShapes`.
  LoadPath path;
  int box_rows;  ///< For the TMA path.
  Merger merger;
  bool has_margin;
  int sms;            ///< That the call may use. The schedule may leave some idle.
  Schedule schedule;  ///< A team of 2 is a cluster that shares its loads.
};

/// A shared prefix is cut to whole blocks of this many keys: the general kernel's.
int prefix_block_keys(const Problem& problem);

/// The tiles of the kernel for a pass, with no team, gang or cache.
Tiling plain_tiling(const Problem& problem);

/// `margin` is less than the SMs.
Choice choose(const Problem& problem, const Hardware& hardware, int margin, Submission submission);

std::string describe(const Choice& choice);

}  // namespace pagewarp::gpu::fwd
