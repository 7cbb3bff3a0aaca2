// Latent attention (MLA) over the keys that each query row selected, as in DeepSeek Sparse
// Attention (DSA). docs/sparse.md has the formats and the contract.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "pagewarp/export.h"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"

namespace pagewarp {

/// How a latent cache stores a key. The records are those that vLLM and SGLang write.
enum class CacheFormat : int32_t {
  plain = 0,    ///< 576 or 512 values in the type of the queries.
  ds_v3_2 = 1,  ///< 656 bytes: 512 e4m3, a float32 scale for each 128, and 64 bfloat16.
  /// 584 bytes: 448 e4m3 and 64 bfloat16, and after all of a page's keys, 8 bytes of scales each.
  ds_v4 = 2,
};

/// A cache, and the keys of it that each row attends to.
struct SelectedKeys {
  /// [pages, page_size, width of the queries], or for a format of records [pages, page_size,
  /// bytes of one] in uint8 or float8_e4m3. A key's first 512 columns are its value.
  Tensor cache{};
  /// int32 [rows, top]: page * page_size + the place in the page, in any order. One outside the
  /// cache, such as -1, is skipped, and one that repeats counts each time.
  Tensor slots{};
  Tensor counts{};  ///< Optional int32 [rows]. A row's slots from its count on are not read.
};

/// The arguments of `sparse_attention`. Later releases add members at the end only.
struct SparseAttentionArgs {
  /// [rows, heads, 576 or 512], or with `qv` the last 64 columns alone. bfloat16, or float32 on
  /// the CPU.
  Tensor q{};
  Tensor qv{};           ///< Optional [rows, heads, 512]: the first columns of the queries.
  Tensor out{};          ///< [rows, heads, 512], in the type of `q`. Every row is written.
  Tensor lse{};          ///< Optional, float32 [heads, rows].
  SelectedKeys keys{};   ///< The list is the mask: no other is applied.
  SelectedKeys extra{};  ///< Optional: more keys under the same softmax, from a second cache.
  CacheFormat cache_format = CacheFormat::plain;  ///< Of both caches.
  std::optional<float> scale{};  ///< Multiplies q·k. The default is 1 / sqrt(576 or 512).
  /// Optional [heads], float32 or as `q`: a logit that only joins the softmax's sum.
  Tensor sinks{};
  bool batch_invariant = false;  ///< A row gets the same bits whatever else is in the batch.
  int32_t sm_margin = 0;         ///< SMs to leave free for other kernels.
};

/// The workspace that `sparse_attention` needs. It depends on shapes and options, and is 0 on the
/// CPU. `args.out` may be absent.
PAGEWARP_EXPORT size_t sparse_attention_workspace_bytes(const SparseAttentionArgs& args);

/// Runs on the CPU, or enqueues on `stream` (a cudaStream_t). Throws as `attention` does.
PAGEWARP_EXPORT void sparse_attention(const SparseAttentionArgs& args, Workspace workspace = {},
                                      void* stream = nullptr);

}  // namespace pagewarp
