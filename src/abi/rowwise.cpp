// The C ABI of cache writes and merges.
#include <span>
#include <vector>

#include "abi/boundary.hpp"
#include "pagewarp/append.hpp"
#include "pagewarp/merge.hpp"

namespace pagewarp::c_abi {
namespace {

using c_abi::from_c;

static_assert(PAGEWARP_MAX_MERGE_PARTS == kMaxMergeParts);

AppendArgs from_c(const pagewarp_append_args* given) {
  const auto args = completed(given, pagewarp_append_defaults(), "append",
                              {offsetof(pagewarp_append_args, k_descale)});
  return {.k = from_c(args.k),
          .v = from_c(args.v),
          .k_cache = from_c(args.k_cache),
          .v_cache = from_c(args.v_cache),
          .slot_mapping = from_c(args.slot_mapping),
          .cache_seqlens = from_c(args.cache_seqlens),
          .cu_seqlens = from_c(args.cu_seqlens),
          .page_table = from_c(args.page_table),
          .cache_batch_idx = from_c(args.cache_batch_idx),
          .rotary_cos = from_c(args.rotary_cos),
          .rotary_sin = from_c(args.rotary_sin),
          .rotary_positions = from_c(args.rotary_positions),
          .rotary_interleaved = args.rotary_interleaved != 0,
          .validate = args.validate != 0,
          .k_descale = from_c(args.k_descale),
          .v_descale = from_c(args.v_descale)};
}

std::vector<AttentionState> parts_of(const pagewarp_merge_args& args) {
  if (args.part_count == 0 || args.part_count > kMaxMergeParts) {
    refuse("part_count is ", args.part_count, "; expected 1 to ", kMaxMergeParts);
  }
  if (args.parts == nullptr) refuse("parts is null; expected ", args.part_count, " states");
  std::vector<AttentionState> parts;
  for (const pagewarp_attention_state& part : std::span(args.parts, args.part_count)) {
    parts.push_back({.out = from_c(part.out), .lse = from_c(part.lse)});
  }
  return parts;
}

}  // namespace
}  // namespace pagewarp::c_abi

using namespace pagewarp;
using namespace pagewarp::c_abi;

pagewarp_status pagewarp_append_kv(const pagewarp_append_args* args, void* stream) {
  return status_of([&] { append_kv(from_c(args), stream); });
}

pagewarp_status pagewarp_merge_states(const pagewarp_merge_args* args, void* stream) {
  return status_of([&] {
    const auto merge = completed(args, pagewarp_merge_defaults(), "merge");
    merge_states({.parts = parts_of(merge), .out = from_c(merge.out), .lse = from_c(merge.lse)},
                 stream);
  });
}
