/* The C ABI, in C99. It mirrors the C++ headers beside it, which describe each argument. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "pagewarp/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/** After any status but PAGEWARP_OK, pagewarp_last_error() has the reason. */
typedef enum pagewarp_status {
  PAGEWARP_OK = 0,               /**< The call has run, or is enqueued. */
  PAGEWARP_INVALID_ARGUMENT = 1, /**< The call was refused, and nothing was written. */
  PAGEWARP_RUNTIME_ERROR = 2,    /**< CUDA failed. */
  PAGEWARP_OUT_OF_MEMORY = 3     /**< On the host. */
} pagewarp_status;

/** The type of a tensor's elements. */
enum {
  PAGEWARP_FLOAT32 = 1,     /**< IEEE binary32. */
  PAGEWARP_FLOAT16 = 2,     /**< IEEE binary16. */
  PAGEWARP_BFLOAT16 = 3,    /**< The upper half of a float32. */
  PAGEWARP_INT32 = 4,       /**< For lengths, offsets and page ids. */
  PAGEWARP_INT64 = 5,       /**< For slots, positions, addresses and tree masks. */
  PAGEWARP_FLOAT8_E4M3 = 6, /**< FP8 with no infinity. */
  PAGEWARP_UINT8 = 7        /**< For MXFP4's codes and scales, and for caches of records. */
};

/** The CPU's device number, and the limits. */
enum {
  PAGEWARP_CPU = -1,              /**< The device of host memory. */
  PAGEWARP_MAX_RANK = 4,          /**< The most axes of a tensor. */
  PAGEWARP_PLAN_SIZE = 128,       /**< The entries of a plan. */
  PAGEWARP_PREFIXES_SIZE = 20480, /**< The entries of a result of pagewarp_find_prefixes(). */
  PAGEWARP_MAX_MERGE_PARTS = 256  /**< The most parts that one call merges. */
};

/** A strided view of memory that the caller owns. Rank 0 stands for an absent argument. */
typedef struct pagewarp_tensor {
  void* data;                         /**< The first element. */
  int32_t dtype;                      /**< Such as PAGEWARP_BFLOAT16. */
  int32_t device;                     /**< PAGEWARP_CPU, or the ordinal of a CUDA device. */
  int32_t rank;                       /**< The axes in use. */
  int64_t shape[PAGEWARP_MAX_RANK];   /**< The size of each axis. */
  int64_t strides[PAGEWARP_MAX_RANK]; /**< In elements. */
} pagewarp_tensor;

/** Any mask as int32 tensors, as in pagewarp::CustomMask. All zeros stand for none. */
typedef struct pagewarp_custom_mask {
  pagewarp_tensor intervals; /**< [batch, heads, queries, 2 * count]: each row's runs of keys. */
  int64_t keys;              /**< That it was made for. */
  pagewarp_tensor blocks;    /**< Optional: each block's bitmap, -2 for none, or -1 to hide it. */
  pagewarp_tensor bitmaps;   /**< With `blocks`: [any, 128, 4]. */
  pagewarp_tensor seen;      /**< Optional [batch, keys / 32]: the keys that some query sees. */
} pagewarp_custom_mask;

/* Start each struct of arguments from its `defaults` function, which is inline so that `size` is
 * the caller's. Later releases add members at the end only, and give their defaults to a caller
 * whose `size` stops short of them. */

