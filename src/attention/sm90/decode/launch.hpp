// The decode kernel's entry points, one translation unit for each type of cache.
#pragma once

#include "attention/schedule/cascade.hpp"
#include "attention/sm90/common/call.hpp"

namespace pagewarp::gpu::fwd::decode {

void launch_bfloat16(const Call& call, const Cascade& cascade);
void launch_float16(const Call& call, const Cascade& cascade);
void launch_float8(const Call& call, const Cascade& cascade);

}  // namespace pagewarp::gpu::fwd::decode
