// The one table of attention's options. The operators' schemas, the reading of their arguments and
// the calls that Python makes are all generated from it.
//
// A new option needs a member of `AttentionArgs` and of its C twin, a row here, its check, the
// kernels that use it, and a documented parameter of `pagewarp.attention`.
// tests/python/core/attention/test_options.py fails until it has them all.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>

#include "pagewarp/attention.hpp"
#include "rowwise/append_and_attend.hpp"

namespace pagewarp::binding {

/// Whatever an option can set. Its member's type gives its type in a schema, and its default.
struct AttentionCall : AttentionArgs, NewTokens {
  bool deterministic = false;  ///< For the backward pass.
  bool return_lse = false;
};

/// An operator takes q, k, v and the options up to some group. The dispatcher spends 0.1 to 0.25
/// microseconds on each argument of a schema, given or not, so the usual call has a short one.
enum class Group {
  common,      ///< What a serving step usually passes.
  uncommon,    ///< What else a call may take without kernels of its own.
  new_tokens,  ///< To append to the cache first.
  flex,        ///< A custom mask, ALiBi and dropout.
};

/// An operator past the common group has a twin, `flex_` and its name, which adds the flex group.
enum class Flex { without, with };

/// The groups that an operator takes.
struct Groups {
  Group last;
  Flex flex = Flex::without;

  constexpr bool has(Group group) const {
    return group == Group::flex ? flex == Flex::with : group <= last;
  }
};

/// What an option's type does not say.
enum Trait : unsigned {
  kGapless = 1 << 0,      ///< A vector, which is copied if it has gaps.
  kMayBeScalar = 1 << 1,  ///< A tensor of rank 0 stands for a vector of one element.
  kSymbolic = 1 << 2,     ///< A length that may change without `torch.compile` compiling again.
  kHint = 1 << 3,         ///< It never changes a result, and the backward pass goes without it.
  kNoBackward = 1 << 4,   ///< A call that gives it has no gradients.
  kFactor = 1 << 5,       ///< Autocast brings it to the type of q, k and v.
  kMeansCache = 1 << 6,   ///< With it k and v are a cache, which autocast never copies.
};

struct Option {
  template <class... Values>
  using MemberOf = std::variant<Values AttentionCall::*...>;

  Group group;
  const char* name;
  MemberOf<Tensor, bool, int32_t, int64_t, float, std::optional<float>, Window, CustomMask> member;
  unsigned traits = 0;

  constexpr bool has(Trait trait) const { return (traits & trait) != 0; }
};

/// In the order of the schemas.
inline constexpr auto kOptions = std::to_array<Option>({
    {Group::common, "cu_seqlens_q", &AttentionArgs::cu_seqlens_q, kGapless},
    {Group::common, "seqused_k", &AttentionArgs::seqused_k, kGapless},
    {Group::common, "page_table", &AttentionArgs::page_table, kNoBackward | kMeansCache},
    {Group::common, "plan", &AttentionArgs::plan, kHint},
    {Group::common, "scale", &AttentionArgs::scale},
    {Group::common, "causal", &AttentionArgs::causal},
    {Group::common, "max_seqlen_q", &AttentionArgs::max_seqlen_q, kSymbolic | kHint},
    {Group::common, "shared_prefix_len", &AttentionArgs::shared_prefix_len, kSymbolic},
    {Group::common, "batch_invariant", &AttentionArgs::batch_invariant},

    {Group::uncommon, "sinks", &AttentionArgs::sinks, kGapless},
    {Group::uncommon, "cu_seqlens_k", &AttentionArgs::cu_seqlens_k, kGapless},
    {Group::uncommon, "seqused_q", &AttentionArgs::seqused_q, kGapless},
    {Group::uncommon, "cache_leftpad", &AttentionArgs::cache_leftpad, kGapless},
    {Group::uncommon, "cache_batch_idx", &AttentionArgs::cache_batch_idx,
     kGapless | kNoBackward | kMeansCache},
    {Group::uncommon, "window", &AttentionArgs::window},
    {Group::uncommon, "chunk", &AttentionArgs::chunk},
    {Group::uncommon, "softcap", &AttentionArgs::softcap},
    {Group::uncommon, "sm_margin", &AttentionArgs::sm_margin},
    {Group::uncommon, "validate", &AttentionArgs::validate},
    {Group::uncommon, "deterministic", &AttentionCall::deterministic},
    {Group::uncommon, "return_lse", &AttentionCall::return_lse},
    {Group::uncommon, "qv", &AttentionArgs::qv, kNoBackward | kFactor},
    {Group::uncommon, "q_descale", &AttentionArgs::q_descale, kMayBeScalar},
    {Group::uncommon, "k_descale", &AttentionArgs::k_descale, kMayBeScalar},
    {Group::uncommon, "v_descale", &AttentionArgs::v_descale, kMayBeScalar},
    {Group::uncommon, "tree_mask", &AttentionArgs::tree_mask, kNoBackward},
    {Group::uncommon, "tree_keys", &AttentionArgs::tree_keys},
    {Group::uncommon, "block_indices", &AttentionArgs::block_indices, kNoBackward},
    {Group::uncommon, "block_size", &AttentionArgs::block_size},
    {Group::uncommon, "prefixes", &AttentionArgs::prefixes},

    {Group::new_tokens, "new_k", &NewTokens::k, kFactor | kMeansCache},
    {Group::new_tokens, "new_v", &NewTokens::v, kFactor},
    {Group::new_tokens, "rotary_cos", &NewTokens::rotary_cos},
    {Group::new_tokens, "rotary_sin", &NewTokens::rotary_sin},
    {Group::new_tokens, "cu_seqlens_k_new", &NewTokens::cu_seqlens, kGapless},
    {Group::new_tokens, "rotary_seqlens", &NewTokens::rotary_seqlens, kGapless},
    {Group::new_tokens, "rotary_interleaved", &NewTokens::rotary_interleaved},
    {Group::new_tokens, "slot_mapping", &NewTokens::slot_mapping},

    {Group::flex, "mask", &AttentionArgs::mask},
    {Group::flex, "alibi_slopes", &AttentionArgs::alibi_slopes},
    {Group::flex, "dropout", &AttentionArgs::dropout},
    {Group::flex, "dropout_seed", &AttentionArgs::dropout_seed, kMayBeScalar},
});

}  // namespace pagewarp::binding