/** The arguments of pagewarp_attention(), as in pagewarp::AttentionArgs. */
typedef struct pagewarp_attention_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor q;   /**< The queries, dense or packed. */
  pagewarp_tensor k;   /**< The keys, dense, packed or paged. Fewer heads than `q` is GQA. */
  pagewarp_tensor v;   /**< The values. */
  pagewarp_tensor out; /**< Written: the result. */
  pagewarp_tensor lse; /**< Optional, and written: each row's log-sum-exp, in float32. */

  pagewarp_tensor cu_seqlens_q;    /**< Optional [batch + 1] offsets of the packed queries. */
  pagewarp_tensor cu_seqlens_k;    /**< Optional [batch + 1] offsets of the keys. */
  pagewarp_tensor seqused_q;       /**< Optional [batch] queries in use. */
  pagewarp_tensor seqused_k;       /**< Optional [batch] keys in use, counting the left pad. */
  pagewarp_tensor cache_leftpad;   /**< Optional [batch] slots to skip before the first key. */
  pagewarp_tensor cache_batch_idx; /**< Optional [batch] row of a dense cache or of the table. */
  pagewarp_tensor page_table;      /**< Optional [rows, pages per row] page ids. */
  pagewarp_tensor sinks;           /**< Optional [heads] logits that only join the softmax's sum. */

  int64_t window_left;  /**< Keys that a query sees before its position, or -1 for all. */
  int64_t window_right; /**< The same after it. */
  int64_t chunk;        /**< If positive, a query sees only its own chunk of this many keys. */
  int32_t causal;       /**< A flag. The mask is aligned to the bottom right. */
  int32_t has_scale;    /**< If 0, `scale` is not read, and 1 / sqrt(dim) is used. */
  float scale;          /**< Multiplies the scores. */
  float softcap;        /**< If positive, logits become softcap * tanh(logit / softcap). */

  int32_t sm_margin; /**< SMs to leave free for other kernels. */
  int32_t validate;  /**< A flag: synchronise, and refuse a bad index by name. */

  pagewarp_tensor plan;      /**< Optional, from pagewarp_plan(). */
  int64_t max_seqlen_q;      /**< A hint: no sequence has more queries. 0 is unknown. */
  int64_t shared_prefix_len; /**< Keys in pages common to all sequences (cascade attention). */
  int64_t batch_invariant;   /**< A flag, as wide as keeps the struct free of padding. */

  pagewarp_tensor qv;        /**< Optional, for MLA: scores become q.k + qv.v. */
  pagewarp_tensor q_descale; /**< Optional with an FP8 cache: multiplies `q`. */
  pagewarp_tensor k_descale; /**< Optional with an FP8 cache: multiplies the stored keys. */
  pagewarp_tensor v_descale; /**< Optional with an FP8 cache: multiplies the stored values. */
  pagewarp_tensor tree_mask; /**< Optional int64: a word of visible keys for each query. */
  int64_t tree_keys; /**< The last keys that the words cover, or 0 for as many as queries. */

  pagewarp_tensor block_indices; /**< Optional int32: the blocks of keys that each query sees. */
  int64_t block_size;            /**< The keys of such a block. */

  pagewarp_tensor prefixes; /**< Optional, from pagewarp_find_prefixes(). */

  pagewarp_custom_mask mask;    /**< Optional, on top of every other mask. */
  pagewarp_tensor alibi_slopes; /**< Optional float32 [heads] or [batch, heads], for ALiBi. */
  pagewarp_tensor dropout_seed; /**< With `dropout`: int64 [1], read on the device. */
  double dropout; /**< A probability, as wide as keeps padding off the struct's end. */
} pagewarp_attention_args;

/** No tensors, no mask and the usual scale. */
static inline pagewarp_attention_args pagewarp_attention_defaults(void) {
  pagewarp_attention_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.window_left = -1;
  args.window_right = -1;
  return args;
}

/** Sets `*bytes` to the workspace that pagewarp_attention needs. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_workspace_bytes(const pagewarp_attention_args* args, size_t* bytes);

/** Runs on the CPU, or enqueues on `stream` (a cudaStream_t) without allocating or synchronising.
 * Every kernel of the library is a programmatic dependent launch (PDL). */
PAGEWARP_EXPORT pagewarp_status pagewarp_attention(const pagewarp_attention_args* args,
                                                   void* workspace, size_t workspace_bytes,
                                                   void* stream);

/** Names the kernel and load path in `text`, cut to `text_bytes` with its terminating zero. */
PAGEWARP_EXPORT pagewarp_status pagewarp_describe_attention(const pagewarp_attention_args* args,
                                                            char* text, size_t text_bytes);

