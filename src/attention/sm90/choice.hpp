// Chooses the kernel, the load path and the grid from what the host knows: shapes, never lengths.
// Under batch invariance only the tiles' sizes decide a result's bits, and they follow from the
// widths alone.
#pragma once

#include <cstddef>
#include <string>

#include "attention/problem/cache_write.hpp"
#include "attention/problem/problem.hpp"
#include "attention/schedule/cascade.hpp"
#include "attention/sm90/common/kernel_choice.hpp"
#include "runtime/launch.hpp"

namespace pagewarp::gpu::fwd {

/// A shared prefix is cut to whole blocks of this many keys: the general kernel's, or more than
/// the prefix has if a pass of its own would save too few reads to pay.
int prefix_block_keys(const Problem& problem);

/// The most blocks that a custom mask leaves an item, or 0 if the call lists none.
int list_capacity(const Problem& problem);

/// Room for every route that a hint can choose, so that one workspace serves any step of a shape.
size_t most_state_bytes(const Problem& problem);

/// `margin` is less than the SMs.
Choice choose(const Problem& problem, const Hardware& hardware, int margin, Submission submission);

/// Whether the call's kernel can make `write` itself.
bool folds_write(const Problem& problem, const CacheWrite& write);

/// It has no tree where the choice shares no prefixes.
Cascade cascade_for(const Problem& problem, const Choice& choice);

std::string describe(const Choice& choice);

}  // namespace pagewarp::gpu::fwd
