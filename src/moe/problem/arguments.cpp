#include "moe/problem/arguments.hpp"

#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "moe/problem/layouts.hpp"
#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::experts {
namespace {

constexpr std::array kFormatNames{"plain", "fp8_block", "mxfp4", "int4"};

bool is_known(WeightFormat format) {
  return format >= WeightFormat::plain && format <= WeightFormat::int4;
}

}  // namespace

std::string format_text(WeightFormat format) {
  const int number = static_cast<int>(format);
  return is_known(format) ? kFormatNames[number] : std::to_string(number);
}

int require_multiple(const Argument& tensor, int64_t size, const char* things, int step, int most) {
  if (size < step || size > most || size % step != 0) {
    refuse(tensor.name(), " has ", size, " ", things, "; expected a multiple of ", step, " from ",
           step, " to ", most);
  }
  return static_cast<int>(size);
}

namespace {

Gate gate_of(const MoeArgs& args) {
  constexpr float kGeluSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr std::array kGates{Gate{}, Gate{.slope = 1.702F, .offset = 1, .limit = 7},
                              Gate{.slope = kGeluSlope, .cubic = kGeluSlope * 0.044715F}};
  const int number = static_cast<int>(args.activation);
  if (args.activation < Gating::swiglu || args.activation > Gating::geglu) {
    refuse("activation is ", number, "; expected 0 (swiglu), 1 (swiglu_oai) or 2 (geglu)");
  }
  Gate gate = kGates[number];
  gate.limit = args.limit.value_or(gate.limit);
  if (std::isnan(gate.limit) || gate.limit <= 0) {
    refuse("limit is ", gate.limit, "; expected a positive number, or none");
  }
  return gate;
}

constexpr ProductNames kGateUp{.data = "gate_up",
                               .scale = "gate_up.scale",
                               .bias = "gate_up_bias",
                               .axes = "[E, 2 I, H], where x has H",
                               .bias_axes = "[E, 2 I]"};
constexpr ProductNames kDown{.data = "down",
                             .scale = "down.scale",
                             .bias = "down_bias",
                             .axes = "[E, H, I], where gate_up is [E, 2 I, H]",
                             .bias_axes = "[E, H]"};
constexpr const char* kPackedAxes = "[E, N / 8, ceil(K / 64), words], as pack_experts writes it";

Floats read_floats(const Argument& floats, const Argument& x, int count, int width,
                   const char* axes) {
  floats.require_shape({count, width}, axes);
  floats.require_float32_or(x.dtype());
  floats.require_device_of(x);
  floats.require_contiguous_rows();
  return {.data = floats.data<void>(),
          .stride = floats.stride(0),
          .is_float32 = floats.dtype() == DType::float32};
}

/// Construction checks all but `out`.
class LayerReader {
 public:
  explicit LayerReader(const MoeArgs& args) : args_(args), x_("x", args.x) {
    require_sm_margin(args.sm_margin);
    problem_.gate = gate_of(args);
    problem_.batch_invariant = args.batch_invariant;
    read_format();
    read_tokens();
    read_products();
    read_choices();
    if (args.preactivation) read_preactivation();
  }

  const Problem& problem() const { return problem_; }

 private:
  bool is_packed() const { return has_4_bits(problem_.format); }

  void read_format() {
    const WeightFormat format = problem_.format = args_.gate_up.format;
    if (!is_known(format)) {
      refuse("gate_up has format ", format_text(format),
             "; expected 0 (plain), 1 (fp8_block), 2 (mxfp4) or 3 (int4)");
    }
    if (args_.down.format != format) {
      refuse("down has format ", format_text(args_.down.format), "; expected ", format_text(format),
             ", as gate_up has");
    }
    if (args_.down.interleaved) {
      refuse("down is interleaved; expected that only of gate_up, which has the gates");
    }
    if (args_.gate_up.interleaved && format == WeightFormat::fp8_block) {
      refuse("gate_up is interleaved; expected the gates first in the format fp8_block");
    }
  }

  void read_tokens() {
    x_.require_rank(2, "[tokens, H]");
    problem_.tokens = x_.require_size(0, "tokens", 0, kMaxRoutes);
    require_multiple(x_, x_.size(1), "features (H)", 2 * kHalfRowStep, kMaxWidth);
    x_.require_valid_device();
    if (problem_.format != WeightFormat::plain && x_.dtype() != DType::bfloat16) {
      refuse("x has dtype ", dtype_text(x_.dtype()),
             "; expected bfloat16 with weights in the format ", format_text(problem_.format));
    }
    x_.require_product_dtype();
    problem_.dtype = x_.dtype();
    problem_.x = gathered_rows(x_);
  }

