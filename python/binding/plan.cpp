// The operators behind `pagewarp.plan`.
#include <cstdint>

#include "pagewarp/attention.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

constexpr const char* kSchema =
    "plan(Tensor seqused_k, Tensor? cu_seqlens_q, Tensor? cache_leftpad, Tensor(o!) out, "
    "SymInt queries, int group_size, int window_left, int window_right, int chunk) -> ()";

void plan_op(Stack& stack) {
  TorchTensor seqused_k = stack.take_tensor();
  TorchTensor cu_seqlens_q = stack.take_optional_tensor();
  TorchTensor cache_leftpad = stack.take_optional_tensor();
  const TorchTensor out = stack.take_tensor();
  const PlanArgs args{.plan = view_of(out, "out"),
                      .seqused_k = gapless_view_of(seqused_k, "seqused_k"),
                      .cu_seqlens_q = gapless_view_of(cu_seqlens_q, "cu_seqlens_q"),
                      .cache_leftpad = gapless_view_of(cache_leftpad, "cache_leftpad"),
                      .queries = stack.take<int64_t>(),
                      .group_size = stack.take<int64_t>(),
                      .window = {.left = stack.take<int64_t>(), .right = stack.take<int64_t>()},
                      .chunk = stack.take<int64_t>()};
  plan(args, current_stream(args.seqused_k.device));
}

void plan_size_op(Stack& stack) { stack.give(kPlanSize); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  library.def(kSchema);
  library.def("plan_size() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("plan", boxed<plan_op>);
  library.impl("plan_size", boxed<plan_size_op>);
}

}  // namespace pagewarp::binding
