// The entry point of the kernel for a single decoding sequence.
#pragma once

#include "attention/problem/cache_write.hpp"
#include "attention/sm90/common/call.hpp"

namespace pagewarp::gpu::fwd::single {

void launch(const Call& call, const CacheWrite& write);

}  // namespace pagewarp::gpu::fwd::single
