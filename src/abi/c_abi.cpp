// The C ABI: translates the arguments, and turns exceptions into a status and a message.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "attention/problem/common_arguments.hpp"
#include "pagewarp/append.hpp"
#include "pagewarp/attention.hpp"
#include "pagewarp/attention_backward.hpp"
#include "pagewarp/build_info.hpp"
#include "pagewarp/grouped_mm.hpp"
#include "pagewarp/grouped_mm_packed.hpp"
#include "pagewarp/merge.hpp"
#include "pagewarp/moe.hpp"
#include "pagewarp/moe_backward.hpp"
#include "pagewarp/pagewarp.h"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

static_assert(PAGEWARP_CPU == kCpu && PAGEWARP_MAX_RANK == Tensor::kMaxRank);
static_assert(DType{PAGEWARP_FLOAT32} == DType::float32);
static_assert(DType{PAGEWARP_FLOAT16} == DType::float16);
static_assert(DType{PAGEWARP_BFLOAT16} == DType::bfloat16);
static_assert(DType{PAGEWARP_INT32} == DType::int32);
static_assert(DType{PAGEWARP_INT64} == DType::int64);
static_assert(DType{PAGEWARP_FLOAT8_E4M3} == DType::float8_e4m3);
static_assert(DType{PAGEWARP_UINT8} == DType::uint8);
static_assert(PAGEWARP_PLAN_SIZE == kPlanSize && PAGEWARP_MAX_MERGE_PARTS == kMaxMergeParts);
static_assert(Activation{PAGEWARP_ACTIVATION_NONE} == Activation::none);
static_assert(Activation{PAGEWARP_ACTIVATION_SWIGLU} == Activation::swiglu);
static_assert(Activation{PAGEWARP_ACTIVATION_SWIGLU_INTERLEAVED} == Activation::swiglu_interleaved);
static_assert(Major{PAGEWARP_ROW_MAJOR} == Major::row);
static_assert(Major{PAGEWARP_COLUMN_MAJOR} == Major::column);
static_assert(WeightFormat{PAGEWARP_FORMAT_PLAIN} == WeightFormat::plain);
static_assert(WeightFormat{PAGEWARP_FORMAT_FP8_BLOCK} == WeightFormat::fp8_block);
static_assert(WeightFormat{PAGEWARP_FORMAT_MXFP4} == WeightFormat::mxfp4);
static_assert(WeightFormat{PAGEWARP_FORMAT_INT4} == WeightFormat::int4);
static_assert(Gating{PAGEWARP_GATING_SWIGLU} == Gating::swiglu);
static_assert(Gating{PAGEWARP_GATING_SWIGLU_OAI} == Gating::swiglu_oai);
static_assert(Gating{PAGEWARP_GATING_GEGLU} == Gating::geglu);

// Fixed in size, so that reporting a failure cannot itself fail.
thread_local std::array<char, 512> last_error{};

void copy_truncated(std::string_view text, std::span<char> buffer) {
  buffer[text.copy(buffer.data(), buffer.size() - 1)] = '\0';
}

pagewarp_status fail(pagewarp_status status, const char* message) {
  copy_truncated(message, last_error);
  return status;
}

