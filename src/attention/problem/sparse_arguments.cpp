#include "attention/problem/sparse_arguments.hpp"

#include <algorithm>
#include <limits>

#include "attention/problem/common_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();
/// Two such lists are as many terms as the tensor cores should add up (runtime/long_runs.hpp).
constexpr int kMaxSlots = 1 << 15;
constexpr int kMaxListedHeadDim = 256;  ///< On a GPU.

/// What a refusal calls the members of a `SelectedKeys`.
struct KeyNames {
  const char* cache;
  const char* slots;
  const char* counts;
};

PagedTensor as_rows(const Argument& tensor) {
  return tensor.as_paged({.pages = nullptr,
                          .max_pages = 1,
                          .tokens = "rows",
                          .max_tokens = kMaxTokens,
                          .max_heads = kMaxQueryRows,
                          .max_width = kLatentDim + kRotaryDim});
}

/// Fills a SparseProblem in steps, each of which checks its arguments against what is there.
class SparseBuilder {
 public:
  explicit SparseBuilder(const SparseAttentionArgs& args) : args_(args), q_("q", args.q) {}

  SparseProblem build(Output output) {
    read_queries();
    require_format();
    SparseProblem problem;
    problem.sources[0] = read_keys(args_.keys, {"cache", "slots", "counts"});
    if (const SelectedKeys& extra = args_.extra; extra.cache || extra.slots || extra.counts) {
      problem.sources[1] = read_keys(extra, {"extra_cache", "extra_slots", "extra_counts"});
    }
    if (output == Output::required || args_.out) read_out();
    if (const Argument lse{"lse", args_.lse}) {
      rows_.lse = as_lse(lse, q_);
      lse.require_no_overlap();
    }
    if (args_.sinks) read_sinks({"sinks", args_.sinks}, q_, rows_);
    rows_.scale = checked_scale(args_.scale, key_width());
    rows_.batch_invariant = args_.batch_invariant;
    require_sm_margin(args_.sm_margin);
    problem.rows = rows_;
    return problem;
  }

 private:
  int key_width() const { return rows_.qv.width + rows_.q.width; }

  /// For `qv` and `out`.
  PagedTensor as_latent_rows(const Argument& tensor) const {
    tensor.require_shape_but_width(q_, kLatentDim, "[rows, heads, 512]");
    tensor.require_dtype_of(q_);
    tensor.require_device_of(q_);
    return as_rows(tensor);
  }

  void read_queries() {
    q_.require_rank(3, "[rows, heads, dim]");
    q_.require_valid_device();
    if (q_.device() == kCpu) {
      q_.require_dtype({DType::bfloat16, DType::float32});
    } else {
      q_.require_dtype({DType::bfloat16});
    }
    const int64_t width = q_.size(-1);
    if (args_.qv ? width != kRotaryDim : width != kLatentDim && width != kLatentDim + kRotaryDim) {
      refuse("q has head dimension ", width, "; expected 576 or 512, or 64 beside a qv");
    }
    rows_.dtype = q_.dtype();
    rows_.q = as_rows(q_);
    require_query_rows(q_);
    rows_.qv =
        args_.qv ? as_latent_rows({"qv", args_.qv}) : cut_columns(rows_.q, kLatentDim, rows_.dtype);
    rows_.k.width = rows_.q.width;
    rows_.v.width = kLatentDim;
    rows_.k.heads = rows_.v.heads = rows_.batch = 1;
    rows_.group = Divisor(rows_.q.heads);
    rows_.queries.capacity = rows_.q.page_size;
  }

  void require_format() const {
    const CacheFormat format = args_.cache_format;
    if (format < CacheFormat::plain || format > CacheFormat::ds_v4) {
      refuse("cache_format is ", static_cast<int>(format), "; expected plain, ds-v3.2 or ds-v4");
    }
    if (format == CacheFormat::ds_v4 && key_width() != kLatentDim) {
      refuse("cache_format is ds-v4, but the queries are ", key_width(), " wide; expected ",
             kLatentDim, ", as its keys are");
    }
  }

  SlotLists read_keys(const SelectedKeys& keys, const KeyNames& names) const {
    SlotLists source{.cache = read_cache({names.cache, keys.cache})};
    const Argument slots(names.slots, keys.slots);
    slots.require_rank(2, "[rows, top]");
    slots.require_shape({q_.size(0), slots.size(1)}, "[rows, top]");
    source.lists = {.entries = index_data(slots, q_),
                    .token_stride = slots.stride(0),
                    .top = slots.require_size(1, "entries in a row", 0, kMaxSlots)};
    if (const Argument counts{names.counts, keys.counts}) {
      counts.require_shape({q_.size(0)}, "[rows]");
      source.lists.counts = index_data(counts, q_);
    }
    return source;
  }