/** The arguments of pagewarp_attention_backward(), as in pagewarp::AttentionBackwardArgs. */
typedef struct pagewarp_attention_backward_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  /** The forward call, with the `out` and `lse` that it wrote. Read before the call returns. */
  const pagewarp_attention_args* forward;
  pagewarp_tensor grad_out; /**< Read: the gradient of `out`. */
  pagewarp_tensor grad_lse; /**< Optional, and read: the gradient of `lse`. */

  pagewarp_tensor grad_q;     /**< Written: the gradient of `q`. */
  pagewarp_tensor grad_k;     /**< Written: the gradient of `k`. */
  pagewarp_tensor grad_v;     /**< Written: the gradient of `v`. */
  pagewarp_tensor grad_sinks; /**< Optional, and written: the gradient of `sinks`. */

  int64_t deterministic; /**< A flag, as wide as keeps padding off the struct's end. */
} pagewarp_attention_backward_args;

/** No tensors and no options. */
static inline pagewarp_attention_backward_args pagewarp_attention_backward_defaults(void) {
  pagewarp_attention_backward_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace that the backward pass of `forward` needs. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_backward_workspace_bytes(const pagewarp_attention_args* forward, size_t* bytes);

/** Runs or enqueues as pagewarp_attention does. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_backward(const pagewarp_attention_backward_args* args, void* workspace,
                            size_t workspace_bytes, void* stream);

/** The arguments of pagewarp_plan(), as in pagewarp::PlanArgs. */
typedef struct pagewarp_plan_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor plan;          /**< Written: int32 [PAGEWARP_PLAN_SIZE]. */
  pagewarp_tensor seqused_k;     /**< [batch] keys in use, counting the left pad. */
  pagewarp_tensor cu_seqlens_q;  /**< Optional [batch + 1] offsets of the packed queries. */
  pagewarp_tensor cache_leftpad; /**< Optional [batch] slots to skip before the first key. */

  int64_t queries;      /**< Of every sequence, if there is no `cu_seqlens_q`. */
  int64_t group_size;   /**< Query heads for each KV head (GQA). */
  int64_t window_left;  /**< Keys that a query sees before its position, or -1 for all. */
  int64_t window_right; /**< The same after it. */
  int64_t chunk;        /**< If positive, a query sees only its own chunk of this many keys. */
} pagewarp_plan_args;

/** No tensors, no mask, and one query row for each sequence and KV head. */
static inline pagewarp_plan_args pagewarp_plan_defaults(void) {
  pagewarp_plan_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.queries = 1;
  args.group_size = 1;
  args.window_left = -1;
  args.window_right = -1;
  return args;
}

/** Finds where each SM's work begins, once for all layers. It runs or enqueues as
 * pagewarp_attention does, and so do the operations below. */
PAGEWARP_EXPORT pagewarp_status pagewarp_plan(const pagewarp_plan_args* args, void* stream);

/** The arguments of pagewarp_find_prefixes(), as in pagewarp::FindPrefixesArgs. */
typedef struct pagewarp_find_prefixes_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor prefixes;        /**< Written: int32 [PAGEWARP_PREFIXES_SIZE]. */
  pagewarp_tensor page_table;      /**< [rows, pages per row] page ids. */
  pagewarp_tensor seqused_k;       /**< [batch] keys in use, of up to 1024 sequences. */
  pagewarp_tensor cu_seqlens_q;    /**< Optional [batch + 1] offsets of the packed queries. */
  pagewarp_tensor cache_batch_idx; /**< Optional [batch] row of `page_table` to read. */

  int64_t page_size; /**< The tokens in a page. */
  int64_t queries;   /**< Of every sequence, if there is no `cu_seqlens_q`. */
} pagewarp_find_prefixes_args;

/** No tensors, and one query for each sequence. */
static inline pagewarp_find_prefixes_args pagewarp_find_prefixes_defaults(void) {
  pagewarp_find_prefixes_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.queries = 1;
  return args;
}

/** Finds the pages that a step's sequences have in common, once for all layers. */
PAGEWARP_EXPORT pagewarp_status pagewarp_find_prefixes(const pagewarp_find_prefixes_args* args,
                                                       void* stream);

