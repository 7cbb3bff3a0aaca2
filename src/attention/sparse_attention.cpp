// The C++ entry points of sparse attention: check the call, then hand it to its device's back end.
#include "pagewarp/sparse_attention.hpp"

#include "attention/cpu/sparse.hpp"
#include "attention/problem/sparse_arguments.hpp"
#include "attention/sm90/sparse.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

size_t sparse_attention_workspace_bytes(const SparseAttentionArgs& args) {
  const SparseProblem problem = make_sparse_problem(args, Output::optional);
  return args.q.device != kCpu && problem.rows.q.has_rows() ? gpu::slots_workspace_bytes(problem)
                                                            : 0;
}

void sparse_attention(const SparseAttentionArgs& args, Workspace workspace, void* stream) {
  const SparseProblem problem = make_sparse_problem(args, Output::required);
  if (!problem.rows.q.has_rows()) return;
  if (args.q.device == kCpu) {
    cpu::attend_slots(problem, cpu::best_instruction_set());
    return;
  }
  require_workspace(workspace, gpu::slots_workspace_bytes(problem));
  gpu::attend_slots(problem, launch_of(args, workspace, stream));
}

}  // namespace pagewarp
