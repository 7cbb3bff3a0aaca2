// The float16 kernels of a build that leaves out the five that take longest to compile.
#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/decode/launch.hpp"
#include "attention/sm90/general/launch.hpp"
#include "gemm/sm90/launch.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

[[noreturn]] void refuse_float16(const char* name) {
  refuse(name, " is float16, but pagewarp was built with PAGEWARP_FLOAT16=OFF; expected bfloat16");
}

}  // namespace

void gpu::fwd::general::launch_float16(const Call& /*call*/) { refuse_float16("q"); }
void gpu::fwd::general::launch_flex_float16(const Call& /*call*/) { refuse_float16("q"); }
void gpu::fwd::decode::launch_float16(const Call& /*call*/, const Cascade& /*cascade*/) {
  refuse_float16("q");
}
void gpu::bwd::launch_float16(const Call& /*call*/, cudaStream_t /*stream*/) {
  refuse_float16("q");
}
void gemm::launch_float16(const Call& /*call*/) { refuse_float16("a"); }

}  // namespace pagewarp
