#include "rowwise/problem/append_arguments.hpp"

#include <limits>

#include "attention/problem/descale.hpp"
#include "attention/problem/problem.hpp"
#include "rowwise/problem/strip_tensor.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"
#include "runtime/widths.hpp"

namespace pagewarp {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

/// Fills an AppendProblem in steps, each of which checks its arguments against what is there.
class AppendBuilder {
 public:
  AppendBuilder(const AppendArgs& args, const AppendNames& names)
      : args_(args),
        k_(names.k, args.k),
        v_(names.v, args.v),
        offsets_(names.offsets, args.cu_seqlens) {}

  AppendProblem build() {
    read_tokens();
    read_caches();
    if (args_.slot_mapping) {
      read_slots();
    } else {
      read_sequences();
    }
    read_rotary();
    read_descales();
    read_latent();
    return problem_;
  }

 private:
  void require_like_k(const Argument& tensor) const {
    tensor.require_dtype_of(k_);
    tensor.require_device_of(k_);
  }

  const int32_t* per_sequence(const Argument& vector) const {
    vector.require_shape({problem_.batch}, "[batch]");
    return index_data(vector, k_);
  }

  TokenIndices per_token(const Argument& tensor) const {
    require_one_per_token(tensor, k_);
    tensor.require_dtype({DType::int32, DType::int64});
    tensor.require_device_of(k_);
    tensor.require_addressable();
    return {.data = tensor.data<const void>(),
            .dtype = tensor.dtype(),
            .entry_stride = k_.rank() == 3 ? 0 : tensor.stride(0),
            .token_stride = tensor.stride(-1)};
  }

  static Transfer transfer_from(const Argument& tensor) {
    const PagedTensor source = as_token_tensor(tensor);
    return {.source = source,
            .grid = StripGrid(source),
            .extents = {.capacity = source.page_size},
            .dtype = tensor.dtype()};
  }

  void read_tokens() {
    require_token_rank(k_);
    k_.require_valid_device();
    if (!k_.is_fp8()) k_.require_product_dtype();
    problem_.keys = transfer_from(k_);

    require_token_rank(v_);
    v_.require_shape_but_width(k_, v_.size(-1), "that of the new keys, with any head dimension");
    require_like_k(v_);
    problem_.values = transfer_from(v_);
  }

  void read_caches() {
    const Argument k_cache("k_cache", args_.k_cache);
    k_cache.require_rank(4, "[pages, page_size, kv_heads, dim] or [rows, tokens, kv_heads, dim]");
    if (k_cache.is_fp8()) k_.require_dtype({DType::float16, DType::bfloat16, DType::float8_e4m3});
    problem_.keys.quantises = problem_.values.quantises = k_cache.is_fp8() && !k_.is_fp8();
    problem_.keys.target = read_cache(k_cache, k_cache, k_);
    problem_.values.target = read_cache({"v_cache", args_.v_cache}, k_cache, v_);
  }

  PagedTensor read_cache(const Argument& cache, const Argument& slots,
                         const Argument& tokens) const {
    const bool is_odd = args_.page_table && cache.rank() == 4 && cache.size(-1) < tokens.size(-1) &&
                        padded_width(cache.size(-1)) == tokens.size(-1);
    cache.require_shape(
        {slots.size(0), slots.size(1), tokens.size(-2), (is_odd ? cache : tokens).size(-1)},
        "the slots of k_cache, with the heads and head dimension of the new tokens");
    cache.require_dtype_of(slots.is_fp8() ? slots : k_);
    cache.require_device_of(k_);
    const PagedTensor paged = as_strip_tensor(cache, is_odd);
    cache.require_no_overlap();
    return paged;
  }

  void read_slots() {
    for (const Argument& other : {Argument("cache_seqlens", args_.cache_seqlens), offsets_,
                                  Argument("page_table", args_.page_table),
                                  Argument("cache_batch_idx", args_.cache_batch_idx)}) {
      if (other) refuse(other.name(), " is given with slot_mapping; expected only one of them");
    }
    problem_.slots = per_token({"slot_mapping", args_.slot_mapping});
  }

