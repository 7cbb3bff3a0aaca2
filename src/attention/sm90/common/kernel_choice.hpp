// What the host has chosen for one forward pass (sm90/choice.hpp), as the kernels read it.
#pragma once

#include "attention/schedule/schedule.hpp"

namespace pagewarp::gpu::fwd {

enum class Kernel { general, decode, single, short_seq };

enum class LoadPath { tma, gather, cluster_gather };

/// Who merges the splits of a tile: a kernel of its own, or the CTA that is last to finish one.
enum class Merger { kernel, last_cta };

struct Choice {
  Kernel kernel;
  int shape;  ///< Its row in that kernel's `kShapes`.
  LoadPath path;
  int box_rows;  ///< For the TMA path.
  Merger merger;
  bool has_margin;
  int sms;            ///< That the call may use. The schedule may leave some idle.
  Schedule schedule;  ///< A cluster of 2 shares its loads.
};

}  // namespace pagewarp::gpu::fwd
