// The C ABI of sparse attention and its indexer.
#include "abi/boundary.hpp"
#include "pagewarp/select_keys.hpp"
#include "pagewarp/sparse_attention.hpp"

namespace pagewarp::c_abi {
namespace {

using c_abi::from_c;

static_assert(CacheFormat{PAGEWARP_CACHE_PLAIN} == CacheFormat::plain);
static_assert(CacheFormat{PAGEWARP_CACHE_DS_V3_2} == CacheFormat::ds_v3_2);
static_assert(CacheFormat{PAGEWARP_CACHE_DS_V4} == CacheFormat::ds_v4);

SelectedKeys from_c(const pagewarp_selected_keys& keys) {
  return {.cache = from_c(keys.cache), .slots = from_c(keys.slots), .counts = from_c(keys.counts)};
}

SparseAttentionArgs from_c(const pagewarp_sparse_attention_args* given) {
  const auto args = completed(given, pagewarp_sparse_attention_defaults(), "sparse_attention");
  return {.q = from_c(args.q),
          .qv = from_c(args.qv),
          .out = from_c(args.out),
          .lse = from_c(args.lse),
          .keys = from_c(args.keys),
          .extra = from_c(args.extra),
          .cache_format = CacheFormat{args.cache_format},
          .scale = args.has_scale != 0 ? std::optional(args.scale) : std::nullopt,
          .sinks = from_c(args.sinks),
          .batch_invariant = args.batch_invariant != 0,
          .sm_margin = args.sm_margin};
}

SelectKeysArgs from_c(const pagewarp_select_keys_args* given) {
  const auto args = completed(given, pagewarp_select_keys_defaults(), "select_keys");
  return {.q = from_c(args.q),
          .cache = from_c(args.cache),
          .weights = from_c(args.weights),
          .out = from_c(args.out),
          .top = args.top,
          .page_table = from_c(args.page_table),
          .cu_seqlens_q = from_c(args.cu_seqlens_q),
          .seqused_k = from_c(args.seqused_k),
          .row_lengths = from_c(args.row_lengths),
          .return_positions = args.return_positions != 0,
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0};
}

}  // namespace
}  // namespace pagewarp::c_abi

using namespace pagewarp;
using namespace pagewarp::c_abi;

pagewarp_status pagewarp_sparse_attention_workspace_bytes(
    const pagewarp_sparse_attention_args* args, size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = sparse_attention_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_sparse_attention(const pagewarp_sparse_attention_args* args,
                                          void* workspace, size_t workspace_bytes, void* stream) {
  return status_of([&] {
    sparse_attention(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream);
  });
}

pagewarp_status pagewarp_select_keys_workspace_bytes(const pagewarp_select_keys_args* args,
                                                     size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = select_keys_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_select_keys(const pagewarp_select_keys_args* args, void* workspace,
                                     size_t workspace_bytes, void* stream) {
  return status_of(
      [&] { select_keys(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}
