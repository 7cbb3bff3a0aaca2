// The operators behind `pagewarp.find_prefixes`.
#include <cstdint>

#include "pagewarp/attention.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

constexpr const char* kSchema =
    "find_prefixes(Tensor page_table, Tensor seqused_k, Tensor? cu_seqlens_q, "
    "Tensor? cache_batch_idx, Tensor(o!) out, int page_size, SymInt queries) -> ()";

void find_prefixes_op(Stack& stack) {
  const TorchTensor page_table = stack.take_tensor();
  TorchTensor seqused_k = stack.take_tensor();
  TorchTensor cu_seqlens_q = stack.take_optional_tensor();
  TorchTensor cache_batch_idx = stack.take_optional_tensor();
  const TorchTensor out = stack.take_tensor();
  const FindPrefixesArgs args{
      .prefixes = view_of(out, "out"),
      .page_table = view_of(page_table, "page_table"),
      .seqused_k = gapless_view_of(seqused_k, "seqused_k"),
      .cu_seqlens_q = gapless_view_of(cu_seqlens_q, "cu_seqlens_q"),
      .cache_batch_idx = gapless_view_of(cache_batch_idx, "cache_batch_idx"),
      .page_size = stack.take<int64_t>(),
      .queries = stack.take<int64_t>()};
  find_prefixes(args, current_stream(args.seqused_k.device));
}

void prefixes_size_op(Stack& stack) { stack.give(kPrefixesSize); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  library.def(kSchema);
  library.def("prefixes_size() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("find_prefixes", boxed<find_prefixes_op>);
  library.impl("prefixes_size", boxed<prefixes_size_op>);
}

}  // namespace pagewarp::binding
