#include "attention/problem/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/problem/common_arguments.hpp"
#include "attention/problem/descale.hpp"
#include "attention/problem/flex_arguments.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"
#include "runtime/widths.hpp"

namespace pagewarp {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();
/// Up to this width, a `v` in the first columns of `k` is only a tensor with odd strides.
constexpr int kMaxNarrowKeyDim = 256;

/// What the axes of q, k, v or out mean, in the words that a refusal uses.
struct Layout {
  int rank;
  const char* axes;
  const char* pages = nullptr;  ///< What the first of four axes counts.
  int max_pages = kMaxInt;
  const char* tokens = "tokens";
};

constexpr Layout kDenseQueries{.rank = 4,
                               .axes = "[batch, tokens, heads, dim] without cu_seqlens_q",
                               .pages = "sequences",
                               .max_pages = kMaxSequences};
constexpr Layout kPackedQueries{.rank = 3, .axes = "[tokens, heads, dim] with cu_seqlens_q"};
constexpr Layout kDenseKeys{
    .rank = 4,
    .axes = "[batch, tokens, kv_heads, dim] without cu_seqlens_k or page_table",
    .pages = "rows"};
constexpr Layout kPackedKeys{.rank = 3,
                             .axes = "[tokens, kv_heads, dim] with cu_seqlens_k and no page_table"};
constexpr Layout kPagedKeys{.rank = 4,
                            .axes = "[pages, page_size, kv_heads, dim] with page_table",
                            .pages = "pages",
                            .tokens = "tokens in a page"};

PagedTensor as_paged(const Argument& tensor, const Layout& layout, int max_width = kMaxHeadDim,
                     bool takes_odd_widths = false) {
  return tensor.as_paged({.pages = layout.pages,
                          .max_pages = layout.max_pages,
                          .tokens = layout.tokens,
                          .max_tokens = kMaxTokens,
                          .max_heads = kMaxQueryRows,
                          .max_width = max_width,
                          .takes_odd_widths = takes_odd_widths});
}

/// Rounds the width up, and returns by how much.
int pad(PagedTensor& cache) {
  const int padding = static_cast<int>(padded_width(cache.width)) - cache.width;
  cache.width += padding;
  return padding;
}

/// Fills a Problem in steps, each of which checks its arguments against what is already there.
class ProblemBuilder {
 public:
  explicit ProblemBuilder(const AttentionArgs& args) : args_(args), q_("q", args.q) {}

  Problem build(Output output) {
    read_queries();
    read_keys_and_values();
    read_latent();
    read_key_extents();
    read_descales();
    if (args_.tree_mask || args_.tree_keys != 0) read_tree();
    if (output == Output::required || args_.out) read_out();
    if (args_.lse) read_lse();
    if (args_.sinks) read_sinks({"sinks", args_.sinks}, q_, problem_);
    read_scalars();
    if (args_.shared_prefix_len != 0) read_shared_prefix();
    if (args_.prefixes) read_prefix_tree();
    read_scheduling();
    read_flex_options(args_, problem_);
    return problem_;
  }

 private:
  bool packed_queries() const { return static_cast<bool>(args_.cu_seqlens_q); }
  bool packed_keys() const { return args_.cu_seqlens_k && !args_.page_table; }
  const Layout& query_layout() const { return packed_queries() ? kPackedQueries : kDenseQueries; }

  const Layout& key_layout() const {
    if (args_.page_table) return kPagedKeys;
    return packed_keys() ? kPackedKeys : kDenseKeys;
  }

  /// Whether the call is latent attention with `qv` in the first columns of `q`, as `v` is in `k`.
  bool keys_hold_values() const {
    const Argument k("k", args_.k);
    const Argument v("v", args_.v);
    return k.rank() == key_layout().rank && k.size(-1) > kMaxNarrowKeyDim && !args_.qv &&
           v.is_first_columns_of(k) && v.size(-1) <= kMaxHeadDim && v.size(-1) < k.size(-1) &&
           k.size(-1) <= v.size(-1) + kMaxLatentKeyDim;
  }

  bool is_latent() const { return args_.qv || keys_hold_values(); }

  /// Such a cache needs the kernels for `Problem::is_flex`.
  bool takes_odd_widths() const {
    return args_.page_table && !problem_.fp8_cache && !is_latent() && !args_.tree_mask &&
           !args_.block_indices;
  }

  int max_value_width(const Argument& tensor) const {
    return tensor.is_fp8() && !is_latent() ? kMaxFp8HeadDim : kMaxHeadDim;
  }

  int max_key_width(const Argument& tensor) const {
    return max_value_width(tensor) + (keys_hold_values() ? kMaxLatentKeyDim : 0);
  }

  void require_like_q(const Argument& tensor) const {
    tensor.require_dtype_of(q_);
    tensor.require_device_of(q_);
  }

  const int32_t* indices(const Argument& tensor) const { return index_data(tensor, q_); }

  const int32_t* per_sequence(const Argument& vector) const {
    if (!vector) return nullptr;
    vector.require_shape({problem_.batch}, "[batch]");
    return indices(vector);
  }

