#include "indexer/problem/arguments.hpp"

#include <limits>

#include "runtime/batch_limits.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::indexer {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

/// Fills a Problem in steps, each of which checks its arguments against what is already there.
class ProblemBuilder {
 public:
  explicit ProblemBuilder(const SelectKeysArgs& args) : args_(args), q_("q", args.q) {}

  Problem build(Output output) {
    read_queries();
    read_weights();
    read_cache();
    read_lengths();
    if (args_.top < 1 || args_.top > kMaxTop) {
      refuse("top is ", args_.top, "; expected 1 to ", kMaxTop);
    }
    problem_.top = args_.top;
    if (output == Output::required || args_.out) read_out();
    require_sm_margin(args_.sm_margin);
    return problem_;
  }

 private:
  bool is_packed() const { return static_cast<bool>(args_.cu_seqlens_q); }

  /// For a tensor whose first axes are the tokens of `q`, as has been checked.
  template <class T>
  TokenRows<T> as_token_rows(const Argument& tensor, DType dtype) const {
    tensor.require_dtype({dtype});
    tensor.require_device_of(q_);
    tensor.require_addressable();
    return {.data = tensor.data<T>(),
            .page_stride = is_packed() ? 0 : tensor.stride(0),
            .token_stride = tensor.stride(is_packed() ? 0 : 1)};
  }

  void require_row_per_token(const Argument& tensor, int64_t width, const char* axes) const {
    if (is_packed()) {
      tensor.require_shape({q_.size(0), width}, axes);
    } else {
      tensor.require_shape({q_.size(0), q_.size(1), width}, axes);
    }
  }

  void read_queries() {
    q_.require_rank(is_packed() ? 3 : 4, is_packed()
                                             ? "[tokens, heads, 128] with cu_seqlens_q"
                                             : "[batch, tokens, heads, 128] without cu_seqlens_q");
    q_.require_valid_device();
    q_.require_dtype({DType::float8_e4m3});
    if (q_.size(-1) != kHeadDim) {
      refuse("q has head dimension ", q_.size(-1), "; expected ", kHeadDim);
    }
    problem_.q = q_.as_paged({.pages = "sequences",
                              .max_pages = kMaxSequences,
                              .tokens = "tokens",
                              .max_tokens = kMaxTokens,
                              .max_heads = kMaxHeads,
                              .max_width = kHeadDim});
    const Queries queries = as_queries(problem_.q, {"cu_seqlens_q", args_.cu_seqlens_q}, q_);
    problem_.batch = queries.batch;
    problem_.queries = queries.extents;
  }

  void read_weights() {
    const Argument weights("weights", args_.weights);
    require_row_per_token(weights, problem_.q.heads, "that of q, without its last axis");
    problem_.weights = as_token_rows<const float>(weights, DType::float32);
    weights.require_contiguous_rows();
  }

  void read_cache() {
    constexpr int kScalesInVector = kVectorBytes / sizeof(float);
    const Argument cache("cache", args_.cache);
    cache.require_rank(3, "[pages, page_size, 132]");
    cache.require_records("the indexer", kRecordBytes);
    cache.require_device_of(q_);
    const int pages = cache.require_size(0, "pages", 0, kMaxInt);
    const int page_size = cache.require_size(1, "keys in a page", 1, kMaxTokens);
    if (page_size % kScalesInVector != 0) {
      refuse("cache has ", page_size, " keys in a page; expected a multiple of ", kScalesInVector);
    }
    cache.require_gapless_pages();
    problem_.codes = {.data = cache.data<char>(),
                      .pages = pages,
                      .page_size = page_size,
                      .heads = 1,
                      .width = kHeadDim,
                      .page_stride = cache.byte_stride(0),
                      .token_stride = kHeadDim};
    problem_.return_positions = args_.return_positions;
    if (!args_.return_positions && problem_.codes.tokens() > kMaxInt) {
      refuse("cache has ", problem_.codes.tokens(), " slots; expected at most ", kMaxInt,
             ", which int32 can name, or return_positions");
    }
  }

  void read_lengths() {
    const CheckedPageTable checked = as_page_table({"page_table", args_.page_table}, q_,
                                                   problem_.batch, problem_.codes.page_size);
    problem_.page_table = checked.table;
    problem_.keys.capacity = checked.capacity;

    const Argument used("seqused_k", args_.seqused_k);
    const Argument lengths("row_lengths", args_.row_lengths);
    if (static_cast<bool>(used) == static_cast<bool>(lengths)) {
      refuse("seqused_k and row_lengths are both ", used ? "given" : "absent",
             "; expected one of them, to say which keys a row sees");
    }
    if (used) {
      used.require_shape({problem_.batch}, "[batch]");
      problem_.keys.used = index_data(used, q_);
    } else {
      require_one_per_token(lengths, q_);
      problem_.row_lengths = as_token_rows<const int32_t>(lengths, DType::int32);
    }
  }

  void read_out() {
    const Argument out("out", args_.out);
    require_row_per_token(out, problem_.top, "the tokens of q, and then top");
    problem_.out = as_token_rows<int32_t>(out, DType::int32);
    out.require_contiguous_rows();
    out.require_no_overlap();
  }

  const SelectKeysArgs& args_;
  Argument q_;
  Problem problem_;
};

}  // namespace

Problem make_problem(const SelectKeysArgs& args, Output output) {
  return ProblemBuilder(args).build(output);
}

}  // namespace pagewarp::indexer
