// Chooses the kernel and the grid from what the host knows: the tensors' shapes, never the offsets.
// Every kernel adds a sum's terms in the same order, so the choice decides no bit of the result.
#pragma once

#include "gemm/problem/problem.hpp"
#include "gemm/sm90/shapes.hpp"
#include "gemm/sm90/tiling.hpp"

namespace pagewarp::gemm {

/// Which groups a launch is for.
enum class Groups {
  all,
  live,        ///< Those that a survey on the device has listed.
  if_sparse,   ///< The same, or none if the survey finds them crowded.
  if_crowded,  ///< The same, or none if it does not.
};

struct Choice {
  ShapeIndex shape;
  Tiling tiling;
  int clusters;
  Groups groups;
};

Choice choose(const Problem& problem, int sms);

/// The second launch, after a first that is `if_sparse`.
Choice choose_for_crowded(const Problem& problem, int sms);

}  // namespace pagewarp::gemm
