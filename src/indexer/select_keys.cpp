// The C++ entry points of the indexer: check the call, then hand it to its device's back end.
#include "pagewarp/select_keys.hpp"

#include "indexer/cpu/select_keys.hpp"
#include "indexer/problem/arguments.hpp"
#include "indexer/sm90/select_keys.hpp"
#include "indexer/validate.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

size_t select_keys_workspace_bytes(const SelectKeysArgs& args) {
  const indexer::Problem problem = indexer::make_problem(args, Output::optional);
  return args.q.device != kCpu && problem.q.has_rows() ? gpu::select_keys_workspace_bytes(problem)
                                                       : 0;
}

void select_keys(const SelectKeysArgs& args, Workspace workspace, void* stream) {
  const indexer::Problem problem = indexer::make_problem(args, Output::required);
  if (args.q.device == kCpu) {
    indexer::validate_contents(problem);
    cpu::select_keys(problem, cpu::best_instruction_set());
    return;
  }
  if (!problem.q.has_rows()) return;

  require_workspace(workspace, gpu::select_keys_workspace_bytes(problem));
  const gpu::Launch launch = launch_of(args, workspace, stream);
  if (validates(args.q.device, args.validate)) indexer::validate_device_contents(problem, launch);
  gpu::select_keys(problem, launch);
}

}  // namespace pagewarp
