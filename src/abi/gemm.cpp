// The C ABI of the grouped product.
#include "abi/boundary.hpp"
#include "pagewarp/grouped_mm.hpp"

namespace pagewarp::c_abi {
namespace {

using c_abi::from_c;

static_assert(Activation{PAGEWARP_ACTIVATION_NONE} == Activation::none);
static_assert(Activation{PAGEWARP_ACTIVATION_SWIGLU} == Activation::swiglu);
static_assert(Activation{PAGEWARP_ACTIVATION_SWIGLU_INTERLEAVED} == Activation::swiglu_interleaved);
static_assert(Major{PAGEWARP_ROW_MAJOR} == Major::row);
static_assert(Major{PAGEWARP_COLUMN_MAJOR} == Major::column);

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

}  // namespace
}  // namespace pagewarp::c_abi

using namespace pagewarp;
using namespace pagewarp::c_abi;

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