  void read_queries() {
    q_.require_rank(query_layout().rank, query_layout().axes);
    q_.require_valid_device();
    problem_.fp8_queries = q_.is_fp8();
    if (!problem_.fp8_queries) q_.require_product_dtype();
    problem_.dtype = out_dtype(q_.dtype());
    if (problem_.fp8_queries && is_latent()) {
      refuse("q has dtype float8_e4m3; expected bfloat16 or float16 for latent attention");
    }
    if (!problem_.fp8_queries && q_.size(-1) > max_key_width(q_)) {
      refuse("q has head dimension ", q_.size(-1), "; expected a multiple of 8 from 8 to ",
             kMaxHeadDim, ", or up to ", kMaxLatentKeyDim,
             " more than v where v is a view of the first columns of k");
    }
    problem_.q = as_paged(q_, query_layout(), max_key_width(q_));
    require_query_rows(q_);

    const Queries queries = as_queries(problem_.q, {"cu_seqlens_q", args_.cu_seqlens_q}, q_);
    problem_.batch = queries.batch;
    problem_.queries = queries.extents;
    problem_.queries.used = per_sequence({"seqused_q", args_.seqused_q});
  }

  void require_key_dtype(const Argument& k) const {
    if (!k.is_fp8()) {
      if (q_.is_fp8()) {
        refuse("q has dtype float8_e4m3, but k has ", dtype_text(k.dtype()),
               "; expected FP8 queries only with FP8 keys and values");
      }
      k.require_dtype_of(q_);
    } else if (q_.dtype() == DType::float32) {
      refuse("q has dtype float32 with a float8_e4m3 k; expected bfloat16, float16 or float8_e4m3");
    } else if (args_.v && args_.v.dtype != k.dtype()) {
      refuse("k has dtype float8_e4m3, but v has ", dtype_text(args_.v.dtype),
             "; expected both in FP8, or neither");
    }
  }

  void read_keys_and_values() {
    const Layout& layout = key_layout();
    const Argument k("k", args_.k);
    k.require_rank(layout.rank, layout.axes);
    problem_.fp8_cache = k.is_fp8();
    require_key_dtype(k);
    k.require_device_of(q_);
    const bool odd = takes_odd_widths();
    if (k.size(-1) > problem_.q.width ||
        (odd ? padded_width(k.size(-1)) : k.size(-1)) != problem_.q.width) {
      refuse("k has head dimension ", k.size(-1), "; expected ", problem_.q.width, ", as q has");
    }
    problem_.k = as_paged(k, layout, max_key_width(k), odd);
    if (problem_.q.heads % problem_.k.heads != 0) {
      refuse("q has ", problem_.q.heads, " heads; expected a multiple of the ", problem_.k.heads,
             " heads of k");
    }
    problem_.group = Divisor(problem_.q.heads / problem_.k.heads);

    const Argument v("v", args_.v);
    v.require_rank(layout.rank, layout.axes);
    v.require_shape_but_width(k, v.size(-1), "that of k, with any head dimension");
    v.require_dtype_of(problem_.fp8_cache ? k : q_);
    v.require_device_of(q_);
    problem_.v = as_paged(v, layout, max_value_width(v), odd);
    problem_.padding = {.keys = pad(problem_.k), .values = pad(problem_.v)};
  }

  void read_latent() {
    problem_.keys_hold_values = keys_hold_values();
    if (problem_.keys_hold_values) {
      problem_.qv = cut_columns(problem_.q, problem_.v.width, problem_.dtype);
      cut_columns(problem_.k, problem_.v.width, args_.k.dtype);
    }
    const Argument qv("qv", args_.qv);
    if (!qv) return;
    if (problem_.k.width > kMaxLatentKeyDim) {
      refuse("qv is given, and k has head dimension ", problem_.k.width, "; expected at most ",
             kMaxLatentKeyDim, " for latent attention");
    }
    qv.require_shape_but_width(q_, problem_.v.width, "that of q, with the head dimension of v");
    require_like_q(qv);
    problem_.qv = as_paged(qv, query_layout());
  }

  void read_descales() {
    const Argument k("k", args_.k);
    problem_.q_descale = as_descale({"q_descale", args_.q_descale}, k, problem_.batch);
    problem_.k_descale = as_descale({"k_descale", args_.k_descale}, k, problem_.batch);
    problem_.v_descale = as_descale({"v_descale", args_.v_descale}, k, problem_.batch);
  }

  void read_tree() {
    require_tree_keys(args_.tree_keys);
    const Argument words("tree_mask", args_.tree_mask);
    if (!words) {
      refuse("tree_keys is ", args_.tree_keys, " with no tree_mask; expected 0, or a tree_mask");
    }
    require_one_per_token(words, q_);
    words.require_dtype({DType::int64});
    words.require_device_of(q_);
    words.require_addressable();
    problem_.tree = {.words = words.data<const uint64_t>(),
                     .page_stride = packed_queries() ? 0 : words.stride(0),
                     .token_stride = words.stride(-1),
                     .least_keys = args_.tree_keys,
                     .most_keys = args_.tree_keys > 0 ? args_.tree_keys : kMaxTreeKeys};
  }

