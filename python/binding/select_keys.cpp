// The operators behind `pagewarp.select_keys`.
#include "pagewarp/select_keys.hpp"

#include <string>
#include <utility>

#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

/// What both operators start with. The members take them from the stack in this order.
struct IndexerArguments {
  static constexpr const char* kSchema =
      "Tensor q, Tensor cache, Tensor weights, int top, Tensor page_table, Tensor? seqused_k, "
      "Tensor? cu_seqlens_q, Tensor? row_lengths, bool return_positions, int sm_margin, "
      "bool validate";

  Stack* stack;
  TorchTensor q = stack->take_tensor();
  TorchTensor cache = stack->take_tensor();
  TorchTensor weights = stack->take_tensor();
  int32_t top = saturated(stack->take<int64_t>());
  TorchTensor page_table = stack->take_tensor();
  TorchTensor seqused_k = stack->take_optional_tensor();
  TorchTensor cu_seqlens_q = stack->take_optional_tensor();
  TorchTensor row_lengths = stack->take_optional_tensor();
  bool return_positions = stack->take<bool>();
  int32_t sm_margin = saturated(stack->take<int64_t>());
  bool validate = stack->take<bool>();

  SelectKeysArgs views() {
    return {.q = view_of(q, "q"),
            .cache = view_of(cache, "cache"),
            .weights = view_of(weights, "weights"),
            .top = top,
            .page_table = view_of(page_table, "page_table"),
            .cu_seqlens_q = gapless_view_of(cu_seqlens_q, "cu_seqlens_q"),
            .seqused_k = gapless_view_of(seqused_k, "seqused_k"),
            .row_lengths = view_of(row_lengths, "row_lengths"),
            .return_positions = return_positions,
            .sm_margin = sm_margin,
            .validate = validate};
  }
};

/// Allocates the result if `out` is null.
void run(IndexerArguments& call, TorchTensor& out) {
  SelectKeysArgs args = call.views();
  args.out = view_of(out, "out");
  const Device device = args.q.device;
  // This checks the inputs, so it comes before their shapes size the result.
  const Scratch scratch(select_keys_workspace_bytes(args), device);
  if (!out) {
    Tensor shape = args.weights;
    shape.dtype = DType::int32;
    shape.shape[shape.rank - 1] = args.top;
    out = allocate(args.out = contiguous_like(shape));
  }
  select_keys(args, scratch.workspace(), current_stream(device));
}

void select_keys_op(Stack& stack) {
  IndexerArguments call{.stack = &stack};
  TorchTensor out;
  run(call, out);
  stack.give_tensor(std::move(out));
}

void select_keys_out_op(Stack& stack) {
  IndexerArguments call{.stack = &stack};
  TorchTensor out = stack.take_tensor();
  run(call, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string schema = IndexerArguments::kSchema;
  library.def(("select_keys(" + schema + ") -> Tensor").c_str());
  library.def(("select_keys_out(" + schema + ", Tensor(o!) out) -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("select_keys", boxed<select_keys_op>);
  library.impl("select_keys_out", boxed<select_keys_out_op>);
}

}  // namespace pagewarp::binding
