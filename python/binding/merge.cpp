// The operator behind `pagewarp.merge_states`.
#include "pagewarp/merge.hpp"

#include <string>
#include <vector>

#include "runtime/refuse.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

// If `stacked`, each list holds one tensor with the parts on its first axis. Slicing that in Python
// would cost microseconds a part.
constexpr const char* kSchema =
    "merge_states(Tensor[] outs, Tensor[] lses, bool stacked, Tensor(o!) out, Tensor(l!) lse) -> "
    "()";

std::vector<Tensor> views_of(const std::vector<TorchTensor>& tensors, bool stacked,
                             const std::string& name) {
  if (stacked) return unstacked_views_of(tensors.at(0), name, kMaxMergeParts);
  std::vector<Tensor> views;
  views.reserve(tensors.size());
  for (const TorchTensor& tensor : tensors) {
    views.push_back(view_of(tensor, name + "[" + std::to_string(views.size()) + "]"));
  }
  return views;
}

void merge_states_op(Stack& stack) {
  const std::vector<TorchTensor> outs = stack.take_tensors();
  const std::vector<TorchTensor> lses = stack.take_tensors();
  const bool stacked = stack.take<bool>();
  const TorchTensor out = stack.take_tensor();
  const TorchTensor lse = stack.take_tensor();

  const std::vector<Tensor> out_views = views_of(outs, stacked, "outs");
  const std::vector<Tensor> lse_views = views_of(lses, stacked, "lses");
  if (lse_views.size() != out_views.size()) {
    refuse("lses has ", lse_views.size(), " entries; expected ", out_views.size(), ", as outs has");
  }
  std::vector<AttentionState> parts(out_views.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = {.out = out_views[i], .lse = lse_views[i]};
  const MergeArgs args{.parts = parts, .out = view_of(out, "out"), .lse = view_of(lse, "lse")};
  merge_states(args, current_stream(args.out.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) { library.def(kSchema); }

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("merge_states", boxed<merge_states_op>);
}

}  // namespace pagewarp::binding
