#include "attention/problem/flex_arguments.hpp"

#include <cmath>
#include <limits>

#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

void require_one_or(int64_t size, int expected, const char* things) {
  if (size != 1 && size != expected) {
    refuse("mask was made for ", size, " ", things, "; expected ", expected,
           ", as q has, or 1 for all");
  }
}

const int32_t* mask_data(const Argument& tensor, const Argument& q) {
  tensor.require_dtype({DType::int32});
  tensor.require_device_of(q);
  tensor.require_contiguous_rows();
  return tensor.data<const int32_t>();
}

/// Of a tensor whose last axis is a row's own, and whose first may be absent.
MaskStrides strides_of(const Argument& tensor, const Problem& problem) {
  const bool has_batch = tensor.rank() == 4;
  if (has_batch) require_one_or(tensor.size(0), problem.batch, "sequences");
  require_one_or(tensor.size(-3), problem.q.heads, "heads");
  return {has_batch ? tensor.stride(0) : 0, tensor.stride(-3), tensor.stride(-2)};
}

void read_intervals(const AttentionArgs& args, const Problem& problem, MaskData& mask) {
  const Argument intervals("mask.intervals", args.mask.intervals);
  const bool packed = problem.queries.packing == Packing::packed;
  mask.by_token = packed && intervals.rank() == 3;
  if (!mask.by_token) intervals.require_rank(4, "[batch, heads, queries, 2 * intervals]");
  const int ends = intervals.require_size(-1, "ends of intervals", 2, 2 * kMaxMaskIntervals);
  if (ends % 2 != 0) refuse("mask.intervals has ", ends, " ends in a row; expected pairs");
  mask.count = ends / 2;
  mask.queries = intervals.require_size(-2, "queries", problem.q.has_rows() ? 1 : 0, kMaxTokens);
  mask.intervals = mask_data(intervals, {"q", args.q});
  mask.interval_strides = strides_of(intervals, problem);
  intervals.require_aligned_data(alignof(MaskInterval));
  const auto& [entry, head, row] = mask.interval_strides;
  if ((entry | head | row) % 2 != 0) refuse("mask.intervals has an odd stride; expected even ones");

  if ((mask.by_token || !packed) && mask.queries != problem.q.page_size) {
    refuse("mask was made for ", mask.queries, " queries; expected ", problem.q.page_size,
           ", as q has");
  }
}

void read_bitmaps(const AttentionArgs& args, const Problem& problem, MaskData& mask) {
  const Argument blocks("mask.blocks", args.mask.blocks);
  const Argument bitmaps("mask.bitmaps", args.mask.bitmaps);
  if (mask.by_token) refuse("mask.blocks is given with a row for each packed token; expected none");
  blocks.require_rank(4, "[batch, heads, blocks of queries, blocks of keys]");
  blocks.require_shape({blocks.size(0), blocks.size(1), ceil_div(mask.queries, kMaskBlock),
                        ceil_div(mask.keys, kMaskBlock)},
                       "[batch, heads, blocks of queries, blocks of keys]");
  mask.blocks = mask_data(blocks, {"q", args.q});
  mask.block_strides = strides_of(blocks, problem);

  constexpr int64_t kWords = kMaskBlock / kWordBits;
  bitmaps.require_rank(3, "[bitmaps, 128, 4]");
  mask.bitmap_count = bitmaps.require_size(0, "bitmaps", 0, std::numeric_limits<int>::max());
  bitmaps.require_shape({mask.bitmap_count, kMaskBlock, kWords}, "[bitmaps, 128, 4]");
  mask.bitmaps = reinterpret_cast<const uint32_t*>(mask_data(bitmaps, {"q", args.q}));
  if (!bitmaps.empty() && (bitmaps.stride(1) != kWords ||
                           (mask.bitmap_count > 1 && bitmaps.stride(0) != kMaskBlock * kWords))) {
    refuse("mask.bitmaps has gaps; expected a contiguous tensor");
  }
}

