#include "attention/problem/common_arguments.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

int window_side(const char* name, int64_t keys) {
  if (keys < -1) refuse(name, " is ", keys, "; expected 0 or more, or -1 for unbounded");
  return keys == -1 ? Mask::kUnbounded
                    : static_cast<int>(std::min<int64_t>(keys, Mask::kUnbounded));
}

}  // namespace

void require_tree_keys(int64_t tree_keys) {
  if (tree_keys < 0 || tree_keys > kMaxTreeKeys) {
    refuse("tree_keys is ", tree_keys, "; expected 1 to ", kMaxTreeKeys,
           ", or 0 for as many as a sequence has queries");
  }
}

Mask make_mask(Window window, int64_t chunk) {
  Mask mask{.left = window_side("window.left", window.left),
            .right = window_side("window.right", window.right)};
  if (chunk < 0) refuse("chunk is ", chunk, "; expected a positive size, or 0 for none");
  if (chunk > 0) {
    mask.chunk = Divisor(static_cast<int>(std::min<int64_t>(chunk, Mask::kUnbounded)));
    mask.chunked = true;
  }
  return mask;
}

float checked_scale(std::optional<float> scale, int width) {
  if (!scale) return static_cast<float>(1 / std::sqrt(width));
  if (!std::isfinite(*scale)) refuse("scale is ", *scale, "; expected a finite number");
  return *scale;
}

void require_query_rows(const Argument& q) {
  if (q.size(-3) * q.size(-2) > kMaxQueryRows) {
    refuse("q has ", q.size(-3), " tokens of ", q.size(-2), " heads; expected at most ",
           kMaxQueryRows, " tokens times heads");
  }
}

PagedTensor cut_columns(PagedTensor& tensor, int width, DType dtype) {
  PagedTensor first = tensor;
  first.width = width;
  tensor.width -= width;
  if (tensor.has_rows()) tensor.data += ptrdiff_t{width} * element_bytes(dtype);
  return first;
}

void read_sinks(const Argument& sinks, const Argument& q, Problem& problem) {
  sinks.require_shape({problem.q.heads}, "[heads]");
  sinks.require_float32_or(problem.dtype);
  sinks.require_device_of(q);
  sinks.require_contiguous_rows();
  problem.sinks = sinks.data<const void>();
  problem.sinks_dtype = sinks.dtype();
}

LseTensor as_lse(const Argument& lse, const Argument& q) {
  const bool packed = q.rank() == 3;
  if (packed) {
    lse.require_shape({q.size(1), q.size(0)}, "[heads, tokens]");
  } else {
    lse.require_shape({q.size(0), q.size(2), q.size(1)}, "[batch, heads, tokens]");
  }
  lse.require_dtype({DType::float32});
  lse.require_device_of(q);
  lse.require_addressable();
  return {.data = lse.data<float>(),
          .entry_stride = packed ? 0 : lse.stride(0),
          .head_stride = lse.stride(-2),
          .token_stride = lse.stride(-1)};
}

int32_t* plan_data(const Tensor& plan, const Argument& model) {
  static_assert(kPlanSize == kStartHints);
  const Argument hints("plan", plan);
  hints.require_shape({kPlanSize}, "[kPlanSize]");
  return index_data(hints, model);
}

PrefixTree* prefixes_data(const Tensor& prefixes, const Argument& model) {
  static_assert(sizeof(PrefixTree) <= kPrefixesSize * sizeof(int32_t));
  const Argument tree("prefixes", prefixes);
  tree.require_shape({kPrefixesSize}, "[kPrefixesSize]");
  return reinterpret_cast<PrefixTree*>(index_data(tree, model));
}

SequenceExtents step_queries(const Argument& offsets, int64_t queries, const Argument& lengths,
                             int group) {
  const int most = std::min(kMaxTokens, kMaxQueryRows / group);
  if (offsets) {
    offsets.require_shape({lengths.size(0) + 1}, "[batch + 1]");
    return {.capacity = most, .packing = Packing::packed, .offsets = index_data(offsets, lengths)};
  }
  if (queries < 0 || queries > most) refuse("queries is ", queries, "; expected 0 to ", most);
  return {.capacity = static_cast<int>(queries)};
}

}  // namespace pagewarp
