// Exact attention over dense, packed and paged keys. docs/attention.md has the contract.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "pagewarp/custom_mask.hpp"
#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"

namespace pagewarp {

/// A query sees `left` keys before its own position and `right` after it. -1 is unbounded.
struct Window {
  int64_t left = -1;   ///< Keys before the query.
  int64_t right = -1;  ///< Keys after the query.
};

/// The arguments of `attention`, for MHA, GQA, MQA or MLA. Later releases add members at the end
/// only, so designated initialisers keep compiling.
struct AttentionArgs {
  /// Dense [batch, tokens, heads, dim], or packed [tokens, heads, dim] with `cu_seqlens_q`.
  Tensor q{};
  /// Dense [batch, tokens, kv_heads, dim], packed [tokens, kv_heads, dim] with `cu_seqlens_k`, or
  /// paged [pages, page_size, kv_heads, dim] with `page_table`. `kv_heads` divides the heads of
  /// `q`, and under GQA neighbouring query heads share a KV head. If a paged cache has a width
  /// that is no multiple of 8, `q` and `out` have it rounded up, with zeros in the added columns.
  Tensor k{};
  Tensor v{};    ///< As `k`, with a width of its own.
  Tensor out{};  ///< As `q`, with the width of `v`. Every row is written.
  /// Optional, float32: [batch, heads, tokens], or [heads, tokens] if `q` is packed.
  Tensor lse{};

  // Optional and int32. They are read on the device that holds `q`.
  Tensor cu_seqlens_q{};     ///< [batch + 1] offsets of the packed queries.
  Tensor cu_seqlens_k{};     ///< [batch + 1] offsets of the keys. With pages, only gives lengths.
  Tensor seqused_q{};        ///< [batch] queries in use; the rest come out as empty rows.
  Tensor seqused_k{};        ///< [batch] keys in use, counting the left pad.
  Tensor cache_leftpad{};    ///< [batch] slots to skip before the first key.
  Tensor cache_batch_idx{};  ///< [batch] row of a dense cache, or of `page_table`, to read.
  Tensor page_table{};       ///< [rows, pages per row] page ids, with any row stride.

  bool causal = false;  ///< Aligned to the bottom right. Sets `window.right` to 0.
  Window window{};      ///< A sliding window.
  int64_t chunk = 0;    ///< If positive, a query sees only its own chunk of this many keys.
  std::optional<float> scale{};  ///< Multiplies q·k. The default is 1 / sqrt(dim).
  float softcap = 0;             ///< If positive, logits become softcap * tanh(logit / softcap).
  /// Optional [heads], float32 or as `q`: a logit that only joins the softmax's sum.
  Tensor sinks{};

  int32_t sm_margin = 0;  ///< SMs to leave free for other kernels.
  bool validate = false;  ///< Synchronise, and refuse a bad length, offset or page id by name.

  /// A hint: no sequence has more queries. With packed `q` it shows a batch of decoding rows, or
  /// of equal prompts, which then runs faster. 0 is unknown, and a wrong value costs only time.
  int64_t max_seqlen_q = 0;
  /// Every sequence's first keys lie in the same pages, which are then read once for the batch
  /// (cascade attention).
  int64_t shared_prefix_len = 0;
  /// A sequence gets the same bits whatever else is in the batch, and however it is stored.
  bool batch_invariant = false;
  Tensor plan{};  ///< Optional, from `plan`.

  /// Optional, for latent attention (MLA): as `q`, with the width of `v`. Scores become q·k + qv·v,
  /// and the default scale counts both widths. A `v` that is the first columns of `k` needs no
  /// `qv`.
  Tensor qv{};

  // Optional with float8_e4m3 `k` and `v`: what the stored values are multiplied by. Each is
  // float32, with one element or [batch, kv_heads], and is read on the device. Absent is 1.
  Tensor q_descale{};  ///< For `q`.
  Tensor k_descale{};  ///< For `k`.
  Tensor v_descale{};  ///< For `v`.

  /// Optional int64, a word for each query: [batch, tokens], or [tokens] if `q` is packed. A clear
  /// bit i hides the i-th of the sequence's last `tree_keys` keys, on top of every other mask.
  Tensor tree_mask{};
  /// 1 to 64, or 0 for as many as the sequence has queries, up to 64.
  int32_t tree_keys = 0;

