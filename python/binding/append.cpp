// The operator behind `pagewarp.append_kv`.
#include "pagewarp/append.hpp"

#include "stack.hpp"

namespace pagewarp::binding {
namespace {

constexpr const char* kSchema =
    "append_kv(Tensor k, Tensor v, Tensor(k!) k_cache, Tensor(v!) v_cache, Tensor? slot_mapping, "
    "Tensor? cache_seqlens, Tensor? cu_seqlens, Tensor? page_table, Tensor? cache_batch_idx, "
    "Tensor? rotary_cos, Tensor? rotary_sin, Tensor? rotary_positions, "
    "Tensor? k_descale, Tensor? v_descale, bool rotary_interleaved, bool validate) -> ()";

void append_kv_op(Stack& stack) {
  const TorchTensor k = stack.take_tensor();
  const TorchTensor v = stack.take_tensor();
  const TorchTensor k_cache = stack.take_tensor();
  const TorchTensor v_cache = stack.take_tensor();
  const TorchTensor slot_mapping = stack.take_optional_tensor();
  TorchTensor cache_seqlens = stack.take_optional_tensor();
  TorchTensor cu_seqlens = stack.take_optional_tensor();
  const TorchTensor page_table = stack.take_optional_tensor();
  TorchTensor cache_batch_idx = stack.take_optional_tensor();
  const TorchTensor rotary_cos = stack.take_optional_tensor();
  const TorchTensor rotary_sin = stack.take_optional_tensor();
  const TorchTensor rotary_positions = stack.take_optional_tensor();
  const TorchTensor k_descale = stack.take_optional_tensor();
  const TorchTensor v_descale = stack.take_optional_tensor();
  const AppendArgs args{.k = view_of(k, "k"),
                        .v = view_of(v, "v"),
                        .k_cache = view_of(k_cache, "k_cache"),
                        .v_cache = view_of(v_cache, "v_cache"),
                        .slot_mapping = view_of(slot_mapping, "slot_mapping"),
                        .cache_seqlens = gapless_view_of(cache_seqlens, "cache_seqlens"),
                        .cu_seqlens = gapless_view_of(cu_seqlens, "cu_seqlens"),
                        .page_table = view_of(page_table, "page_table"),
                        .cache_batch_idx = gapless_view_of(cache_batch_idx, "cache_batch_idx"),
                        .rotary_cos = view_of(rotary_cos, "rotary_cos"),
                        .rotary_sin = view_of(rotary_sin, "rotary_sin"),
                        .rotary_positions = view_of(rotary_positions, "rotary_positions"),
                        .rotary_interleaved = stack.take<bool>(),
                        .validate = stack.take<bool>(),
                        .k_descale = descale_view_of(k_descale, "k_descale"),
                        .v_descale = descale_view_of(v_descale, "v_descale")};
  append_kv(args, current_stream(args.k.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) { library.def(kSchema); }

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("append_kv", boxed<append_kv_op>);
}

}  // namespace pagewarp::binding