  void read_products() {
    const Argument gate_up(kGateUp.data, args_.gate_up.data);
    gate_up.require_rank(is_packed() ? 4 : 3, is_packed() ? kPackedAxes : kGateUp.axes);
    problem_.choices.experts = gate_up.require_size(0, "experts", 1, kMaxExperts);
    if (is_packed()) gate_up.require_size(1, "rows of chunks", 0, 2 * kMaxWidth / kChunkRows);
    const int64_t rows = gate_up.size(1) * (is_packed() ? kChunkRows : 1);
    const int step = is_packed() ? kGroupDepth : kHalfRowStep;
    const int inner = require_multiple(gate_up, rows, "rows (2 I)", 2 * step, 2 * kMaxWidth) / 2;
    const auto hidden = static_cast<int>(x_.size(1));
    const int experts = problem_.choices.experts;
    problem_.gate_up =
        read_matrices(kGateUp, args_.gate_up, args_.gate_up_bias, x_, experts, 2 * inner, hidden);
    problem_.down = read_matrices(kDown, args_.down, args_.down_bias, x_, experts, hidden, inner);
  }

  void read_choices() {
    constexpr const char* kAxes = "[tokens, k]";
    const Argument ids("ids", args_.ids);
    ids.require_rank(2, kAxes);
    problem_.top_k = ids.require_size(1, "choices (k)", 1, kMaxRoutes);
    ids.require_shape({problem_.tokens, problem_.top_k}, kAxes);
    if (const int64_t routes = int64_t{problem_.tokens} * problem_.top_k; routes > kMaxRoutes) {
      refuse("ids has ", routes, " entries; expected at most ", kMaxRoutes);
    }
    ids.require_dtype({DType::int32, DType::int64});
    ids.require_device_of(x_);
    ids.require_addressable();
    require_contiguous_from(ids, 0);
    problem_.weights =
        read_floats({"weights", args_.weights}, x_, problem_.tokens, problem_.top_k, kAxes);

    Choices& choices = problem_.choices;
    choices.ids = ids.data<void>();
    choices.is_int64 = ids.dtype() == DType::int64;
    choices.known = choices.experts;
    if (const Argument map{"expert_map", args_.expert_map}) {
      map.require_rank(1, "[all experts]");
      choices.known = map.require_size(0, "entries", 1, std::numeric_limits<int>::max());
      choices.map = index_data(map, x_);
    }
  }

  void read_preactivation() {
    require_trainable(args_);
    const Argument saved("preactivation", args_.preactivation);
    const int64_t width = int64_t{2} * problem_.inner();
    saved.require_shape({problem_.routes(), width}, "[tokens * k, 2 I]");
    saved.require_dtype_of(x_);
    saved.require_device_of(x_);
    saved.require_vector_rows();
    require_contiguous_from(saved, 0);
    problem_.preactivation = {.data = saved.data<char>(),
                              .stride = width * element_bytes(saved.dtype())};
  }

  const MoeArgs& args_;
  Argument x_;
  Problem problem_;
};

/// Checks stacks of matrices against the tokens that they multiply.
class WeightReader {
 public:
  WeightReader(WeightFormat format, int experts, const Argument& x)
      : format_(format), experts_(experts), x_(x) {}

  Matrices read_product(const ProductNames& names, const Experts& given, const Tensor& bias,
                        int rows, int depth) const {
    Matrices matrices{.half_rows = rows / 2, .depth = depth, .interleaved = given.interleaved};
    read_data({names.data, given.data}, names.axes, matrices);

    const Argument scale(names.scale, given.scale);
    if (format_ == WeightFormat::fp8_block) {
      scale.require_shape({experts_, ceil_div(rows, kScaleBlock), ceil_div(depth, kScaleBlock)},
                          "[E, ceil(N / 128), ceil(K / 128)]");
      scale.require_dtype({DType::float32});
      scale.require_device_of(x_);
      scale.require_contiguous_rows();
      matrices.scales = scale.data<const float>();
      matrices.scale_expert_stride = scale.stride(0);
      matrices.scale_row_stride = scale.stride(1);
    } else if (scale) {
      refuse(names.scale, " is given; expected none in the format ", format_text(format_));
    }
    if (bias) matrices.bias = read_floats({names.bias, bias}, x_, experts_, rows, names.bias_axes);
    return matrices;
  }

