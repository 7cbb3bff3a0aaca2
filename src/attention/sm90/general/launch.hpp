// The general kernel's entry points, one translation unit for each type of queries, with and
// without `Serves::flex`.
#pragma once

#include "attention/sm90/common/call.hpp"

namespace pagewarp::gpu::fwd::general {

void launch_bfloat16(const Call& call);
void launch_float16(const Call& call);
void launch_float8(const Call& call);
void launch_flex_bfloat16(const Call& call);
void launch_flex_float16(const Call& call);

}  // namespace pagewarp::gpu::fwd::general
