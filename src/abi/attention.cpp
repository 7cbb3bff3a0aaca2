// The C ABI of attention, its backward pass, its plan and its prefixes.
#include "pagewarp/attention.hpp"
#include "abi/boundary.hpp"
#include "attention/problem/common_arguments.hpp"
#include "pagewarp/attention_backward.hpp"

namespace pagewarp::c_abi {
namespace {

using c_abi::from_c;

static_assert(PAGEWARP_PLAN_SIZE == kPlanSize);
static_assert(PAGEWARP_PREFIXES_SIZE == kPrefixesSize);

CustomMask from_c(const pagewarp_custom_mask& mask) {
  return {.intervals = from_c(mask.intervals),
          .keys = mask.keys,
          .blocks = from_c(mask.blocks),
          .bitmaps = from_c(mask.bitmaps),
          .seen = from_c(mask.seen)};
}

AttentionArgs from_c(const pagewarp_attention_args* given) {
  const auto args = completed(
      given, pagewarp_attention_defaults(), "attention",
      {offsetof(pagewarp_attention_args, plan), offsetof(pagewarp_attention_args, qv),
       offsetof(pagewarp_attention_args, block_indices), offsetof(pagewarp_attention_args, mask)});
  require_tree_keys(args.tree_keys);  // Before it is narrowed.
  return {.q = from_c(args.q),
          .k = from_c(args.k),
          .v = from_c(args.v),
          .out = from_c(args.out),
          .lse = from_c(args.lse),
          .cu_seqlens_q = from_c(args.cu_seqlens_q),
          .cu_seqlens_k = from_c(args.cu_seqlens_k),
          .seqused_q = from_c(args.seqused_q),
          .seqused_k = from_c(args.seqused_k),
          .cache_leftpad = from_c(args.cache_leftpad),
          .cache_batch_idx = from_c(args.cache_batch_idx),
          .page_table = from_c(args.page_table),
          .causal = args.causal != 0,
          .window = {.left = args.window_left, .right = args.window_right},
          .chunk = args.chunk,
          .scale = args.has_scale != 0 ? std::optional(args.scale) : std::nullopt,
          .softcap = args.softcap,
          .sinks = from_c(args.sinks),
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0,
          .max_seqlen_q = args.max_seqlen_q,
          .shared_prefix_len = args.shared_prefix_len,
          .batch_invariant = args.batch_invariant != 0,
          .plan = from_c(args.plan),
          .qv = from_c(args.qv),
          .q_descale = from_c(args.q_descale),
          .k_descale = from_c(args.k_descale),
          .v_descale = from_c(args.v_descale),
          .tree_mask = from_c(args.tree_mask),
          .tree_keys = static_cast<int32_t>(args.tree_keys),
          .block_indices = from_c(args.block_indices),
          .block_size = args.block_size,
          .prefixes = from_c(args.prefixes),
          .mask = from_c(args.mask),
          .alibi_slopes = from_c(args.alibi_slopes),
          .dropout = static_cast<float>(args.dropout),
          .dropout_seed = from_c(args.dropout_seed)};
}

AttentionBackwardArgs from_c(const pagewarp_attention_backward_args* given) {
  const auto args = completed(given, pagewarp_attention_backward_defaults(), "attention_backward");
  if (args.forward == nullptr) refuse("forward is null; expected a pagewarp_attention_args");
  return {.forward = from_c(args.forward),
          .grad_out = from_c(args.grad_out),
          .grad_lse = from_c(args.grad_lse),
          .grad_q = from_c(args.grad_q),
          .grad_k = from_c(args.grad_k),
          .grad_v = from_c(args.grad_v),
          .grad_sinks = from_c(args.grad_sinks),
          .deterministic = args.deterministic != 0};
}

PlanArgs from_c(const pagewarp_plan_args* given) {
  const auto args = completed(given, pagewarp_plan_defaults(), "plan");
  return {.plan = from_c(args.plan),
          .seqused_k = from_c(args.seqused_k),
          .cu_seqlens_q = from_c(args.cu_seqlens_q),
          .cache_leftpad = from_c(args.cache_leftpad),
          .queries = args.queries,
          .group_size = args.group_size,
          .window = {.left = args.window_left, .right = args.window_right},
          .chunk = args.chunk};
}

FindPrefixesArgs from_c(const pagewarp_find_prefixes_args* given) {
  const auto args = completed(given, pagewarp_find_prefixes_defaults(), "find_prefixes");
  return {.prefixes = from_c(args.prefixes),
          .page_table = from_c(args.page_table),
          .seqused_k = from_c(args.seqused_k),
          .cu_seqlens_q = from_c(args.cu_seqlens_q),
          .cache_batch_idx = from_c(args.cache_batch_idx),
          .page_size = args.page_size,
          .queries = args.queries};
}

}  // namespace
}  // namespace pagewarp::c_abi

using namespace pagewarp;
using namespace pagewarp::c_abi;

pagewarp_status pagewarp_attention_workspace_bytes(const pagewarp_attention_args* args,
                                                   size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = attention_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_attention(const pagewarp_attention_args* args, void* workspace,
                                   size_t workspace_bytes, void* stream) {
  return status_of(
      [&] { attention(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}

pagewarp_status pagewarp_describe_attention(const pagewarp_attention_args* args, char* text,
                                            size_t text_bytes) {
  return status_of([&] {
    if (text == nullptr) refuse("text is null; expected a buffer");
    if (text_bytes == 0) refuse("text_bytes is 0; expected at least 1");
    copy_truncated(describe_attention(from_c(args)), {text, text_bytes});
  });
}

pagewarp_status pagewarp_attention_backward_workspace_bytes(const pagewarp_attention_args* forward,
                                                            size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = attention_backward_workspace_bytes(from_c(forward));
  });
}

pagewarp_status pagewarp_attention_backward(const pagewarp_attention_backward_args* args,
                                            void* workspace, size_t workspace_bytes, void* stream) {
  return status_of([&] {
    attention_backward(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream);
  });
}

pagewarp_status pagewarp_plan(const pagewarp_plan_args* args, void* stream) {
  return status_of([&] { plan(from_c(args), stream); });
}

pagewarp_status pagewarp_find_prefixes(const pagewarp_find_prefixes_args* args, void* stream) {
  return status_of([&] { find_prefixes(from_c(args), stream); });
}
