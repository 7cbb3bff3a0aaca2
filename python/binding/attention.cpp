// The attention operators: one for each group of options, and its twin that writes to `out`.
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "attention/problem/arguments.hpp"
#include "attention_arguments.hpp"
#include "runtime/widths.hpp"
#include "scratch.hpp"

namespace pagewarp::binding {
namespace {

Tensor out_shape(const Tensor& q, const Tensor& v) {
  const DType dtype = out_dtype(q.dtype);
  const int64_t width = padded_width(v.shape[v.rank - 1]);
  const auto& size = q.shape;
  if (q.rank == 3) return Tensor::contiguous(nullptr, dtype, q.device, {size[0], size[1], width});
  return Tensor::contiguous(nullptr, dtype, q.device, {size[0], size[1], size[2], width});
}

Tensor lse_shape(const Tensor& q) {
  const auto& size = q.shape;
  if (q.rank == 3) return Tensor::contiguous(nullptr, DType::float32, q.device, {size[1], size[0]});
  return Tensor::contiguous(nullptr, DType::float32, q.device, {size[0], size[2], size[1]});
}

/// Under `torch.compile`, an operator that writes to an argument cannot return an optional, so an
/// LSE that was not asked for is a tensor without elements.
TorchTensor allocate_lse(AttentionArgs& args, bool wanted) {
  if (wanted) return allocate(args.lse = lse_shape(args.q));
  return allocate_nothing(args.q.device);
}

enum class Out { allocated, given };

/// Returns `out` unless it is given, and the LSE unless the options cannot ask for one.
template <Group kLast, Out kOut, Flex kFlex = Flex::without>
void attention_op(Stack& stack) {
  constexpr bool kAppends = kLast == Group::new_tokens;
  AttentionArguments arguments(stack, {.last = kLast, .flex = kFlex});
  TorchTensor out = kOut == Out::given ? stack.take_tensor() : nullptr;
  AttentionCall& call = arguments.views();
  AttentionArgs& args = call;
  const NewTokens& tokens = call;
  args.out = view_of(out, "out");

  // This checks the inputs, so it comes before their shapes size an allocation.
  size_t workspace_bytes = 0;
  if constexpr (kAppends) {
    workspace_bytes = append_and_attend_workspace_bytes(args, tokens);
  } else {
    workspace_bytes = attention_workspace_bytes(args);
  }
  if (kOut == Out::allocated) out = allocate(args.out = out_shape(args.q, args.v));
  TorchTensor lse;
  if (kLast != Group::common) lse = allocate_lse(args, call.return_lse);
  const Scratch scratch(workspace_bytes, args.q.device);

  void* stream = current_stream(args.q.device);
  if constexpr (kAppends) {
    append_and_attend(args, tokens, scratch.workspace(), stream);
  } else {
    attention(args, scratch.workspace(), stream);
  }
  if (kOut == Out::allocated) stack.give_tensor(std::move(out));
  if (lse) stack.give_tensor(std::move(lse));
}

template <Flex kFlex>
void describe_attention_op(Stack& stack) {
  AttentionArguments arguments(stack, {.last = Group::uncommon, .flex = kFlex});
  stack.give(as_bytes(describe_attention(arguments.views())));
}

template <Flex kFlex>
void implement(auto& library) {
  const auto impl = [&](const char* base, auto kernel) {
    library.impl(AttentionArguments::name(base, kFlex).c_str(), kernel);
  };
  impl("attention", boxed<attention_op<Group::uncommon, Out::allocated, kFlex>>);
  impl("attention_out", boxed<attention_op<Group::uncommon, Out::given, kFlex>>);
  impl("append_and_attend", boxed<attention_op<Group::new_tokens, Out::allocated, kFlex>>);
  impl("append_and_attend_out", boxed<attention_op<Group::new_tokens, Out::given, kFlex>>);
  impl("describe_attention", boxed<describe_attention_op<kFlex>>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const auto def = [&](const char* base, Groups groups, const std::string& rest) {
    const std::string name = AttentionArguments::name(base, groups.flex);
    library.def((name + "(" + AttentionArguments::schema(groups) + rest).c_str());
  };
  const std::string out = ", Tensor(o!) out";
  def("common_attention", {.last = Group::common}, ") -> Tensor");
  def("common_attention_out", {.last = Group::common}, out + ") -> ()");
  for (const Flex flex : {Flex::without, Flex::with}) {
    const Groups reading{.last = Group::uncommon, .flex = flex};
    const Groups appending{.last = Group::new_tokens, .flex = flex};
    def("attention", reading, ") -> (Tensor, Tensor)");
    def("attention_out", reading, out + ") -> Tensor");
    def("append_and_attend", appending, ") -> (Tensor, Tensor)");
    def("append_and_attend_out", appending, out + ") -> Tensor");
    def("describe_attention", reading, ") -> int[]");
  }
}

// One kernel for every device, so that those without a back end are refused by argument name.
STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("common_attention", boxed<attention_op<Group::common, Out::allocated>>);
  library.impl("common_attention_out", boxed<attention_op<Group::common, Out::given>>);
  implement<Flex::without>(library);
  implement<Flex::with>(library);
}

}  // namespace pagewarp::binding
