// A call of `sparse_attention` that has passed the host's checks.
#pragma once

#include <array>

#include "attention/problem/key_lists.hpp"
#include "attention/problem/latent_cache.hpp"
#include "attention/problem/problem.hpp"

namespace pagewarp {

struct SlotLists {
  LatentCache cache{};
  KeyLists lists{};
};

struct SparseProblem {
  /// All but the keys: latent attention with the rows as one sequence. Of `k` and `v` it has only
  /// the widths, and those of `q` and `k` are 0 where the value is the whole key.
  Problem rows{};
  /// A row attends to the first's keys and then the second's. One that is absent has empty lists.
  std::array<SlotLists, 2> sources{};
};

}  // namespace pagewarp