 private:
  void read_data(const Argument& data, const char* axes, Matrices& matrices) const {
    const int rows = 2 * matrices.half_rows;
    if (has_4_bits(format_)) {
      data.require_shape({experts_, rows / kChunkRows, ceil_div(matrices.depth, kChunkDepth),
                          chunk_words(format_)},
                         kPackedAxes);
      data.require_dtype({DType::int32});
    } else {
      data.require_shape({experts_, rows, matrices.depth}, axes);
      format_ == WeightFormat::plain ? data.require_dtype_of(x_)
                                     : data.require_dtype({DType::float8_e4m3});
    }
    data.require_device_of(x_);
    data.require_vector_rows();
    require_contiguous_from(data, 2);
    matrices.data = data.data<char>();
    matrices.row_stride = data.byte_stride(1);
    matrices.expert_stride = expert_stride_of(data);
  }

  WeightFormat format_;
  int experts_;
  Argument x_;
};

Packing packing_without_target(const PackArgs& args) {
  if (!has_4_bits(args.format)) {
    refuse("format is ", format_text(args.format),
           "; expected mxfp4 or int4, since the others need no packing");
  }
  const bool is_mxfp4 = args.format == WeightFormat::mxfp4;
  const Argument data("data", args.data);
  data.require_rank(3, is_mxfp4 ? "[E, N, K / 2]" : "[E, N, K / 8]");
  data.require_dtype({is_mxfp4 ? DType::uint8 : DType::int32});
  const int experts = data.require_size(0, "experts", 1, kMaxExperts);
  const int rows = require_multiple(data, data.size(1), "rows", 2 * kHalfRowStep, 2 * kMaxWidth);
  const int codes = 2 * element_bytes(data.dtype());
  const int depth =
      codes * require_multiple(data, data.size(2), is_mxfp4 ? "bytes in a row" : "words in a row",
                               kGroupDepth / codes, kMaxWidth / codes);
  data.require_valid_device();
  data.require_contiguous_rows();

  const Argument scale("scale", args.scale);
  scale.require_shape({experts, rows, depth / kGroupDepth}, "[E, N, K / 32]");
  scale.require_dtype({is_mxfp4 ? DType::uint8 : DType::bfloat16});
  scale.require_device_of(data);
  scale.require_contiguous_rows();
  return {.format = args.format,
          .experts = experts,
          .rows = rows,
          .depth = depth,
          .interleaved = args.interleaved,
          .codes = data.data<const uint8_t>(),
          .code_expert_stride = data.byte_stride(0),
          .code_row_stride = data.byte_stride(1),
          .scales = scale.data<const uint8_t>(),
          .scale_expert_stride = scale.byte_stride(0),
          .scale_row_stride = scale.byte_stride(1),
          .packed = nullptr};
}

Tensor layout_of(const Packing& packing, Device device) {
  return Tensor::contiguous(nullptr, DType::int32, device,
                            {packing.experts, packing.rows / kChunkRows, packing.row_chunks(),
                             chunk_words(packing.format)});
}

}  // namespace

void require_trainable(const MoeArgs& args) {
  if (args.gate_up.format != WeightFormat::plain) {
    refuse("gate_up has format ", format_text(args.gate_up.format),
           "; expected plain weights for a preactivation or a backward pass");
  }
  if (args.gate_up.interleaved) {
    refuse(
        "gate_up is interleaved; expected the gates first for a preactivation or a backward pass");
  }
}

Problem make_problem_without_out(const MoeArgs& args) { return LayerReader(args).problem(); }

Problem make_problem(const MoeArgs& args) {
  Problem problem = make_problem_without_out(args);
  problem.out = written_rows({"out", args.out}, {"x", args.x});
  return problem;
}

Matrices read_matrices(const ProductNames& names, const Experts& given, const Tensor& bias,
                       const Argument& x, int experts, int rows, int depth) {
  return WeightReader(given.format, experts, x).read_product(names, given, bias, rows, depth);
}

Tensor layout_of_packed(const PackArgs& args) {
  return layout_of(packing_without_target(args), args.data.device);
}

Packing make_packing(const PackArgs& args) {
  Packing packing = packing_without_target(args);
  const std::array size = layout_of(packing, args.data.device).shape;
  const Argument packed("packed", args.packed);
  packed.require_shape({size[0], size[1], size[2], size[3]}, "what packed_layout gives");
  packed.require_dtype({DType::int32});
  packed.require_device_of({"data", args.data});
  packed.require_vector_rows();
  require_contiguous_from(packed, 0);
  packing.packed = packed.data<uint32_t>();
  return packing;
}

}  // namespace pagewarp::experts
