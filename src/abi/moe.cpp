// The C ABI of the expert layer, and of the product by packed weights.
#include "pagewarp/moe.hpp"
#include "abi/boundary.hpp"
#include "pagewarp/grouped_mm_packed.hpp"
#include "pagewarp/moe_backward.hpp"

namespace pagewarp::c_abi {
namespace {

using c_abi::from_c;

static_assert(WeightFormat{PAGEWARP_FORMAT_PLAIN} == WeightFormat::plain);
static_assert(WeightFormat{PAGEWARP_FORMAT_FP8_BLOCK} == WeightFormat::fp8_block);
static_assert(WeightFormat{PAGEWARP_FORMAT_MXFP4} == WeightFormat::mxfp4);
static_assert(WeightFormat{PAGEWARP_FORMAT_INT4} == WeightFormat::int4);
static_assert(Gating{PAGEWARP_GATING_SWIGLU} == Gating::swiglu);
static_assert(Gating{PAGEWARP_GATING_SWIGLU_OAI} == Gating::swiglu_oai);
static_assert(Gating{PAGEWARP_GATING_GEGLU} == Gating::geglu);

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

}  // namespace
}  // namespace pagewarp::c_abi

using namespace pagewarp;
using namespace pagewarp::c_abi;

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