/** The arguments of pagewarp_append_kv(), as in pagewarp::AppendArgs. */
typedef struct pagewarp_append_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor k;       /**< The new keys, dense or packed. */
  pagewarp_tensor v;       /**< The new values. */
  pagewarp_tensor k_cache; /**< Written: the keys' cache, paged or dense. */
  pagewarp_tensor v_cache; /**< Written: the values' cache. */

  pagewarp_tensor slot_mapping;    /**< Each token's slot, or -1 to skip it. */
  pagewarp_tensor cache_seqlens;   /**< In its place: [batch] slots in use before the call. */
  pagewarp_tensor cu_seqlens;      /**< [batch + 1] offsets of the packed tokens. */
  pagewarp_tensor page_table;      /**< Optional [rows, pages per row] page ids. */
  pagewarp_tensor cache_batch_idx; /**< Optional [batch] row of a dense cache or of the table. */

  pagewarp_tensor rotary_cos;       /**< Optional [positions, pairs]: rotates the keys. */
  pagewarp_tensor rotary_sin;       /**< As `rotary_cos`. */
  pagewarp_tensor rotary_positions; /**< Optional: each token's row of `rotary_cos`. */
  int32_t rotary_interleaved;       /**< A flag: pairs columns 2i and 2i + 1. */

  int32_t validate; /**< A flag: synchronise, and refuse a bad index by name. */

  pagewarp_tensor k_descale; /**< Optional with an FP8 cache: multiplies the stored keys. */
  pagewarp_tensor v_descale; /**< Optional with an FP8 cache: multiplies the stored values. */
} pagewarp_append_args;

/** No tensors and no options. */
static inline pagewarp_append_args pagewarp_append_defaults(void) {
  pagewarp_append_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Writes new keys and values into a cache. */
PAGEWARP_EXPORT pagewarp_status pagewarp_append_kv(const pagewarp_append_args* args, void* stream);

/** What pagewarp_attention() writes. */
typedef struct pagewarp_attention_state {
  pagewarp_tensor out; /**< The result over some of the keys. */
  pagewarp_tensor lse; /**< Its log-sum-exp, in float32. */
} pagewarp_attention_state;

/** The arguments of pagewarp_merge_states(), as in pagewarp::MergeArgs. */
typedef struct pagewarp_merge_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  const pagewarp_attention_state* parts; /**< On the host, and read before the call returns. */
  size_t part_count;                     /**< 1 to PAGEWARP_MAX_MERGE_PARTS. */
  pagewarp_tensor out;                   /**< Written: the result. */
  pagewarp_tensor lse; /**< Optional, and written: each row's log-sum-exp, in float32. */
} pagewarp_merge_args;

/** No tensors and no options. */
static inline pagewarp_merge_args pagewarp_merge_defaults(void) {
  pagewarp_merge_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Merges results of attention over disjoint sets of keys. */
PAGEWARP_EXPORT pagewarp_status pagewarp_merge_states(const pagewarp_merge_args* args,
                                                      void* stream);

/** How a latent cache stores a key, as in pagewarp::CacheFormat. */
enum {
  PAGEWARP_CACHE_PLAIN = 0,   /**< In the type of the queries. */
  PAGEWARP_CACHE_DS_V3_2 = 1, /**< DeepSeek-V3.2's FP8 records of 656 bytes. */
  PAGEWARP_CACHE_DS_V4 = 2    /**< DeepSeek-V4's, of 584. */
};

/** A cache and each row's keys in it, as in pagewarp::SelectedKeys. */
typedef struct pagewarp_selected_keys {
  pagewarp_tensor cache;  /**< [pages, page_size, width or bytes of a record]. */
  pagewarp_tensor slots;  /**< int32 [rows, top]. One outside the cache is skipped. */
  pagewarp_tensor counts; /**< Optional int32 [rows]: how many of a row's slots are read. */
} pagewarp_selected_keys;

/** The arguments of pagewarp_sparse_attention(), as in pagewarp::SparseAttentionArgs. */
typedef struct pagewarp_sparse_attention_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor q;   /**< [rows, heads, 576 or 512], or the last 64 columns beside `qv`. */
  pagewarp_tensor qv;  /**< Optional: the first 512 columns of the queries. */
  pagewarp_tensor out; /**< Written: [rows, heads, 512]. */
  pagewarp_tensor lse; /**< Optional, and written: float32 [heads, rows]. */
  pagewarp_selected_keys keys;  /**< What each row attends to. */
  pagewarp_selected_keys extra; /**< Optional: more keys, from a second cache. */
  pagewarp_tensor sinks;        /**< Optional [heads] logits that only join the softmax's sum. */

  int32_t cache_format;    /**< Such as PAGEWARP_CACHE_DS_V3_2. */
  int32_t has_scale;       /**< If 0, `scale` is not read, and 1 / sqrt(576 or 512) is used. */
  float scale;             /**< Multiplies the scores. */
  int32_t sm_margin;       /**< SMs to leave free for other kernels. */
  int64_t batch_invariant; /**< A flag, as wide as keeps padding off the struct's end. */
} pagewarp_sparse_attention_args;

