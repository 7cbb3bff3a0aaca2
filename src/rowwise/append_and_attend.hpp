// One call that appends to a cache and attends to the result, as FlashAttention-3's interface and
// the engines' layers want it. The Python binding is its only caller: elsewhere, `append_kv` and
// then `attention` is the plainer way.
#pragma once

#include <cstddef>

#include "pagewarp/attention.hpp"

namespace pagewarp {

/// What an attention call writes into its cache first: after the `seqused_k` keys, or at
/// `slot_mapping`. See `AppendArgs`.
struct NewTokens {
  Tensor k{};
  Tensor v{};
  Tensor cu_seqlens{};
  Tensor rotary_cos{};  ///< If given, the queries are rotated too.
  Tensor rotary_sin{};
  /// [batch] position of the first new token. The default is `seqused_k`.
  Tensor rotary_seqlens{};
  bool rotary_interleaved = false;
  /// With it, the call is `append_kv` at these slots and then `attention`, so `seqused_k` counts
  /// the new tokens already, and only `k` and `v` may be given beside it. Packed tokens past the
  /// last slot are padding. They have no batch, so a descale must be the same for all sequences:
  /// one element, or a batch stride of 0.
  Tensor slot_mapping{};
};

/// Without `slot_mapping` it holds the new lengths and the rotated queries beyond attention's own,
/// on the CPU too.
size_t append_and_attend_workspace_bytes(const AttentionArgs& args, const NewTokens& tokens);

/// At most one launch more than `attention`. It writes neither `q` nor `seqused_k`, and a call that
/// is refused leaves the cache as it was.
void append_and_attend(const AttentionArgs& args, const NewTokens& tokens, Workspace workspace,
                       void* stream);

}  // namespace pagewarp
