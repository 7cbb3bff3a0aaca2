#include "indexer/quantise_queries.hpp"

#include <array>
#include <limits>

#include "indexer/problem/queries.hpp"
#include "indexer/sm90/select_keys.hpp"
#include "rowwise/cpu/host_memory.hpp"
#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::indexer {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

Rotary read_rotary(const Argument& table, const Argument& q, bool interleaved) {
  table.require_rank(2, "[positions, 2 * pairs]");
  const int pairs = table.require_size(1, "columns", 1, kHeadDim) / 2;
  if (table.size(1) % (int64_t{2} * kStripColumns) != 0) {
    refuse("cos_sin has ", table.size(1), " columns; expected a multiple of ", 2 * kStripColumns);
  }
  table.require_float32_or(q.dtype());
  table.require_device_of(q);
  table.require_vector_rows();
  const char* data = table.data<const char>();
  return {.cos = {data, table.byte_stride(0)},
          .sin = {data + column_offset(pairs, table.dtype()), table.byte_stride(0)},
          .dtype = table.dtype(),
          .positions = table.require_size(0, "positions", 0, kMaxInt),
          .pairs = pairs,
          .interleaved = interleaved,
          .in_strips = true};
}

QueryProblem read_problem(const QuantiseQueriesArgs& args) {
  const Argument q("q", args.q);
  q.require_rank(3, "[tokens, heads, dim]");
  q.require_size(2, "columns", kHeadDim, kHeadDim);
  q.require_valid_device();
  q.require_product_dtype();
  const Argument weights("weights", args.weights);
  weights.require_shape({q.size(0), q.size(1)}, "[tokens, heads]");
  weights.require_float32_or(q.dtype());
  weights.require_device_of(q);
  weights.require_contiguous_rows();
  const Argument positions("positions", args.positions);
  positions.require_shape({q.size(0)}, "[tokens]");
  positions.require_dtype({DType::int64});
  positions.require_device_of(q);
  positions.require_contiguous_rows();
  return {.q = q.as_paged({.pages = "pages",
                           .max_pages = 1,
                           .tokens = "tokens",
                           .max_tokens = kMaxInt / kMaxHeads / kHeadStrips,
                           .max_heads = kMaxHeads,
                           .max_width = kHeadDim}),
          .dtype = q.dtype(),
          .weights = weights.data<const char>(),
          .weights_stride = weights.byte_stride(0),
          .weights_dtype = weights.dtype(),
          .weight_scale = args.weight_scale,
          .positions = positions.data<const int64_t>(),
          .rotary = read_rotary({"cos_sin", args.cos_sin}, q, args.interleaved),
          .codes = static_cast<char*>(args.codes),
          .scaled_weights = args.scaled_weights};
}

void quantise_on_host(const QueryProblem& problem, int row) {
  std::array<Strip, kHeadStrips> strips{};
  float peak = 0;
  for (int i = 0; i < kHeadStrips; ++i) {
    strips[i] = problem.read<cpu::HostMemory>(row, i);
    peak = fmaxf(peak, peak_of(strips[i]));
  }
  for (int i = 0; i < kHeadStrips; ++i) problem.write<cpu::HostMemory>(row, i, strips[i], peak);
}

}  // namespace

void quantise_queries(const QuantiseQueriesArgs& args, void* stream) {
  const QueryProblem problem = read_problem(args);
  if (args.q.device == kCpu) {
    for (int row = 0; row < problem.rows(); ++row) quantise_on_host(problem, row);
  } else if (problem.rows() > 0) {
    gpu::quantise_queries(problem, args.q.device, stream);
  }
}

}  // namespace pagewarp::indexer