/** No tensors, a plain cache and the usual scale. */
static inline pagewarp_sparse_attention_args pagewarp_sparse_attention_defaults(void) {
  pagewarp_sparse_attention_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace of pagewarp_sparse_attention. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status pagewarp_sparse_attention_workspace_bytes(
    const pagewarp_sparse_attention_args* args, size_t* bytes);

/** Latent attention (MLA) over each row's list of slots. It refuses CUDA tensors. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_sparse_attention(const pagewarp_sparse_attention_args* args, void* workspace,
                          size_t workspace_bytes, void* stream);

/** The arguments of pagewarp_select_keys(), as in pagewarp::SelectKeysArgs. */
typedef struct pagewarp_select_keys_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor q;       /**< The indexer's queries in e4m3, dense or packed. */
  pagewarp_tensor cache;   /**< [pages, page_size, 132]: a page's codes, and then its scales. */
  pagewarp_tensor weights; /**< float32, for each row and head. */
  pagewarp_tensor out;     /**< Written: each row's `top` best keys, and then -1. */

  pagewarp_tensor page_table;   /**< [batch, pages per row] page ids. */
  pagewarp_tensor cu_seqlens_q; /**< Optional [batch + 1] offsets of the packed queries. */
  pagewarp_tensor seqused_k;    /**< [batch] keys in use, under a causal mask. */
  pagewarp_tensor row_lengths;  /**< In its place: how many first keys each row sees. */

  int32_t top;              /**< How many keys a row keeps. */
  int32_t return_positions; /**< A flag: positions in the sequence, and not slots. */
  int32_t sm_margin;        /**< SMs to leave free for other kernels. */
  int32_t validate;         /**< A flag: synchronise, and refuse a bad index by name. */
} pagewarp_select_keys_args;

/** No tensors and no options. */
static inline pagewarp_select_keys_args pagewarp_select_keys_defaults(void) {
  pagewarp_select_keys_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace of pagewarp_select_keys. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_select_keys_workspace_bytes(const pagewarp_select_keys_args* args, size_t* bytes);

/** The lightning indexer's scores and exact top-k. It refuses CUDA tensors. */
PAGEWARP_EXPORT pagewarp_status pagewarp_select_keys(const pagewarp_select_keys_args* args,
                                                     void* workspace, size_t workspace_bytes,
                                                     void* stream);

/** What follows a grouped product. SwiGLU halves the width of the result. */
enum {
  PAGEWARP_ACTIVATION_NONE = 0,              /**< The product as it is. */
  PAGEWARP_ACTIVATION_SWIGLU = 1,            /**< The gates are the first half of the columns. */
  PAGEWARP_ACTIVATION_SWIGLU_INTERLEAVED = 2 /**< The gates are the even columns. */
};

/** The order of a matrix in memory. */
enum {
  PAGEWARP_ROW_MAJOR = 0,   /**< The elements of a row are neighbours. */
  PAGEWARP_COLUMN_MAJOR = 1 /**< Those of a column are. */
};

/** The arguments of pagewarp_grouped_mm(), as in pagewarp::GroupedMmArgs. */
typedef struct pagewarp_grouped_mm_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor a;    /**< The left matrices. */
  pagewarp_tensor b;    /**< The right matrices. */
  pagewarp_tensor out;  /**< Written: the result. */
  pagewarp_tensor offs; /**< int32 [G]: where each group ends. */
  pagewarp_tensor bias; /**< Optional: a row for each group. */

  int32_t activation; /**< Such as PAGEWARP_ACTIVATION_SWIGLU. */
  int32_t accumulate; /**< A flag: adds the result to what `out` holds. */
  int32_t sm_margin;  /**< SMs to leave free for other kernels. */
  int32_t validate;   /**< A flag: synchronise, and refuse a bad index by name. */
} pagewarp_grouped_mm_args;

