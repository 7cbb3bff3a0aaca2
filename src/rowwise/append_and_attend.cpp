#include "rowwise/append_and_attend.hpp"

#include <algorithm>

#include "attention/problem/arguments.hpp"
#include "attention/problem/common_arguments.hpp"
#include "attention/sm90/choice.hpp"
#include "attention/sm90/forward.hpp"
#include "attention/validate.hpp"
#include "rowwise/append.hpp"
#include "rowwise/problem/strip_tensor.hpp"
#include "rowwise/validate.hpp"
#include "runtime/refuse.hpp"
#include "runtime/widths.hpp"

namespace pagewarp {
namespace {

constexpr AppendNames kNames{.k = "new_k", .v = "new_v", .offsets = "cu_seqlens_k_new"};

/// Where each part of the workspace ends. Attention's own comes first.
struct WorkspaceParts {
  size_t attention;
  size_t lengths;
  size_t queries;
};

size_t aligned(size_t bytes) {
  constexpr size_t kCacheLine = 128;
  return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
}

/// Checks all of attention's arguments.
WorkspaceParts workspace_parts(const AttentionArgs& args, const NewTokens& tokens) {
  WorkspaceParts ends{};
  ends.attention = aligned(attention_workspace_bytes(args));
  if (!args.seqused_k) refuse("seqused_k is absent; expected it, to say where the new tokens go");
  ends.lengths = ends.attention + aligned(args.seqused_k.shape[0] * sizeof(int32_t));
  ends.queries = ends.lengths;
  if (tokens.rotary_cos) {
    require_rotatable({"q", args.q});
    const StripGrid grid(as_token_tensor({"q", args.q}));
    ends.queries += grid.strips() * column_offset(kStripColumns, args.q.dtype);
  }
  return ends;
}

/// Attention has accepted the cache and the batch, so it is the new tokens that are wrong if they
/// differ from those.
void require_fit(const Argument& tokens, const Argument& cache, int64_t batch) {
  require_token_rank(tokens);
  const int64_t heads = cache.size(-2);
  const int64_t width = padded_width(cache.size(-1));
  if (tokens.rank() == 3) {
    tokens.require_shape({tokens.size(0), heads, width}, "[tokens, kv_heads, dim]");
  } else {
    tokens.require_shape({batch, tokens.size(1), heads, width}, "[batch, tokens, kv_heads, dim]");
  }
  if (!cache.is_fp8()) tokens.require_dtype_of(cache);
  tokens.require_device_of(cache);
}

AppendProblem make_append(const AttentionArgs& args, const NewTokens& tokens) {
  const int64_t batch = args.seqused_k.shape[0];
  require_fit({kNames.k, tokens.k}, {"k", args.k}, batch);
  require_fit({kNames.v, tokens.v}, {"v", args.v}, batch);
  if (const Argument offsets{kNames.offsets, tokens.cu_seqlens}) {
    offsets.require_shape({batch + 1}, "[batch + 1]");
  }
  return make_append_problem({.k = tokens.k,
                              .v = tokens.v,
                              .k_cache = args.k,
                              .v_cache = args.v,
                              .cache_seqlens = args.seqused_k,
                              .cu_seqlens = tokens.cu_seqlens,
                              .page_table = args.page_table,
                              .cache_batch_idx = args.cache_batch_idx,
                              .rotary_cos = tokens.rotary_cos,
                              .rotary_sin = tokens.rotary_sin,
                              .rotary_interleaved = tokens.rotary_interleaved,
                              .k_descale = args.k_descale,
                              .v_descale = args.v_descale},
                             kNames);
}

/// Has the append rotate the queries into `memory`, and returns the tensor that they make there.
Tensor rotate_queries(AppendProblem& append, const AttentionArgs& args, const NewTokens& tokens,
                      void* memory) {  // NOLINT(misc-const-correctness): written through the view
  const Argument q("q", args.q);
  if (const Argument first{"rotary_seqlens", tokens.rotary_seqlens}) {
    first.require_shape({append.batch}, "[batch]");
    append.first_positions = index_data(first, q);
  }
  const bool packed = q.rank() == 3;
  const auto& size = args.q.shape;
  const Tensor rotated =
      packed
          ? Tensor::contiguous(memory, q.dtype(), q.device(), {size[0], size[1], size[2]})
          : Tensor::contiguous(memory, q.dtype(), q.device(), {size[0], size[1], size[2], size[3]});
  const PagedTensor source = as_token_tensor(q);
  append.queries = {.source = source,
                    .target = as_token_tensor({"q", rotated}),
                    .grid = StripGrid(source),
                    .extents = {.capacity = source.page_size,
                                .packing = packed ? Packing::packed : Packing::separate,
                                .offsets = static_cast<const int32_t*>(args.cu_seqlens_q.data)},
                    .dtype = q.dtype()};
  // Without a mask, FlashAttention-3 takes a sequence's queries for alternatives at one position.
  append.queries_advance =
      args.causal || args.window.left >= 0 || args.window.right >= 0 || args.chunk > 0;
  return rotated;
}

void validate_attention(const AttentionArgs& args, void* stream) {
  const Device device = args.q.device;
  const Problem problem = make_problem(args, Output::required);
  if (device == kCpu) {
    validate_contents(problem);
  } else {
    validate_device_contents(
        problem, {.device = device, .stream = stream, .workspace = nullptr, .sm_margin = 0});
  }
}

/// Attention's indices are checked against the new lengths, but before the cache is written.
void validate_both(const AppendProblem& append, const AttentionArgs& attend, void* stream) {
  const Device device = attend.q.device;
  validate_append(append, kNames, device, stream);
  run_append({.batch = append.batch,
              .keys = {.extents = append.keys.extents},
              .lengths = append.lengths,
              .new_lengths = append.new_lengths},
             device, stream);
  validate_attention(attend, stream);
}

/// Attention's descale as that of packed tokens, which `append_kv` takes for a batch of one.
Tensor descale_of_packed(const char* name, Tensor descale) {
  if (!descale || descale.rank != 2 || descale.shape[0] <= 1) return descale;
  if (descale.strides[0] != 0) {
    refuse(name, " has a batch stride of ", descale.strides[0], "; expected 0 or one element, ",
           "since packed tokens with slot_mapping belong to no sequence");
  }
  descale.shape[0] = 1;
  return descale;
}

AppendProblem make_slot_append(const AttentionArgs& args, const NewTokens& tokens) {
  for (const Argument& other :
       {Argument(kNames.offsets, tokens.cu_seqlens), Argument("rotary_cos", tokens.rotary_cos),
        Argument("rotary_sin", tokens.rotary_sin),
        Argument("rotary_seqlens", tokens.rotary_seqlens)}) {
    if (other) refuse(other.name(), " is given with slot_mapping; expected only one of them");
  }
  require_fit({kNames.k, tokens.k}, {"k", args.k}, tokens.k.shape[0]);
  require_fit({kNames.v, tokens.v}, {"v", args.v}, tokens.k.shape[0]);
  AppendArgs append{.k = tokens.k,
                    .v = tokens.v,
                    .k_cache = args.k,
                    .v_cache = args.v,
                    .slot_mapping = tokens.slot_mapping,
                    .k_descale = args.k_descale,
                    .v_descale = args.v_descale};
  if (tokens.k.rank == 3) {
    if (tokens.slot_mapping.rank == 1 && tokens.v.shape[0] == tokens.k.shape[0]) {
      append.k.shape[0] = append.v.shape[0] =
          std::min(tokens.k.shape[0], tokens.slot_mapping.shape[0]);
    }
    append.k_descale = descale_of_packed("k_descale", args.k_descale);
    append.v_descale = descale_of_packed("v_descale", args.v_descale);
  }
  return make_append_problem(append, kNames);
}

/// One with no tokens, unless they are as engines pass them: packed, with int64 slots.
CacheWrite as_cache_write(const AppendProblem& append) {
  const Transfer& keys = append.keys;
  const TokenIndices& slots = append.slots;
  if (keys.source.pages != 1 || slots.dtype != DType::int64 || slots.token_stride > 1 ||
      (slots.token_stride == 0 && keys.source.page_size > 1) || !append.values.source.has_rows()) {
    return {};
  }
  return {.tokens = keys.source.page_size,
          .k = keys.source,
          .v = append.values.source,
          .slots = static_cast<const int64_t*>(slots.data)};
}

/// Every check of both calls has passed.
void launch_at_slots(const AppendProblem& append, const AttentionArgs& args, Workspace workspace,
                     void* stream) {
  const CacheWrite write = as_cache_write(append);
  if (args.q.device != kCpu && write.tokens > 0 && !args.block_indices) {
    const Problem problem = make_problem(args, Output::required);
    if (problem.q.has_rows() && gpu::fwd::folds_write(problem, write)) {
      gpu::forward(problem, launch_of(args, workspace, stream), write);
      return;
    }
  }
  run_append(append, args.q.device, stream);
  attention(args, workspace, stream);
}

void append_at_slots_and_attend(const AttentionArgs& args, const NewTokens& tokens,
                                Workspace workspace, void* stream) {
  require_workspace(workspace, attention_workspace_bytes(args));
  const AppendProblem append = make_slot_append(args, tokens);
  if (validates(args.q.device, args.validate)) {
    validate_append(append, kNames, args.q.device, stream);
    validate_attention(args, stream);
  }
  launch_at_slots(append, args, workspace, stream);
}

}  // namespace

size_t append_and_attend_workspace_bytes(const AttentionArgs& args, const NewTokens& tokens) {
  if (tokens.slot_mapping) return attention_workspace_bytes(args);
  return workspace_parts(args, tokens).queries;
}

void append_and_attend(const AttentionArgs& args, const NewTokens& tokens, Workspace workspace,
                       void* stream) {
  // Only the back end knows whether a margin leaves it an SM.
  if (args.sm_margin > 0) describe_attention(args);
  if (tokens.slot_mapping) {
    append_at_slots_and_attend(args, tokens, workspace, stream);
    return;
  }

  const WorkspaceParts ends = workspace_parts(args, tokens);
  require_workspace(workspace, ends.queries);
  auto* memory = static_cast<char*>(workspace.data);
  AppendProblem append = make_append(args, tokens);
  AttentionArgs attend = args;
  append.new_lengths = reinterpret_cast<int32_t*>(memory + ends.attention);
  attend.seqused_k.data = append.new_lengths;
  if (tokens.rotary_cos) attend.q = rotate_queries(append, args, tokens, memory + ends.lengths);

  if (validates(args.q.device, args.validate)) validate_both(append, attend, stream);
  run_append(append, args.q.device, stream);
  attention(attend, {.data = memory, .bytes = ends.attention}, stream);
}

}  // namespace pagewarp
