#include "attention/problem/backward_arguments.hpp"

#include <limits>
#include <utility>

#include "attention/problem/common_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

/// `model` has passed the forward call's checks, so a tensor of its shape is within every limit.
PagedTensor as_gradient(const Argument& gradient, const Argument& model, const char* axes) {
  constexpr int kAny = std::numeric_limits<int>::max();
  gradient.require_shape_but_width(model, model.size(-1), axes);
  gradient.require_dtype_of(model);
  gradient.require_device_of(model);
  return gradient.as_paged({.pages = "sequences",
                            .max_pages = kAny,
                            .tokens = "tokens",
                            .max_tokens = kAny,
                            .max_heads = kAny,
                            .max_width = kAny});
}

PagedTensor as_result(const Argument& gradient, const Argument& model, const char* axes) {
  const PagedTensor tensor = as_gradient(gradient, model, axes);
  gradient.require_no_overlap();
  return tensor;
}

void* sinks_gradient_data(const Argument& gradient, const Argument& sinks) {
  if (!sinks) refuse("grad_sinks is given without sinks; expected both, or no grad_sinks");
  gradient.require_shape({sinks.size(0)}, "that of sinks");
  gradient.require_dtype_of(sinks);
  gradient.require_device_of(sinks);
  gradient.require_contiguous_rows();
  return gradient.data<void>();
}

void require_backward_kernel(const Argument& tensor) {
  if (tensor.is_fp8()) {
    refuse(tensor.name(),
           " has dtype float8_e4m3, which has no backward pass; expected bfloat16 or float16");
  }
  if (tensor.size(-1) > kMaxBackwardHeadDim) {
    refuse(tensor.name(), " has head dimension ", tensor.size(-1),
           ", which has no backward pass; expected at most ", kMaxBackwardHeadDim);
  }
}

/// The forward pass cuts q and k in two where v is the first columns of k. The backward pass takes
/// them whole, and gives k and v a gradient each.
void rejoin_latent_columns(Problem& problem) {
  const int width = problem.qv.width + problem.q.width;
  problem.q = std::exchange(problem.qv, {});
  problem.k = problem.v;
  problem.q.width = problem.k.width = width;
  problem.keys_hold_values = false;
}

}  // namespace

Problem make_differentiable_problem(const AttentionArgs& forward, Output output) {
  // Either lets several sequences read one key, whose gradient they would all have to write.
  if (forward.page_table) {
    refuse("page_table is given, which has no backward pass; expected dense or packed keys");
  }
  if (forward.cache_batch_idx) {
    refuse("cache_batch_idx is given, which has no backward pass; expected a row of k for each ",
           "sequence");
  }
  if (forward.qv) refuse("qv is given, which has no backward pass; expected none");
  if (forward.tree_mask) refuse("tree_mask is given, which has no backward pass; expected none");
  if (forward.block_indices || forward.block_size != 0) {
    refuse(forward.block_indices ? "block_indices" : "block_size",
           " is given, which has no backward pass; expected none");
  }
  AttentionArgs plain = forward;
  plain.max_seqlen_q = 0;
  plain.shared_prefix_len = 0;
  plain.batch_invariant = false;
  plain.plan = {};
  plain.prefixes = {};
  Problem problem = make_problem(plain, output);
  require_backward_kernel({"k", forward.k});
  require_backward_kernel({"v", forward.v});
  if (problem.keys_hold_values) rejoin_latent_columns(problem);
  return problem;
}

BackwardProblem make_backward_problem(const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  BackwardProblem problem{make_differentiable_problem(forward, Output::required)};
  if (!forward.lse) refuse("lse is absent; expected the one that the forward call wrote");

  const Argument q("q", forward.q);
  problem.grad_out = as_gradient({"grad_out", args.grad_out}, {"out", forward.out}, "that of out");
  if (args.grad_lse) problem.grad_lse = as_lse({"grad_lse", args.grad_lse}, q);
  problem.grad_q = as_result({"grad_q", args.grad_q}, q, "that of q");
  problem.grad_k = as_result({"grad_k", args.grad_k}, {"k", forward.k}, "that of k");
  problem.grad_v = as_result({"grad_v", args.grad_v}, {"v", forward.v}, "that of v");
  if (const Argument gradient{"grad_sinks", args.grad_sinks}) {
    problem.grad_sinks = sinks_gradient_data(gradient, {"sinks", forward.sinks});
  }
  problem.deterministic = args.deterministic;
  return problem;
}

}  // namespace pagewarp