template <class Call>
pagewarp_status status_of(const Call& call) noexcept {
  try {
    call();
    return PAGEWARP_OK;
  } catch (const std::invalid_argument& error) {
    return fail(PAGEWARP_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return fail(PAGEWARP_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return fail(PAGEWARP_RUNTIME_ERROR, error.what());
  } catch (...) {
    return fail(PAGEWARP_RUNTIME_ERROR, "unknown error");
  }
}

void require_bytes(const size_t* bytes) {
  if (bytes == nullptr) refuse("bytes is null; expected the address of a size_t");
}

Tensor from_c(const pagewarp_tensor& tensor) {
  return {.data = tensor.data,
          .dtype = DType{tensor.dtype},
          .device = tensor.device,
          .rank = tensor.rank,
          .shape = std::to_array(tensor.shape),
          .strides = std::to_array(tensor.strides)};
}

pagewarp_tensor to_c(const Tensor& tensor) {
  pagewarp_tensor result{};
  result.data = tensor.data;
  result.dtype = static_cast<int32_t>(tensor.dtype);
  result.device = tensor.device;
  result.rank = tensor.rank;
  std::ranges::copy(tensor.shape, result.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

/// The caller's struct, with `defaults` for the members that are newer than its headers.
/// `earlier_sizes` are those that the struct has had, and `name` is as in "pagewarp_<name>_args".
template <class Args>
Args completed(const Args* given, Args defaults, const char* name,
               std::initializer_list<size_t> earlier_sizes = {}) {
  if (given == nullptr) refuse("args is null; expected a pagewarp_", name, "_args");
  if (given->size != sizeof defaults && std::ranges::count(earlier_sizes, given->size) == 0) {
    refuse("args->size is ", given->size, "; expected ", sizeof defaults, ", or what pagewarp_",
           name, "_defaults() sets in the headers of a release before ", version());
  }
  std::memcpy(&defaults, given, given->size);
  return defaults;
}

AttentionArgs from_c(const pagewarp_attention_args* given) {
  const auto args =
      completed(given, pagewarp_attention_defaults(), "attention",
                {offsetof(pagewarp_attention_args, plan), offsetof(pagewarp_attention_args, qv)});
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
          .tree_keys = static_cast<int32_t>(args.tree_keys)};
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

AppendArgs from_c(const pagewarp_append_args* given) {
  const auto args = completed(given, pagewarp_append_defaults(), "append",
                              {offsetof(pagewarp_append_args, k_descale)});
  return {.k = from_c(args.k),
          .v = from_c(args.v),
          .k_cache = from_c(args.k_cache),
          .v_cache = from_c(args.v_cache),
          .slot_mapping = from_c(args.slot_mapping),
          .cache_seqlens = from_c(args.cache_seqlens),
          .cu_seqlens = from_c(args.cu_seqlens),
          .page_table = from_c(args.page_table),
          .cache_batch_idx = from_c(args.cache_batch_idx),
          .rotary_cos = from_c(args.rotary_cos),
          .rotary_sin = from_c(args.rotary_sin),
          .rotary_positions = from_c(args.rotary_positions),
          .rotary_interleaved = args.rotary_interleaved != 0,
          .validate = args.validate != 0,
          .k_descale = from_c(args.k_descale),
          .v_descale = from_c(args.v_descale)};
}

GroupedMmArgs from_c(const pagewarp_grouped_mm_args* given) {
  const auto args = completed(given, pagewarp_grouped_mm_defaults(), "grouped_mm");
  return {.a = from_c(args.a),
          .b = from_c(args.b),
          .out = from_c(args.out),
          .offs = from_c(args.offs),
          .bias = from_c(args.bias),
          .activation = Activation{args.activation},
          .accumulate = args.accumulate != 0,
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0};
}

MatrixList from_c(const pagewarp_matrix_list& list) {
  return {.addresses = from_c(list.addresses),
          .strides = from_c(list.strides),
          .major = Major{list.major}};
}

GroupListArgs from_c(const pagewarp_grouped_mm_list_args* given) {
  const auto args = completed(given, pagewarp_grouped_mm_list_defaults(), "grouped_mm_list");
  return {.sizes = from_c(args.sizes),
          .a = from_c(args.a),
          .b = from_c(args.b),
          .out = from_c(args.out),
          .dtype = DType{args.dtype},
          .out_dtype = DType{args.out_dtype},
          .bias = from_c(args.bias),
          .bias_dtype = DType{args.bias_dtype},
          .activation = Activation{args.activation},
          .accumulate = args.accumulate != 0,
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0};
}

PackArgs from_c(const pagewarp_pack_args* given) {
  const auto args = completed(given, pagewarp_pack_defaults(), "pack");
  return {.format = WeightFormat{args.format},
          .data = from_c(args.data),
          .scale = from_c(args.scale),
          .packed = from_c(args.packed),
          .interleaved = args.interleaved != 0};
}

Experts from_c(const pagewarp_experts& experts) {
  return {.format = WeightFormat{experts.format},
          .data = from_c(experts.data),
          .scale = from_c(experts.scale),
          .interleaved = experts.interleaved != 0};
}

PackedMmArgs from_c(const pagewarp_grouped_mm_packed_args* given) {
  const auto args = completed(given, pagewarp_grouped_mm_packed_defaults(), "grouped_mm_packed");
  return {.a = from_c(args.a),
          .b = from_c(args.b),
          .features = args.features,
          .out = from_c(args.out),
          .offs = from_c(args.offs),
          .bias = from_c(args.bias),
          .activation = Activation{args.activation},
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0};
}

MoeArgs from_c(const pagewarp_moe_args* given) {
  const auto args = completed(given, pagewarp_moe_defaults(), "moe");
  return {.x = from_c(args.x),
          .out = from_c(args.out),
          .gate_up = from_c(args.gate_up),
          .down = from_c(args.down),
          .ids = from_c(args.ids),
          .weights = from_c(args.weights),
          .gate_up_bias = from_c(args.gate_up_bias),
          .down_bias = from_c(args.down_bias),
          .expert_map = from_c(args.expert_map),
          .activation = Gating{args.activation},
          .limit = args.has_limit != 0 ? std::optional(args.limit) : std::nullopt,
          .batch_invariant = args.batch_invariant != 0,
          .sm_margin = args.sm_margin,
          .preactivation = from_c(args.preactivation)};
}

MoeBackwardArgs from_c(const pagewarp_moe_backward_args* given) {
  const auto args = completed(given, pagewarp_moe_backward_defaults(), "moe_backward");
  if (args.forward == nullptr) refuse("forward is null; expected a pagewarp_moe_args");
  return {.forward = from_c(args.forward),
          .grad_out = from_c(args.grad_out),
          .grad_x = from_c(args.grad_x),
          .grad_gate_up = from_c(args.grad_gate_up),
          .grad_down = from_c(args.grad_down),
          .grad_weights = from_c(args.grad_weights),
          .grad_gate_up_bias = from_c(args.grad_gate_up_bias),
          .grad_down_bias = from_c(args.grad_down_bias)};
}

std::vector<AttentionState> parts_of(const pagewarp_merge_args& args) {
  if (args.part_count == 0 || args.part_count > kMaxMergeParts) {
    refuse("part_count is ", args.part_count, "; expected 1 to ", kMaxMergeParts);
  }
  if (args.parts == nullptr) refuse("parts is null; expected ", args.part_count, " states");
  std::vector<AttentionState> parts;
  for (const pagewarp_attention_state& part : std::span(args.parts, args.part_count)) {
    parts.push_back({.out = from_c(part.out), .lse = from_c(part.lse)});
  }
  return parts;
}

}  // namespace
}  // namespace pagewarp

using namespace pagewarp;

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

pagewarp_status pagewarp_append_kv(const pagewarp_append_args* args, void* stream) {
  return status_of([&] { append_kv(from_c(args), stream); });
}

pagewarp_status pagewarp_merge_states(const pagewarp_merge_args* args, void* stream) {
  return status_of([&] {
    const auto merge = completed(args, pagewarp_merge_defaults(), "merge");
    merge_states({.parts = parts_of(merge), .out = from_c(merge.out), .lse = from_c(merge.lse)},
                 stream);
  });
}

pagewarp_status pagewarp_grouped_mm_workspace_bytes(int32_t device, size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = grouped_mm_workspace_bytes(device);
  });
}

