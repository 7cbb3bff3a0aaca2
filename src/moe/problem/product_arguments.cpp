#include "moe/problem/product_arguments.hpp"

#include "moe/problem/arguments.hpp"
#include "moe/problem/layouts.hpp"
#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::experts {
namespace {

constexpr ProductNames kNames{.data = "b",
                              .scale = "b.scale",
                              .bias = "bias",
                              .axes = "[G, N, K], where offs has G and a has K",
                              .bias_axes = "[G, N]"};

void require_quantised(const Experts& b) {
  if (b.format != WeightFormat::fp8_block && !has_4_bits(b.format)) {
    refuse("b has format ", format_text(b.format),
           "; expected 1 (fp8_block), 2 (mxfp4) or 3 (int4), since grouped_mm takes plain weights");
  }
  if (b.interleaved && b.format == WeightFormat::fp8_block) {
    refuse("b is interleaved; expected the gates first in the format fp8_block");
  }
}

/// The back ends see the weights as two halves. Packing makes those of an interleaved matrix's even
/// and odd rows, so any other use of it would get its columns in another order than the
/// checkpoint's.
void require_activation_for(const Experts& b, Activation activation) {
  const bool pairs_neighbours = activation == Activation::swiglu_interleaved;
  if (activation != Activation::none && activation != Activation::swiglu && !pairs_neighbours) {
    refuse("activation is ", static_cast<int>(activation),
           "; expected 0 (none), 1 (swiglu) or 2 (swiglu_interleaved)");
  }
  if (b.interleaved && !pairs_neighbours) {
    refuse("activation is ", activation == Activation::none ? "none" : "swiglu",
           "; expected swiglu_interleaved, or a b that was not packed as interleaved");
  }
  if (pairs_neighbours && !b.interleaved) {
    refuse("activation is swiglu_interleaved; expected none or swiglu, or a 4-bit b that was ",
           "packed as interleaved");
  }
}

void require_features(int features) {
  constexpr int kStep = 2 * kHalfRowStep;
  if (features < kStep || features > 2 * kMaxWidth || features % kStep != 0) {
    refuse("b has ", features, " features (N); expected a multiple of ", kStep, " from ", kStep,
           " to ", 2 * kMaxWidth);
  }
}

void require_bfloat16(const Argument& matrix) {
  if (matrix.dtype() != DType::bfloat16) {
    refuse(matrix.name(), " has dtype ", dtype_text(matrix.dtype()),
           "; expected bfloat16 with quantised weights");
  }
}

}  // namespace

ProductProblem make_product_without_out(const PackedMmArgs& args) {
  require_quantised(args.b);
  require_activation_for(args.b, args.activation);
  require_features(args.features);
  require_sm_margin(args.sm_margin);
  ProductProblem problem{.format = args.b.format, .is_gated = args.activation != Activation::none};

  const Argument a("a", args.a);
  a.require_rank(2, "[M, K], the one form with packed weights");
  problem.rows = a.require_size(0, "rows", 0, kMaxRoutes);
  const int step = has_4_bits(problem.format) ? kGroupDepth : kHalfRowStep;
  const int depth = require_multiple(a, a.size(1), "columns (K)", step, kMaxWidth);
  a.require_valid_device();
  require_bfloat16(a);
  problem.x = gathered_rows(a);

  const Argument offs("offs", args.offs);
  offs.require_rank(1, "[G], where each group ends");
  problem.experts = offs.require_size(0, "groups", 1, kMaxExperts);
  problem.ends = index_data(offs, a);
  problem.weights =
      read_matrices(kNames, args.b, args.bias, a, problem.experts, args.features, depth);
  return problem;
}

ProductProblem make_product(const PackedMmArgs& args) {
  ProductProblem problem = make_product_without_out(args);
  const Argument out("out", args.out);
  out.require_shape({problem.rows, result_width(args)}, problem.is_gated ? "[M, N / 2]" : "[M, N]");
  out.require_device_of({"a", args.a});
  require_bfloat16(out);
  out.require_vector_rows();
  out.require_no_overlap();
  problem.out = {.data = out.data<char>(), .stride = out.byte_stride(0)};
  return problem;
}

int result_width(const PackedMmArgs& args) {
  return args.activation == Activation::none ? args.features : args.features / 2;
}

}  // namespace pagewarp::experts
