// `append_kv`: check the call, then hand it to the back end of its device.
#include "api/append.hpp"

#include "api/append_contents.hpp"
#include "api/argument.hpp"
#include "attention/cache/launch.hpp"
#include "cpu/cache.hpp"

namespace pagewarp {

void run_append(const AppendProblem& problem, Device device, void* stream) {
  if (device == kCpu) {
    cpu::append(problem);
  } else {
    gpu::append(problem, device, stream);
  }
}

void append_kv(const AppendArgs& args, void* stream) {
  const AppendProblem problem = make_append_problem(args, {});
  const Device device = args.k.device;
  if (validates(device, args.validate)) validate_append(problem, {}, device, stream);
  run_append(problem, device, stream);
}

}  // namespace pagewarp
