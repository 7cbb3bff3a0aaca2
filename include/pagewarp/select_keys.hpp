// The lightning indexer of DeepSeek Sparse Attention (DSA): scores the keys that each query row
// sees, and keeps an exact top-k. docs/sparse.md has the cache's layout and the contract.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"

namespace pagewarp {

/// A key's score is its scale times the sum over heads of weights[h] * ReLU(q[h] · k). Among equal
/// scores the earlier key wins, and NaN loses to all. Later releases add members at the end only.
struct SelectKeysArgs {
  /// float8_e4m3: dense [batch, tokens, heads, 128], or packed [tokens, heads, 128] with
  /// `cu_seqlens_q`. Its scales belong in `weights`.
  Tensor q{};
  /// [pages, page_size, 132], in uint8 or float8_e4m3. A page holds all its keys' e4m3 codes, and
  /// then a float32 scale for each.
  Tensor cache{};
  Tensor weights{};  ///< float32, shaped as `q` without its last axis.
  /// int32 [batch, tokens, top] or [tokens, top]. A row gets its keys, in an order that is the same
  /// on every run, and then -1. Every row is written.
  Tensor out{};
  int32_t top = 0;  ///< How many keys a row keeps: 1 to 8192.

  // All int32. They are read on the device that holds `q`.
  Tensor page_table{};    ///< [batch, pages per row] page ids, with any row stride.
  Tensor cu_seqlens_q{};  ///< Optional [batch + 1] offsets of the packed queries.
  /// [batch] keys in use. The mask is causal, and aligned to the bottom right.
  Tensor seqused_k{};
  /// In its place: how many of its sequence's first keys each row sees. [batch, tokens] or
  /// [tokens].
  Tensor row_lengths{};

  /// Gives positions in the sequence, and not slots, which are page * page_size + the place there.
  bool return_positions = false;
  int32_t sm_margin = 0;  ///< SMs to leave free for other kernels.
  bool validate = false;  ///< Synchronise, and refuse a bad length, offset or page id by name.
};

/// The workspace that `select_keys` needs. It depends on shapes and options, and is 0 on the CPU.
/// `args.out` may be absent.
PAGEWARP_EXPORT size_t select_keys_workspace_bytes(const SelectKeysArgs& args);

/// Runs on the CPU, or enqueues on `stream` (a cudaStream_t). Throws as `attention` does.
PAGEWARP_EXPORT void select_keys(const SelectKeysArgs& args, Workspace workspace = {},
                                 void* stream = nullptr);

}  // namespace pagewarp