  LatentCache read_cache(const Argument& cache) const {
    cache.require_rank(3, "[pages, page_size, width]");
    cache.require_device_of(q_);
    const int pages = cache.require_size(0, "pages", 0, kMaxInt);
    const int page_size = cache.require_size(1, "keys in a page", 0, kMaxTokens);
    LatentCache latent{.format = args_.cache_format,
                       .rows = {.data = cache.data<char>(),
                                .pages = pages,
                                .page_size = page_size,
                                .heads = 1,
                                .width = kLatentDim},
                       .page_size = Divisor(std::max(page_size, 1))};
    if (latent.format == CacheFormat::ds_v4) {
      cache.require_records("cache_format ds-v4", V4Record::kBytes);
      cache.require_gapless_pages();
      latent.rows.token_stride = V4Record::kRowBytes;
      latent.rotary_offset = V4Record::kCodes;
    } else {
      if (latent.format == CacheFormat::ds_v3_2) {
        cache.require_records("cache_format ds-v3.2", V32Record::kBytes);
        latent.rotary_offset = V32Record::kCodes + V32Record::kScaleBytes;
      } else {
        require_plain(cache);
        latent.rotary_offset = kLatentDim * element_bytes(cache.dtype());
      }
      cache.require_vector_rows();
      latent.rows.token_stride = cache.byte_stride(1);
    }
    latent.rows.page_stride = cache.byte_stride(0);
    return latent;
  }

  void require_plain(const Argument& cache) const {
    if (cache.is_fp8() || cache.dtype() == DType::uint8) {
      refuse(cache.name(), " has dtype ", dtype_text(cache.dtype()), " and no cache_format; ",
             "expected ", dtype_text(q_.dtype()), ", as q has, or records of ds-v3.2 or ds-v4");
    }
    cache.require_dtype_of(q_);
    if (cache.size(2) != key_width()) {
      refuse(cache.name(), " has keys of width ", cache.size(2), "; expected ", key_width(),
             ", as the queries have");
    }
  }

  void read_out() {
    const Argument out("out", args_.out);
    rows_.out = as_latent_rows(out);
    out.require_no_overlap();
  }

  const SparseAttentionArgs& args_;
  Argument q_;
  Problem rows_;
};

void require_heads_for_gpu(const Problem& problem) {
  if (problem.is_latent()) {
    refuse("block_indices is given with latent attention on a GPU; expected separate k and v, or ",
           "a call of sparse_attention");
  }
  if (const int width = std::max(problem.k.width, problem.v.width); width > kMaxListedHeadDim) {
    refuse("block_indices is given with head dimension ", width, " on a GPU; expected at most ",
           kMaxListedHeadDim);
  }
}

}  // namespace

SparseProblem make_sparse_problem(const SparseAttentionArgs& args, Output output) {
  return SparseBuilder(args).build(output);
}

BlockLists make_block_lists(const AttentionArgs& args, const Problem& problem) {
  const Argument indices("block_indices", args.block_indices);
  if (!indices) {
    if (args.block_size == 0) return {};
    refuse("block_size is ", args.block_size, " with no block_indices; expected 0, or both");
  }
  if (args.block_size < 1 || args.block_size > kMaxTokens) {
    refuse("block_size is ", args.block_size, "; expected 1 to ", kMaxTokens,
           ", the keys that an entry of block_indices names");
  }
  if (args.tree_mask || args.shared_prefix_len != 0) {
    refuse("block_indices is given with ", args.tree_mask ? "tree_mask" : "shared_prefix_len",
           "; expected only one of them");
  }

  const Argument q("q", args.q);
  const bool packed = q.rank() == 3;
  const char* axes =
      packed ? "[tokens, kv_heads or 1, top]" : "[batch, tokens, kv_heads or 1, top]";
  indices.require_rank(q.rank(), axes);
  const int64_t heads = indices.size(-2) == 1 ? 1 : problem.k.heads;
  if (packed) {
    indices.require_shape({q.size(0), heads, indices.size(-1)}, axes);
  } else {
    indices.require_shape({q.size(0), q.size(1), heads, indices.size(-1)}, axes);
  }
  const KeyLists lists{.entries = index_data(indices, q),
                       .page_stride = packed ? 0 : indices.stride(0),
                       .token_stride = indices.stride(-3),
                       .head_stride = indices.stride(-2),
                       .top = indices.require_size(-1, "entries in a row", 0, kMaxTokens)};
  // A larger block has no more keys, and every entry but 0 names none either way.
  const int block_size =
      std::min(static_cast<int>(args.block_size), std::max(problem.keys.capacity, 1));
  if (int64_t{lists.top} * block_size > kMaxTokens) {
    refuse("block_indices has ", lists.top, " entries in a row, of ", block_size,
           " keys each; expected at most ", kMaxTokens, " keys in all");
  }
  if (q.device() != kCpu) require_heads_for_gpu(problem);
  return {.lists = lists, .block_size = block_size};
}

}  // namespace pagewarp
