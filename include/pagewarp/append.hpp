// Writes new keys and values into a cache. docs/attention.md has the contract.
#pragma once

#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"

namespace pagewarp {

/// The arguments of `append_kv`. Either `slot_mapping` or `cache_seqlens` says where the tokens go.
/// Later releases add members at the end only, so designated initialisers keep compiling.
struct AppendArgs {
  Tensor k{};  ///< Dense [batch, tokens, kv_heads, dim], or packed [tokens, kv_heads, dim].
  Tensor v{};  ///< As `k`, with a width of its own. For MLA it may view the first columns of `k`.
  /// Paged [pages, page_size, kv_heads, dim], or dense [rows, tokens, kv_heads, dim]. With
  /// `page_table`, its width may be no multiple of 8, and that of `k` is then rounded up.
  Tensor k_cache{};
  Tensor v_cache{};  ///< As `k_cache`, with the width of `v`.

  /// For each token, in int32 or int64: page * page_size + its place in the page, or -1 to skip it.
  Tensor slot_mapping{};

  // All int32. A sequence's tokens follow the slots that it has in use.
  /// [batch] slots in use before the call, counting any left pad. It is not advanced, and a
  /// negative length appends nothing.
  Tensor cache_seqlens{};
  Tensor cu_seqlens{};       ///< [batch + 1] offsets of the packed tokens.
  Tensor page_table{};       ///< Optional [rows, pages per row] page ids, with any row stride.
  Tensor cache_batch_idx{};  ///< Optional [batch] row of a dense cache, or of `page_table`.

  /// Optional [positions, pairs], float32 or as `k`. The first 2 * pairs columns of each key are
  /// rotated in float32 arithmetic. It is quickest if `pairs` is a multiple of 8 and the tables'
  /// rows are aligned to 16 bytes.
  Tensor rotary_cos{};
  Tensor rotary_sin{};  ///< As `rotary_cos`.
  /// For each token, in int32 or int64: its row of `rotary_cos`. The default is its place in the
  /// sequence, counting any left pad, which `slot_mapping` does not tell.
  Tensor rotary_positions{};
  bool rotary_interleaved = false;  ///< Pairs columns 2i and 2i + 1, and not i and i + pairs.

  bool validate = false;  ///< Synchronise, and refuse a token that cannot be written by name.

  /// Optional with float8_e4m3 caches: float32, with one element or [batch, kv_heads]. Packed
  /// tokens with `slot_mapping` count as a batch of 1. A 16-bit token is divided by it after any
  /// rotation, rounded once and saturated to ±448. An FP8 token has been already, and is copied.
  Tensor k_descale{};
  Tensor v_descale{};  ///< The same for the values.
};

/// Runs on the CPU, or enqueues on `stream` (a `cudaStream_t`) without allocating or synchronising.
/// Without validation, a token with a bad slot, page id or position, or past its sequence's
/// capacity, is skipped. A slot that two tokens name gets a mix of them. Throws as `attention`
/// does.
PAGEWARP_EXPORT void append_kv(const AppendArgs& args, void* stream = nullptr);

}  // namespace pagewarp