  void read_sequences() {
    if (!args_.cache_seqlens) {
      refuse("cache_seqlens is absent; expected it, or slot_mapping, to say where the tokens go");
    }
    if (k_.rank() == 3) {
      offsets_.require_rank(1, "[batch + 1], since the new tokens are packed");
      problem_.batch = offsets_.require_size(0, "entries", 1, kMaxSequences + 1) - 1;
      problem_.keys.extents.packing = Packing::packed;
      problem_.keys.extents.offsets = index_data(offsets_, k_);
      problem_.values.extents = problem_.keys.extents;
    } else {
      if (offsets_) k_.require_rank(3, "[tokens, kv_heads, dim], since offsets are given");
      problem_.batch = k_.require_size(0, "sequences", 0, kMaxSequences);
    }
    problem_.lengths = per_sequence({"cache_seqlens", args_.cache_seqlens});
    if (args_.cache_batch_idx) {
      problem_.cache_batch_idx = per_sequence({"cache_batch_idx", args_.cache_batch_idx});
    }

    problem_.cache_rows = problem_.keys.target.pages;
    problem_.capacity = problem_.keys.target.page_size;
    if (args_.page_table) {
      read_page_table();
    } else if (!args_.cache_batch_idx && problem_.cache_rows != problem_.batch) {
      refuse("k_cache has a batch of ", problem_.cache_rows, "; expected ", problem_.batch,
             ", as cache_seqlens has, or a cache_batch_idx or page_table");
    }
  }

  void read_page_table() {
    const CheckedPageTable checked =
        as_page_table({"page_table", args_.page_table}, k_,
                      args_.cache_batch_idx ? 0 : problem_.batch, problem_.keys.target.page_size);
    problem_.page_table = checked.table;
    problem_.cache_rows = checked.rows;
    problem_.capacity = checked.capacity;
  }

  void read_rotary() {
    if (!args_.rotary_cos && !args_.rotary_sin && !args_.rotary_positions) return;
    const Argument cos("rotary_cos", args_.rotary_cos);
    if (cos) require_rotatable(k_);
    cos.require_rank(2, "[positions, pairs]");
    const int64_t pairs = cos.size(1);
    const int most_pairs = problem_.keys.target.width / 2;
    if (pairs == 0 || pairs > most_pairs) {
      refuse("rotary_cos has ", pairs, " pairs; expected 1 to ", most_pairs,
             ", which is half the head dimension");
    }
    cos.require_float32_or(k_.dtype());
    const Argument sin("rotary_sin", args_.rotary_sin);
    sin.require_shape({cos.size(0), pairs}, "that of rotary_cos");
    sin.require_dtype_of(cos);
    problem_.rotary = {
        .cos = rotary_table(cos),
        .sin = rotary_table(sin),
        .dtype = cos.dtype(),
        .positions = cos.require_size(0, "positions", 0, kMaxInt),
        .pairs = static_cast<int>(pairs),
        .interleaved = args_.rotary_interleaved,
        .in_strips = pairs % kStripColumns == 0 && cos.has_vector_rows() && sin.has_vector_rows()};

    if (args_.rotary_positions || args_.slot_mapping) {
      problem_.positions = per_token({"rotary_positions", args_.rotary_positions});
    } else {
      problem_.first_positions = problem_.lengths;
    }
  }

  void read_descales() {
    const int batch = args_.slot_mapping ? problem_.keys.source.pages : problem_.batch;
    const Argument k_cache("k_cache", args_.k_cache);
    problem_.keys.descale = as_descale({"k_descale", args_.k_descale}, k_cache, batch);
    problem_.values.descale = as_descale({"v_descale", args_.v_descale}, k_cache, batch);
  }

  /// Where the values are the keys' first columns, writing both would be a race.
  void read_latent() {
    const Argument k_cache("k_cache", args_.k_cache);
    const Argument v_cache("v_cache", args_.v_cache);
    if (k_.empty() || k_cache.empty() || !v_cache.is_first_columns_of(k_cache)) return;
    if (!v_.is_first_columns_of(k_)) {
      refuse(v_.name(), " is a tensor of its own, but v_cache is a view of the first columns of ",
             "k_cache; expected the same view of ", k_.name());
    }
    if (args_.rotary_cos) {
      refuse("rotary_cos is given, but the first columns of k_cache are v_cache; expected the ",
             "other columns alone as k_cache");
    }
    if (args_.k_descale || args_.v_descale) {
      refuse(args_.k_descale ? "k_descale" : "v_descale", " is given, but the first columns of ",
             "k_cache are v_cache; expected FP8 caches that do not overlap");
    }
    problem_.values = {};
  }

  Rotary::Table rotary_table(const Argument& table) const {
    table.require_device_of(k_);
    table.require_contiguous_rows();
    return {.data = table.data<const char>(), .row_stride = table.byte_stride(0)};
  }

  const AppendArgs& args_;
  Argument k_;
  Argument v_;
  Argument offsets_;
  AppendProblem problem_;
};

}  // namespace

void require_rotatable(const Argument& tokens) {
  if (tokens.is_fp8()) {
    refuse("rotary_cos is given, but ", tokens.name(),
           " has dtype float8_e4m3; expected bfloat16 or float16 to rotate");
  }
}

AppendProblem make_append_problem(const AppendArgs& args, const AppendNames& names) {
  return AppendBuilder(args, names).build();
}

}  // namespace pagewarp
