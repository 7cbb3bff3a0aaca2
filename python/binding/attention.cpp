// The attention operators. All three take the same arguments, in the order of `kArguments`.
#include "pagewarp/attention.hpp"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "tensors.hpp"

namespace pagewarp::binding {
namespace {

using torch::stable::detail::from;

constexpr const char* kArguments =
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? seqused_q, Tensor? seqused_k, Tensor? cache_leftpad, Tensor? cache_batch_idx, "
    "Tensor? page_table, bool causal, int window_left, int window_right, int chunk, float? scale, "
    "float softcap, int sm_margin, bool validate, bool return_lse";

/// Takes ownership of the dispatcher's arguments, one after another.
class Stack {
 public:
  explicit Stack(const StableIValue* values) : next_(values) {}

  template <typename T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

 private:
  const StableIValue* next_;
};

/// `kArguments`. All are taken before any is checked, so that a refusal leaks no tensor.
struct Call {
  Stack stack;
  TorchTensor q = stack.take<TorchTensor>();
  TorchTensor k = stack.take<TorchTensor>();
  TorchTensor v = stack.take<TorchTensor>();
  OptionalTensor sinks = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_q = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_k = stack.take<OptionalTensor>();
  OptionalTensor seqused_q = stack.take<OptionalTensor>();
  OptionalTensor seqused_k = stack.take<OptionalTensor>();
  OptionalTensor cache_leftpad = stack.take<OptionalTensor>();
  OptionalTensor cache_batch_idx = stack.take<OptionalTensor>();
  OptionalTensor page_table = stack.take<OptionalTensor>();
  bool causal = stack.take<bool>();
  Window window{.left = stack.take<int64_t>(), .right = stack.take<int64_t>()};
  int64_t chunk = stack.take<int64_t>();
  std::optional<double> scale = stack.take<std::optional<double>>();
  double softcap = stack.take<double>();
  int64_t sm_margin = stack.take<int64_t>();
  bool validate = stack.take<bool>();
  bool return_lse = stack.take<bool>();
};

/// Everything but the results. The views are valid while `call` lives.
AttentionArgs inputs_of(Call& call) {
  using Limits = std::numeric_limits<int32_t>;
  return {
      .q = view_of(call.q, "q"),
      .k = view_of(call.k, "k"),
      .v = view_of(call.v, "v"),
      .cu_seqlens_q = gapless_view_of(call.cu_seqlens_q, "cu_seqlens_q"),
      .cu_seqlens_k = gapless_view_of(call.cu_seqlens_k, "cu_seqlens_k"),
      .seqused_q = gapless_view_of(call.seqused_q, "seqused_q"),
      .seqused_k = gapless_view_of(call.seqused_k, "seqused_k"),
      .cache_leftpad = gapless_view_of(call.cache_leftpad, "cache_leftpad"),
      .cache_batch_idx = gapless_view_of(call.cache_batch_idx, "cache_batch_idx"),
      .page_table = view_of(call.page_table, "page_table"),
      .causal = call.causal,
      .window = call.window,
      .chunk = call.chunk,
      .scale = std::optional<float>(call.scale),
      .softcap = static_cast<float>(call.softcap),
      .sinks = gapless_view_of(call.sinks, "sinks"),
      // Saturated, since wrapping could turn a margin that is refused into one that is not.
      .sm_margin =
          static_cast<int32_t>(std::clamp<int64_t>(call.sm_margin, Limits::min(), Limits::max())),
      .validate = call.validate,
  };
}

Tensor out_shape(const Tensor& q, const Tensor& v) {
  const int64_t width = v.shape[v.rank - 1];
  const auto& size = q.shape;
  if (q.rank == 3) return Tensor::contiguous(nullptr, q.dtype, q.device, {size[0], size[1], width});
  return Tensor::contiguous(nullptr, q.dtype, q.device, {size[0], size[1], size[2], width});
}

Tensor lse_shape(const Tensor& q) {
  const auto& size = q.shape;
  if (q.rank == 3) return Tensor::contiguous(nullptr, DType::float32, q.device, {size[1], size[0]});
  return Tensor::contiguous(nullptr, DType::float32, q.device, {size[0], size[2], size[1]});
}

TorchTensor allocate_floats(size_t count, Device device) {
  Tensor view = Tensor::contiguous(nullptr, DType::float32, device, {static_cast<int64_t>(count)});
  return allocate(view);
}

/// Returns the LSE. Under `torch.compile`, an operator that writes to an argument cannot return an
/// optional, so an LSE that was not asked for is a tensor without elements.
TorchTensor run(AttentionArgs& args, size_t workspace_bytes, bool return_lse) {
  const Device device = args.q.device;
  if (return_lse) args.lse = lse_shape(args.q);
  TorchTensor lse = return_lse ? allocate(args.lse) : allocate_floats(0, device);

  // Freed while the kernel may still run: the allocator reuses it only later on the same stream.
  const TorchTensor workspace =
      allocate_floats((workspace_bytes + sizeof(float) - 1) / sizeof(float), device);
  attention(args, {.data = workspace.data_ptr(), .bytes = workspace_bytes}, current_stream(device));
  return lse;
}

void attention_op(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  Call call{.stack = Stack(stack)};
  AttentionArgs args = inputs_of(call);
  // This checks the inputs, so it comes before their shapes size an allocation.
  const size_t workspace_bytes = attention_workspace_bytes(args);
  args.out = out_shape(args.q, args.v);
  const TorchTensor out = allocate(args.out);
  const TorchTensor lse = run(args, workspace_bytes, call.return_lse);
  stack[0] = from(out);
  stack[1] = from(lse);
}

void attention_out_op(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  Call call{.stack = Stack(stack)};
  const auto out = call.stack.take<TorchTensor>();
  AttentionArgs args = inputs_of(call);
  args.out = view_of(out, "out");
  stack[0] = from(run(args, attention_workspace_bytes(args), call.return_lse));
}

void describe_attention_op(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  Call call{.stack = Stack(stack)};
  stack[0] = from(describe_attention(inputs_of(call)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string arguments = kArguments;
  library.def(("attention(" + arguments + ") -> (Tensor, Tensor)").c_str());
  library.def(("attention_out(" + arguments + ", Tensor(a!) out) -> Tensor").c_str());
  library.def(("describe_attention(" + arguments + ") -> str").c_str());
}

// One kernel for every device, so that those without a back end are refused by argument name.
STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("attention", attention_op);
  library.impl("attention_out", attention_out_op);
  library.impl("describe_attention", describe_attention_op);
}

}  // namespace pagewarp::binding
