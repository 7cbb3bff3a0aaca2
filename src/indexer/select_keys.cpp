// The C++ entry points of the indexer. Its checks refuse CUDA tensors.
#include "pagewarp/select_keys.hpp"

#include "indexer/cpu/select_keys.hpp"
#include "indexer/problem/arguments.hpp"
#include "indexer/validate.hpp"

namespace pagewarp {

size_t select_keys_workspace_bytes(const SelectKeysArgs& args) {
  indexer::make_problem(args, Output::optional);
  return 0;
}

void select_keys(const SelectKeysArgs& args, Workspace /*workspace*/, void* /*stream*/) {
  const indexer::Problem problem = indexer::make_problem(args, Output::required);
  indexer::validate_contents(problem);
  cpu::select_keys(problem, cpu::best_instruction_set());
}

}  // namespace pagewarp
