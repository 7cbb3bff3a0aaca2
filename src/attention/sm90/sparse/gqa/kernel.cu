#include "attention/sm90/sparse/gqa/kernel.cuh"

namespace pagewarp::gpu::fwd::sparse::gqa {

void launch_bfloat16(const Call& call, const BlockLists& blocks) {
  launch<__nv_bfloat16>(call, blocks);
}

void launch_float16(const Call& call, const BlockLists& blocks) { launch<__half>(call, blocks); }

void launch_float8(const Call& call, const BlockLists& blocks) { launch<Fp8>(call, blocks); }

}  // namespace pagewarp::gpu::fwd::sparse::gqa