  void read_key_extents() {
    SequenceExtents& keys = problem_.keys;
    keys.used = per_sequence({"seqused_k", args_.seqused_k});
    keys.left_pad = per_sequence({"cache_leftpad", args_.cache_leftpad});
    if (const Argument offsets{"cu_seqlens_k", args_.cu_seqlens_k}) {
      offsets.require_shape({problem_.batch + 1}, "[batch + 1]");
      keys.offsets = indices(offsets);
    }
    problem_.cache_batch_idx = per_sequence({"cache_batch_idx", args_.cache_batch_idx});

    keys.capacity = problem_.k.page_size;
    problem_.cache_rows = problem_.k.pages;
    if (args_.page_table) {
      read_page_table();
      if (args_.seqused_k) keys.offsets = nullptr;
    } else if (packed_keys()) {
      if (args_.cache_batch_idx) {
        refuse("cache_batch_idx is given with packed keys; expected a dense cache or a page_table");
      }
      keys.packing = Packing::packed;
    } else if (!args_.cache_batch_idx && problem_.cache_rows != problem_.batch) {
      refuse("k has a batch of ", problem_.cache_rows, "; expected ", problem_.batch,
             ", as q has, or a cache_batch_idx");
    }
    if (problem_.k.pages == 0) keys.capacity = 0;
  }

  void read_page_table() {
    const Argument table("page_table", args_.page_table);
    table.require_rank(2, "[rows, pages per row]");
    problem_.cache_rows = table.require_size(0, "rows", 0, kMaxInt);
    if (!args_.cache_batch_idx && problem_.cache_rows < problem_.batch) {
      refuse("page_table has ", problem_.cache_rows, " rows; expected at least the batch of ",
             problem_.batch, ", or a cache_batch_idx");
    }
    const int page_size = problem_.k.page_size;
    const Divisor divisor(std::max(page_size, 1));
    if (table.size(1) > divisor.quotient(kMaxTokens)) {
      refuse("page_table has ", table.size(1), " pages of ", page_size,
             " tokens in a row; expected at most ", kMaxTokens, " tokens in a row");
    }
    problem_.keys.capacity = static_cast<int>(table.size(1)) * page_size;
    problem_.page_table = {
        .ids = indices(table), .row_stride = table.stride(0), .page_size = divisor};
  }

  void read_out() {
    const Argument out("out", args_.out);
    out.require_shape_but_width(q_, problem_.v.width, "that of q, with the head dimension of v");
    if (problem_.fp8_queries) {
      out.require_dtype({problem_.dtype});
    } else {
      out.require_dtype_of(q_);
    }
    out.require_device_of(q_);
    problem_.out = as_paged(out, query_layout());
    out.require_no_overlap();
  }

  void read_lse() {
    const Argument lse("lse", args_.lse);
    problem_.lse = as_lse(lse, q_);
    lse.require_no_overlap();
  }

  void read_scalars() {
    problem_.mask = make_mask(args_.window, args_.chunk);
    if (args_.causal) problem_.mask.right = 0;
    problem_.scale =
        checked_scale(args_.scale, problem_.k.width - problem_.padding.keys + problem_.qv.width);
    problem_.softcap = args_.softcap;
    if (!std::isfinite(args_.softcap) || args_.softcap < 0) {
      refuse("softcap is ", args_.softcap, "; expected a finite positive number, or 0 for none");
    }
    require_sm_margin(args_.sm_margin);
  }

  void read_shared_prefix() {
    const int64_t keys = args_.shared_prefix_len;
    if (keys < 0) refuse("shared_prefix_len is ", keys, "; expected 0 or more");
    if (!args_.page_table) {
      refuse("shared_prefix_len is ", keys, " with no page_table; expected 0, or paged keys");
    }
    if (keys > problem_.keys.capacity) {
      refuse("shared_prefix_len is ", keys, "; expected at most ", problem_.keys.capacity,
             ", a sequence's slots in page_table");
    }
    problem_.prefix.promised = static_cast<int>(keys);
  }

  void read_prefix_tree() {
    if (!args_.page_table) refuse("prefixes is given with no page_table; expected paged keys");
    if (problem_.batch > kMaxPrefixBatch) {
      refuse("prefixes is given with ", problem_.batch, " sequences; expected at most ",
             kMaxPrefixBatch);
    }
    problem_.prefix.tree = prefixes_data(args_.prefixes, q_);
  }

  void read_scheduling() {
    if (args_.max_seqlen_q < 0) {
      refuse("max_seqlen_q is ", args_.max_seqlen_q, "; expected a length, or 0 for unknown");
    }
    problem_.max_queries = static_cast<int>(std::min<int64_t>(args_.max_seqlen_q, kMaxTokens));
    problem_.batch_invariant = args_.batch_invariant;
    if (args_.plan) problem_.start_hints = plan_data(args_.plan, q_);
  }

  const AttentionArgs& args_;
  Argument q_;
  Problem problem_;
};

}  // namespace

Problem make_problem(const AttentionArgs& args, Output output) {
  return ProblemBuilder(args).build(output);
}

}  // namespace pagewarp