/** No tensors and no options. */
static inline pagewarp_grouped_mm_args pagewarp_grouped_mm_defaults(void) {
  pagewarp_grouped_mm_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace that any grouped product on `device` needs. */
PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm_workspace_bytes(int32_t device, size_t* bytes);

/** A grouped GEMM, such as that of the experts of an MoE layer. */
PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm(const pagewarp_grouped_mm_args* args,
                                                    void* workspace, size_t workspace_bytes,
                                                    void* stream);

/** A matrix for each group, as in pagewarp::MatrixList. */
typedef struct pagewarp_matrix_list {
  pagewarp_tensor addresses; /**< int64 [G], multiples of 16. */
  pagewarp_tensor strides;   /**< int64 [G]: elements from row to row, or column to column. */
  int32_t major;             /**< PAGEWARP_ROW_MAJOR or PAGEWARP_COLUMN_MAJOR. */
} pagewarp_matrix_list;

/** The arguments of pagewarp_grouped_mm_list(), as in pagewarp::GroupListArgs. */
typedef struct pagewarp_grouped_mm_list_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor sizes;    /**< int32 [G, 3]: M, N and K. */
  pagewarp_matrix_list a;   /**< The left matrices. */
  pagewarp_matrix_list b;   /**< The right matrices. */
  pagewarp_matrix_list out; /**< Written: the result. */
  pagewarp_tensor bias;     /**< Optional int64 [G]: addresses, or 0 for none. */

  int32_t dtype;      /**< Of `a` and `b`. */
  int32_t out_dtype;  /**< `dtype` or PAGEWARP_FLOAT32. */
  int32_t bias_dtype; /**< `dtype` or PAGEWARP_FLOAT32. */
  int32_t activation; /**< Such as PAGEWARP_ACTIVATION_SWIGLU. */
  int32_t accumulate; /**< A flag: adds the result to what `out` holds. */
  int32_t sm_margin;  /**< SMs to leave free for other kernels. */
  int64_t validate;   /**< A flag, as wide as keeps padding off the struct's end. */
} pagewarp_grouped_mm_list_args;

/** No tensors, row-major matrices, and bfloat16 throughout. */
static inline pagewarp_grouped_mm_list_args pagewarp_grouped_mm_list_defaults(void) {
  pagewarp_grouped_mm_list_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.dtype = PAGEWARP_BFLOAT16;
  args.out_dtype = PAGEWARP_BFLOAT16;
  args.bias_dtype = PAGEWARP_BFLOAT16;
  return args;
}

/** The same for groups that each have their own sizes and addresses. */
PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm_list(const pagewarp_grouped_mm_list_args* args,
                                                         void* workspace, size_t workspace_bytes,
                                                         void* stream);

/** How a stack of experts' matrices is stored, as in pagewarp::WeightFormat. */
enum {
  PAGEWARP_FORMAT_PLAIN = 0,     /**< In the type of the tokens. */
  PAGEWARP_FORMAT_FP8_BLOCK = 1, /**< e4m3, with a float32 scale for each block of 128 x 128. */
  PAGEWARP_FORMAT_MXFP4 = 2,     /**< e2m1, with a power of two for each 32 of K. */
  PAGEWARP_FORMAT_INT4 = 3       /**< Codes less 8, with a bfloat16 scale for each 32 of K. */
};