pagewarp_status pagewarp_grouped_mm(const pagewarp_grouped_mm_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream) {
  return status_of(
      [&] { grouped_mm(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}

pagewarp_status pagewarp_grouped_mm_list(const pagewarp_grouped_mm_list_args* args, void* workspace,
                                         size_t workspace_bytes, void* stream) {
  return status_of([&] {
    grouped_mm_list(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream);
  });
}

pagewarp_status pagewarp_grouped_mm_packed_workspace_bytes(
    const pagewarp_grouped_mm_packed_args* args, size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = grouped_mm_packed_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_grouped_mm_packed(const pagewarp_grouped_mm_packed_args* args,
                                           void* workspace, size_t workspace_bytes, void* stream) {
  return status_of([&] {
    grouped_mm_packed(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream);
  });
}

pagewarp_status pagewarp_packed_layout(const pagewarp_pack_args* args, pagewarp_tensor* layout) {
  return status_of([&] {
    if (layout == nullptr) refuse("layout is null; expected the address of a pagewarp_tensor");
    *layout = to_c(packed_layout(from_c(args)));
  });
}

pagewarp_status pagewarp_pack_experts(const pagewarp_pack_args* args, void* stream) {
  return status_of([&] { pack_experts(from_c(args), stream); });
}

pagewarp_status pagewarp_moe_workspace_bytes(const pagewarp_moe_args* args, size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = moe_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_moe(const pagewarp_moe_args* args, void* workspace, size_t workspace_bytes,
                             void* stream) {
  return status_of(
      [&] { moe(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}

pagewarp_status pagewarp_moe_backward_workspace_bytes(const pagewarp_moe_backward_args* args,
                                                      size_t* bytes) {
  return status_of([&] {
    require_bytes(bytes);
    *bytes = moe_backward_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_moe_backward(const pagewarp_moe_backward_args* args, void* workspace,
                                      size_t workspace_bytes, void* stream) {
  return status_of(
      [&] { moe_backward(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}

const char* pagewarp_last_error() { return last_error.data(); }

const char* pagewarp_version() { return version(); }

int pagewarp_built_with_cuda() { return built_with_cuda() ? 1 : 0; }