MaskData read_mask(const AttentionArgs& args, const Problem& problem) {
  MaskData mask;
  read_intervals(args, problem, mask);
  if (args.mask.keys < 0 || args.mask.keys > kMaxTokens) {
    refuse("mask was made for ", args.mask.keys, " keys; expected 0 to ", kMaxTokens);
  }
  mask.keys = static_cast<int>(args.mask.keys);
  // With lengths on the device, only validation can tell that the mask is too short.
  const bool all_keys_count = !args.page_table && !args.cu_seqlens_k && !args.seqused_k;
  if (all_keys_count && !args.cache_leftpad && mask.keys != problem.k.page_size) {
    refuse("mask was made for ", mask.keys, " keys; expected ", problem.k.page_size, ", as k has");
  }
  if (args.mask.blocks || args.mask.bitmaps) read_bitmaps(args, problem, mask);

  if (const Argument seen{"mask.seen", args.mask.seen}) {
    seen.require_rank(2, "[batch, keys / 32]");
    seen.require_shape({seen.size(0), ceil_div(mask.keys, kWordBits)}, "[batch, keys / 32]");
    require_one_or(seen.size(0), problem.batch, "sequences");
    mask.seen = reinterpret_cast<const uint32_t*>(mask_data(seen, {"q", args.q}));
    mask.seen_stride = seen.stride(0);
  }
  return mask;
}

Alibi read_alibi(const AttentionArgs& args, const Problem& problem) {
  const Argument slopes("alibi_slopes", args.alibi_slopes);
  if (slopes.rank() == 2) {
    slopes.require_shape({problem.batch, problem.q.heads}, "[heads] or [batch, heads]");
  } else {
    slopes.require_shape({problem.q.heads}, "[heads] or [batch, heads]");
  }
  slopes.require_dtype({DType::float32});
  slopes.require_device_of({"q", args.q});
  slopes.require_addressable();
  return {slopes.data<const float>(), slopes.rank() == 2 ? slopes.stride(0) : 0, slopes.stride(-1)};
}

Dropout read_dropout(const AttentionArgs& args, const Problem& problem) {
  if (std::isnan(args.dropout) || args.dropout < 0 || args.dropout > 1) {
    refuse("dropout is ", args.dropout, "; expected a probability from 0 to 1");
  }
  if (problem.fp8_cache) refuse("dropout is ", args.dropout, " with an FP8 cache; expected 0");
  const Argument seed("dropout_seed", args.dropout_seed);
  if (!seed) refuse("dropout is ", args.dropout, " with no dropout_seed; expected both");
  seed.require_shape({1}, "one element");
  seed.require_dtype({DType::int64});
  seed.require_device_of({"q", args.q});
  seed.require_addressable();
  return {args.dropout, seed.data<const int64_t>()};
}

void refuse_company(const AttentionArgs& args, const Problem& problem, const char* option) {
  const auto refuse_with = [&](bool given, const char* other) {
    if (given) refuse(option, " is given with ", other, "; expected only one of them");
  };
  refuse_with(problem.is_latent(), "latent attention");
  refuse_with(problem.fp8_queries, "float8_e4m3 queries");
  refuse_with(static_cast<bool>(args.tree_mask), "tree_mask");
  refuse_with(static_cast<bool>(args.block_indices), "block_indices");
}

}  // namespace

void read_flex_options(const AttentionArgs& args, Problem& problem) {
  if (args.mask || args.mask.blocks || args.mask.bitmaps || args.mask.seen) {
    refuse_company(args, problem, "mask");
    problem.custom = read_mask(args, problem);
  }
  if (args.alibi_slopes) {
    refuse_company(args, problem, "alibi_slopes");
    problem.alibi = read_alibi(args, problem);
  }
  if (args.dropout != 0) {
    refuse_company(args, problem, "dropout");
    problem.dropout = read_dropout(args, problem);
  }
}

}  // namespace pagewarp