/** What joins the halves of an expert's first product, as in pagewarp::Gating. */
enum {
  PAGEWARP_GATING_SWIGLU = 0,     /**< silu(g) * u */
  PAGEWARP_GATING_SWIGLU_OAI = 1, /**< gpt-oss's form, whose default limit is 7. */
  PAGEWARP_GATING_GEGLU = 2       /**< gelu(g) * u, in GELU's tanh form. */
};

/** The arguments of pagewarp_pack_experts(), as in pagewarp::PackArgs. */
typedef struct pagewarp_pack_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor data;   /**< uint8 [E, N, K / 2] for MXFP4, or int32 [E, N, K / 8] for INT4. */
  pagewarp_tensor scale;  /**< [E, N, K / 32]: uint8 for MXFP4, or bfloat16 for INT4. */
  pagewarp_tensor packed; /**< Written. pagewarp_packed_layout() gives all but its address. */

  int32_t format;      /**< PAGEWARP_FORMAT_MXFP4 or PAGEWARP_FORMAT_INT4. */
  int32_t interleaved; /**< A flag: the gates are the even rows. */
} pagewarp_pack_args;

/** No tensors, and MXFP4 with the gates first. */
static inline pagewarp_pack_args pagewarp_pack_defaults(void) {
  pagewarp_pack_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.format = PAGEWARP_FORMAT_MXFP4;
  return args;
}

/** Sets `*layout` to what `args->packed`, which may be absent, has to be. Its data is null. */
PAGEWARP_EXPORT pagewarp_status pagewarp_packed_layout(const pagewarp_pack_args* args,
                                                       pagewarp_tensor* layout);

/** Puts 4-bit weights in the kernels' order, which may change with each release. */
PAGEWARP_EXPORT pagewarp_status pagewarp_pack_experts(const pagewarp_pack_args* args, void* stream);

/** A matrix for each expert, as in pagewarp::Experts. */
typedef struct pagewarp_experts {
  pagewarp_tensor data; /**< [E, N, K], or for a 4-bit format what pagewarp_pack_experts() wrote. */
  pagewarp_tensor scale; /**< For FP8 alone: float32 [E, ceil(N / 128), ceil(K / 128)]. */
  int32_t format;        /**< Such as PAGEWARP_FORMAT_MXFP4. */
  int32_t interleaved;   /**< A flag: the gates are the even rows of the checkpoint and the bias. */
} pagewarp_experts;

/** The arguments of pagewarp_grouped_mm_packed(), as in pagewarp::PackedMmArgs. */
typedef struct pagewarp_grouped_mm_packed_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor a;    /**< bfloat16 [M, K]. */
  pagewarp_experts b;   /**< [G, N, K], in any format but PAGEWARP_FORMAT_PLAIN. */
  pagewarp_tensor out;  /**< Written: bfloat16 [M, N], or [M, N / 2] under an activation. */
  pagewarp_tensor offs; /**< int32 [G]: where each group's rows end. */
  pagewarp_tensor bias; /**< Optional [G, N]. */

  int32_t features;   /**< N, which packed data need not show. */
  int32_t activation; /**< PAGEWARP_ACTIVATION_SWIGLU_INTERLEAVED if and only if `b` is so. */
  int32_t sm_margin;  /**< SMs to leave free for other kernels. */
  int32_t validate;   /**< A flag: synchronise, and refuse a bad offset by name. */
} pagewarp_grouped_mm_packed_args;

