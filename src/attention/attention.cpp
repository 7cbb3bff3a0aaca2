// The C++ entry points: check the call, then hand it to the back end of its device.
#include "pagewarp/attention.hpp"

#include "attention/cpu/forward.hpp"
#include "attention/cpu/sparse.hpp"
#include "attention/problem/arguments.hpp"
#include "attention/problem/sparse_arguments.hpp"
#include "attention/sm90/forward.hpp"
#include "attention/sm90/sparse.hpp"
#include "attention/validate.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {
namespace {

size_t gpu_workspace_bytes(const Problem& problem, const BlockLists& blocks) {
  return blocks ? gpu::blocks_workspace_bytes(problem) : gpu::forward_workspace_bytes(problem);
}

}  // namespace

size_t attention_workspace_bytes(const AttentionArgs& args) {
  const Problem problem = make_problem(args, Output::optional);
  const BlockLists blocks = make_block_lists(args, problem);
  return args.q.device != kCpu && problem.q.has_rows() ? gpu_workspace_bytes(problem, blocks) : 0;
}

void attention(const AttentionArgs& args, Workspace workspace, void* stream) {
  const Problem problem = make_problem(args, Output::required);
  const BlockLists blocks = make_block_lists(args, problem);
  if (!problem.q.has_rows()) return;

  if (args.q.device == kCpu) {
    validate_contents(problem);
    const cpu::InstructionSet set = cpu::best_instruction_set();
    blocks ? cpu::attend_blocks(problem, blocks, set) : cpu::forward(problem, set);
    return;
  }

  require_workspace(workspace, gpu_workspace_bytes(problem, blocks));
  const gpu::Launch launch = launch_of(args, workspace, stream);
  if (validates(args.q.device, args.validate)) validate_device_contents(problem, launch);
  blocks ? gpu::attend_blocks(problem, blocks, launch) : gpu::forward(problem, launch);
}

std::string describe_attention(const AttentionArgs& args) {
  const Problem problem = make_problem(args, Output::optional);
  const BlockLists blocks = make_block_lists(args, problem);
  if (!problem.q.has_rows()) return "nothing to run: q has no rows";
  if (args.q.device == kCpu) return cpu::describe_forward(cpu::best_instruction_set());
  const gpu::Launch launch = launch_of(args);
  return blocks ? gpu::describe_blocks(problem, launch) : gpu::describe_forward(problem, launch);
}

}  // namespace pagewarp
