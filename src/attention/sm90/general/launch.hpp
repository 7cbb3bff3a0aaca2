// The general kernel's entry points: one for each `Unit` of its table, and each type that differs
// in its kernels.
#pragma once

#include "attention/sm90/common/call.hpp"

namespace pagewarp::gpu::fwd::general {

void launch_bfloat16(const Call& call);
void launch_float16(const Call& call);
void launch_float8(const Call& call);
void launch_flex_bfloat16(const Call& call);
void launch_flex_float16(const Call& call);

}  // namespace pagewarp::gpu::fwd::general