/** No tensors and no options. */
static inline pagewarp_grouped_mm_packed_args pagewarp_grouped_mm_packed_defaults(void) {
  pagewarp_grouped_mm_packed_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace of pagewarp_grouped_mm_packed. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm_packed_workspace_bytes(
    const pagewarp_grouped_mm_packed_args* args, size_t* bytes);

/** A grouped GEMM by FP8 or 4-bit weights. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_grouped_mm_packed(const pagewarp_grouped_mm_packed_args* args, void* workspace,
                           size_t workspace_bytes, void* stream);

/** The arguments of pagewarp_moe(), as in pagewarp::MoeArgs. */
typedef struct pagewarp_moe_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  pagewarp_tensor x;            /**< The tokens, [tokens, H]. */
  pagewarp_tensor out;          /**< Written: the result. It may be `x`. */
  pagewarp_experts gate_up;     /**< N is 2 I, and K is H. */
  pagewarp_experts down;        /**< N is H, and K is I. */
  pagewarp_tensor ids;          /**< [tokens, k] experts. One out of range adds nothing. */
  pagewarp_tensor weights;      /**< [tokens, k] factors of their results. */
  pagewarp_tensor gate_up_bias; /**< Optional [E, 2 I]. */
  pagewarp_tensor down_bias;    /**< Optional [E, H]. */
  pagewarp_tensor expert_map;   /**< Optional int32 [all experts]: each id's index here, or -1. */

  int32_t activation;      /**< Such as PAGEWARP_GATING_SWIGLU. */
  int32_t has_limit;       /**< If 0, `limit` is not read, and the activation has its default. */
  float limit;             /**< Clamps the gate from above, and the other half on both sides. */
  int32_t sm_margin;       /**< SMs that the products leave free for other kernels. */
  int64_t batch_invariant; /**< A flag, as wide as keeps padding off the struct's end. */

  /** Optional, and written for pagewarp_moe_backward(): contiguous [tokens * k, 2 I], as `x`. */
  pagewarp_tensor preactivation;
} pagewarp_moe_args;

/** No tensors, plain weights, and SwiGLU without a limit. */
static inline pagewarp_moe_args pagewarp_moe_defaults(void) {
  pagewarp_moe_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace that pagewarp_moe needs. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status pagewarp_moe_workspace_bytes(const pagewarp_moe_args* args,
                                                             size_t* bytes);

/** A whole layer of routed experts (MoE), from the router's choices to the combined output. */
PAGEWARP_EXPORT pagewarp_status pagewarp_moe(const pagewarp_moe_args* args, void* workspace,
                                             size_t workspace_bytes, void* stream);

/** The arguments of pagewarp_moe_backward(), as in pagewarp::MoeBackwardArgs. */
typedef struct pagewarp_moe_backward_args {
  size_t size; /**< Of this struct, as the caller was compiled. */

  /** The forward call, with the `preactivation` that it wrote. Read before the call returns. */
  const pagewarp_moe_args* forward;
  pagewarp_tensor grad_out; /**< Read: the gradient of `out`. */

  pagewarp_tensor grad_x;            /**< Optional, and written: the gradient of `x`. */
  pagewarp_tensor grad_gate_up;      /**< Likewise, of `gate_up.data`. */
  pagewarp_tensor grad_down;         /**< Likewise, of `down.data`. */
  pagewarp_tensor grad_weights;      /**< Likewise, of `weights`. Contiguous. */
  pagewarp_tensor grad_gate_up_bias; /**< Likewise, of `gate_up_bias`. Contiguous. */
  pagewarp_tensor grad_down_bias;    /**< Likewise, of `down_bias`. Contiguous. */
} pagewarp_moe_backward_args;

/** No tensors. */
static inline pagewarp_moe_backward_args pagewarp_moe_backward_defaults(void) {
  pagewarp_moe_backward_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/** Sets `*bytes` to the workspace that pagewarp_moe_backward needs. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_moe_backward_workspace_bytes(const pagewarp_moe_backward_args* args, size_t* bytes);

/** Writes the gradients that are given. Runs or enqueues as pagewarp_moe does. */
PAGEWARP_EXPORT pagewarp_status pagewarp_moe_backward(const pagewarp_moe_backward_args* args,
                                                      void* workspace, size_t workspace_bytes,
                                                      void* stream);

/** Why this thread's latest failed call failed, or "". Valid until its next call fails. */
PAGEWARP_EXPORT const char* pagewarp_last_error(void);

/** As "major.minor.patch". */
PAGEWARP_EXPORT const char* pagewarp_version(void);

/** 1 if the Hopper kernels were built. Without them, CUDA tensors are refused. */
PAGEWARP_EXPORT int pagewarp_built_with_cuda(void);

#ifdef __cplusplus
}
#endif
