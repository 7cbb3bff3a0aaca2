// The operators behind `pagewarp.sparse_attention`.
#include "pagewarp/sparse_attention.hpp"

#include <optional>
#include <string>
#include <utility>

#include "attention/problem/latent_cache.hpp"
#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

/// What both operators start with. The members take them from the stack in this order.
struct SparseArguments {
  static constexpr const char* kSchema =
      "Tensor q, Tensor cache, Tensor slots, Tensor? counts, Tensor? extra_cache, "
      "Tensor? extra_slots, Tensor? extra_counts, Tensor? qv, Tensor? sinks, float? scale, "
      "int cache_format, bool batch_invariant, int sm_margin, bool return_lse";

  Stack* stack;
  TorchTensor q = stack->take_tensor();
  TorchTensor cache = stack->take_tensor();
  TorchTensor slots = stack->take_tensor();
  TorchTensor counts = stack->take_optional_tensor();
  TorchTensor extra_cache = stack->take_optional_tensor();
  TorchTensor extra_slots = stack->take_optional_tensor();
  TorchTensor extra_counts = stack->take_optional_tensor();
  TorchTensor qv = stack->take_optional_tensor();
  TorchTensor sinks = stack->take_optional_tensor();
  std::optional<float> scale = stack->take<std::optional<double>>();
  CacheFormat cache_format{saturated(stack->take<int64_t>())};
  bool batch_invariant = stack->take<bool>();
  int32_t sm_margin = saturated(stack->take<int64_t>());
  bool return_lse = stack->take<bool>();

  SparseAttentionArgs views() {
    return {.q = view_of(q, "q"),
            .qv = view_of(qv, "qv"),
            .keys = {.cache = view_of(cache, "cache"),
                     .slots = view_of(slots, "slots"),
                     .counts = gapless_view_of(counts, "counts")},
            .extra = {.cache = view_of(extra_cache, "extra_cache"),
                      .slots = view_of(extra_slots, "extra_slots"),
                      .counts = gapless_view_of(extra_counts, "extra_counts")},
            .cache_format = cache_format,
            .scale = scale,
            .sinks = gapless_view_of(sinks, "sinks"),
            .batch_invariant = batch_invariant,
            .sm_margin = sm_margin};
  }
};

/// Allocates the result if `out` is null. Returns the LSE, which has no elements unless asked for.
TorchTensor run(SparseArguments& call, TorchTensor& out) {
  SparseAttentionArgs args = call.views();
  args.out = view_of(out, "out");
  const Device device = args.q.device;
  // This checks the inputs, so it comes before their shapes size the results.
  const Scratch scratch(sparse_attention_workspace_bytes(args), device);
  const int64_t rows = args.q.shape[0];
  const int64_t heads = args.q.shape[1];
  if (!out) {
    args.out = Tensor::contiguous(nullptr, args.q.dtype, device, {rows, heads, kLatentDim});
    out = allocate(args.out);
  }
  if (call.return_lse)
    args.lse = Tensor::contiguous(nullptr, DType::float32, device, {heads, rows});
  TorchTensor lse = call.return_lse ? allocate(args.lse) : allocate_nothing(device);
  sparse_attention(args, scratch.workspace(), current_stream(device));
  return lse;
}

void sparse_attention_op(Stack& stack) {
  SparseArguments call{.stack = &stack};
  TorchTensor out;
  TorchTensor lse = run(call, out);
  stack.give_tensor(std::move(out));
  stack.give_tensor(std::move(lse));
}

void sparse_attention_out_op(Stack& stack) {
  SparseArguments call{.stack = &stack};
  TorchTensor out = stack.take_tensor();
  stack.give_tensor(run(call, out));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string schema = SparseArguments::kSchema;
  library.def(("sparse_attention(" + schema + ") -> (Tensor, Tensor)").c_str());
  library.def(("sparse_attention_out(" + schema + ", Tensor(o!) out) -> Tensor").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("sparse_attention", boxed<sparse_attention_op>);
  library.impl("sparse_attention_out", boxed<sparse_attention_out_op>);
}

}  // namespace pagewarp::binding
