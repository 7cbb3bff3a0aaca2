// The C++ entry points of sparse attention. Its checks refuse CUDA tensors.
#include "pagewarp/sparse_attention.hpp"

#include "attention/cpu/sparse.hpp"
#include "attention/problem/sparse_arguments.hpp"

namespace pagewarp {

size_t sparse_attention_workspace_bytes(const SparseAttentionArgs& args) {
  make_sparse_problem(args, Output::optional);
  return 0;
}

void sparse_attention(const SparseAttentionArgs& args, Workspace /*workspace*/, void* /*stream*/) {
  cpu::attend_slots(make_sparse_problem(args, Output::required), cpu::best_instruction_set());
}

}  // namespace pagewarp