  /// Optional int32, for block-sparse attention: [batch, tokens, kv_heads or 1, top], or without
  /// the batch if `q` is packed. A query sees only the blocks that it lists, on top of every other
  /// mask. An entry that names no block is skipped, and one that repeats counts each time.
  Tensor block_indices{};
  /// Block b is this many of the sequence's slots, from b times it on, counting the left pad.
  int64_t block_size = 0;

  /// Optional, from `find_prefixes` on this step's page table. A batch of decoding rows then reads
  /// each shared prefix once.
  Tensor prefixes{};

  // These three take neither latent attention, FP8 queries, `tree_mask` nor `block_indices`.
  CustomMask mask{};  ///< Optional, on top of every other mask.
  /// Optional float32 [heads] or [batch, heads], for ALiBi. After any softcap, a logit loses its
  /// head's slope times the distance from its key to its query, aligned as for `causal`.
  Tensor alibi_slopes{};
  /// The probability with which a weight is dropped after the softmax. The LSE stays as without.
  float dropout = 0;
  /// With `dropout`: int64 [1], read on the device. The same seed gives the same pattern.
  Tensor dropout_seed{};
};

/// The entries of a plan.
inline constexpr int64_t kPlanSize = 128;

/// The lengths of one step. The members mean what they do in `AttentionArgs`.
struct PlanArgs {
  Tensor plan{};           ///< Written: int32 [kPlanSize], on the device of `seqused_k`.
  Tensor seqused_k{};      ///< [batch] keys in use, counting the left pad.
  Tensor cu_seqlens_q{};   ///< Optional.
  Tensor cache_leftpad{};  ///< Optional.
  int64_t queries = 1;     ///< Of every sequence, if there is no `cu_seqlens_q`.
  int64_t group_size = 1;  ///< Query heads for each KV head (GQA).
  Window window{};         ///< The sliding window.
  int64_t chunk = 0;       ///< The size of a chunk, or 0 for none.
};

/// The entries of a result of `find_prefixes`.
inline constexpr int64_t kPrefixesSize = 20480;

/// The page table of one step. The members mean what they do in `AttentionArgs`.
struct FindPrefixesArgs {
  Tensor prefixes{};         ///< Written: int32 [kPrefixesSize], on the device of `seqused_k`.
  Tensor page_table{};       ///< [rows, pages per row] page ids.
  Tensor seqused_k{};        ///< [batch] keys in use, of up to 1024 sequences.
  Tensor cu_seqlens_q{};     ///< Optional.
  Tensor cache_batch_idx{};  ///< Optional.
  int64_t page_size = 0;     ///< The tokens in a page.
  int64_t queries = 1;       ///< Of every sequence, if there is no `cu_seqlens_q`.
};

/// The workspace that `attention` needs. It depends on shapes and options, but on no length and not
/// on `max_seqlen_q`. It is 0 on the CPU.
PAGEWARP_EXPORT size_t attention_workspace_bytes(const AttentionArgs& args);

/// Runs on the CPU, or enqueues on `stream` (a `cudaStream_t`) without allocating or synchronising.
/// Throws `std::invalid_argument` for a call that it refuses, before anything is written, and
/// `std::runtime_error` when CUDA fails.
///
/// Every kernel of the library is a programmatic dependent launch (PDL). It may set itself up while
/// the kernel before is finishing, but its results are those of the stream's order.
PAGEWARP_EXPORT void attention(const AttentionArgs& args, Workspace workspace = {},
                               void* stream = nullptr);

/// Finds, once for all layers, where in the batch each SM's work begins. `attention` checks that
/// against the lengths and searches again where it is off, so a plan never changes a result.
PAGEWARP_EXPORT void plan(const PlanArgs& args, void* stream = nullptr);

/// Finds, once for all layers, the runs of pages that a step's sequences have in common: several
/// prefixes, and prefixes within prefixes. Find them again whenever the table or the batch changes.
PAGEWARP_EXPORT void find_prefixes(const FindPrefixesArgs& args, void* stream = nullptr);

/// Names the kernel and load path that `attention` would take. For people: the text may change.
PAGEWARP_EXPORT std::string describe_attention(const AttentionArgs& args);

}  // namespace pagewarp
