/* The C ABI, in C99. It mirrors the C++ headers beside it, which describe each argument. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "pagewarp/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* After any status but PAGEWARP_OK, pagewarp_last_error() has the reason. */
typedef enum pagewarp_status {
  PAGEWARP_OK = 0,
  PAGEWARP_INVALID_ARGUMENT = 1, /* The call was refused, and nothing was written. */
  PAGEWARP_RUNTIME_ERROR = 2,    /* CUDA failed. */
  PAGEWARP_OUT_OF_MEMORY = 3     /* On the host. */
} pagewarp_status;

enum {
  PAGEWARP_FLOAT32 = 1,
  PAGEWARP_FLOAT16 = 2,
  PAGEWARP_BFLOAT16 = 3,
  PAGEWARP_INT32 = 4,
  PAGEWARP_INT64 = 5,
  PAGEWARP_FLOAT8_E4M3 = 6
};
enum { PAGEWARP_CPU = -1 };
enum { PAGEWARP_MAX_RANK = 4 };
enum { PAGEWARP_PLAN_SIZE = 128 };
enum { PAGEWARP_MAX_MERGE_PARTS = 256 };

/* A strided view of memory that the caller owns. Rank 0 stands for an absent argument. */
typedef struct pagewarp_tensor {
  void* data;
  int32_t dtype;
  int32_t device; /* PAGEWARP_CPU, or the ordinal of a CUDA device. */
  int32_t rank;
  int64_t shape[PAGEWARP_MAX_RANK];
  int64_t strides[PAGEWARP_MAX_RANK]; /* In elements. */
} pagewarp_tensor;

/* Start each struct of arguments from its `defaults` function, which is inline so that `size` is
 * the caller's. Later releases add members at the end only, and give their defaults to a caller
 * whose `size` stops short of them. */

typedef struct pagewarp_attention_args {
  size_t size; /* Of this struct, as the caller was compiled. */

  pagewarp_tensor q;
  pagewarp_tensor k;
  pagewarp_tensor v;
  pagewarp_tensor out;
  pagewarp_tensor lse;

  pagewarp_tensor cu_seqlens_q;
  pagewarp_tensor cu_seqlens_k;
  pagewarp_tensor seqused_q;
  pagewarp_tensor seqused_k;
  pagewarp_tensor cache_leftpad;
  pagewarp_tensor cache_batch_idx;
  pagewarp_tensor page_table;
  pagewarp_tensor sinks;

  int64_t window_left;
  int64_t window_right;
  int64_t chunk;
  int32_t causal;
  int32_t has_scale; /* If 0, `scale` is not read, and 1 / sqrt(dim) is used. */
  float scale;
  float softcap;

  int32_t sm_margin;
  int32_t validate;

  pagewarp_tensor plan;
  int64_t max_seqlen_q;
  int64_t shared_prefix_len;
  int64_t batch_invariant; /* A flag, as wide as keeps the struct free of padding. */

  pagewarp_tensor qv;
  pagewarp_tensor q_descale;
  pagewarp_tensor k_descale;
  pagewarp_tensor v_descale;
  pagewarp_tensor tree_mask;
  int64_t tree_keys;
} pagewarp_attention_args;

/* No tensors, no mask and the usual scale. */
static inline pagewarp_attention_args pagewarp_attention_defaults(void) {
  pagewarp_attention_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.window_left = -1;
  args.window_right = -1;
  return args;
}

/* Sets `*bytes` to the workspace that pagewarp_attention needs. `args->out` may be absent. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_workspace_bytes(const pagewarp_attention_args* args, size_t* bytes);

/* Runs on the CPU, or enqueues on `stream` (a cudaStream_t) without allocating or synchronising. */
PAGEWARP_EXPORT pagewarp_status pagewarp_attention(const pagewarp_attention_args* args,
                                                   void* workspace, size_t workspace_bytes,
                                                   void* stream);

/* Names the kernel and load path in `text`, cut to `text_bytes` with its terminating zero. */
PAGEWARP_EXPORT pagewarp_status pagewarp_describe_attention(const pagewarp_attention_args* args,
                                                            char* text, size_t text_bytes);

typedef struct pagewarp_attention_backward_args {
  size_t size;

  /* The forward call, with the `out` and `lse` that it wrote. Read before the call returns. */
  const pagewarp_attention_args* forward;
  pagewarp_tensor grad_out;
  pagewarp_tensor grad_lse;

  pagewarp_tensor grad_q;
  pagewarp_tensor grad_k;
  pagewarp_tensor grad_v;
  pagewarp_tensor grad_sinks;

  int64_t deterministic; /* A flag, as wide as keeps padding off the struct's end. */
} pagewarp_attention_backward_args;

static inline pagewarp_attention_backward_args pagewarp_attention_backward_defaults(void) {
  pagewarp_attention_backward_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/* Sets `*bytes` to the workspace that the backward pass of `forward` needs. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_backward_workspace_bytes(const pagewarp_attention_args* forward, size_t* bytes);

/* Runs or enqueues as pagewarp_attention does. */
PAGEWARP_EXPORT pagewarp_status
pagewarp_attention_backward(const pagewarp_attention_backward_args* args, void* workspace,
                            size_t workspace_bytes, void* stream);

typedef struct pagewarp_plan_args {
  size_t size;

  pagewarp_tensor plan; /* Written: int32 [PAGEWARP_PLAN_SIZE]. */
  pagewarp_tensor seqused_k;
  pagewarp_tensor cu_seqlens_q;
  pagewarp_tensor cache_leftpad;

  int64_t queries;
  int64_t group_size;
  int64_t window_left;
  int64_t window_right;
  int64_t chunk;
} pagewarp_plan_args;

/* No tensors, no mask, and one query row for each sequence and KV head. */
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

/* Runs or enqueues as pagewarp_attention does, and so do the operations below. */
PAGEWARP_EXPORT pagewarp_status pagewarp_plan(const pagewarp_plan_args* args, void* stream);

typedef struct pagewarp_append_args {
  size_t size;

  pagewarp_tensor k;
  pagewarp_tensor v;
  pagewarp_tensor k_cache;
  pagewarp_tensor v_cache;

  pagewarp_tensor slot_mapping;
  pagewarp_tensor cache_seqlens;
  pagewarp_tensor cu_seqlens;
  pagewarp_tensor page_table;
  pagewarp_tensor cache_batch_idx;

  pagewarp_tensor rotary_cos;
  pagewarp_tensor rotary_sin;
  pagewarp_tensor rotary_positions;
  int32_t rotary_interleaved;

  int32_t validate;

  pagewarp_tensor k_descale;
  pagewarp_tensor v_descale;
} pagewarp_append_args;

static inline pagewarp_append_args pagewarp_append_defaults(void) {
  pagewarp_append_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

PAGEWARP_EXPORT pagewarp_status pagewarp_append_kv(const pagewarp_append_args* args, void* stream);

typedef struct pagewarp_attention_state {
  pagewarp_tensor out;
  pagewarp_tensor lse;
} pagewarp_attention_state;

typedef struct pagewarp_merge_args {
  size_t size;

  const pagewarp_attention_state* parts; /* On the host, and read before the call returns. */
  size_t part_count;
  pagewarp_tensor out;
  pagewarp_tensor lse;
} pagewarp_merge_args;

static inline pagewarp_merge_args pagewarp_merge_defaults(void) {
  pagewarp_merge_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

PAGEWARP_EXPORT pagewarp_status pagewarp_merge_states(const pagewarp_merge_args* args,
                                                      void* stream);

enum {
  PAGEWARP_ACTIVATION_NONE = 0,
  PAGEWARP_ACTIVATION_SWIGLU = 1,
  PAGEWARP_ACTIVATION_SWIGLU_INTERLEAVED = 2
};
enum { PAGEWARP_ROW_MAJOR = 0, PAGEWARP_COLUMN_MAJOR = 1 };

typedef struct pagewarp_grouped_mm_args {
  size_t size;

  pagewarp_tensor a;
  pagewarp_tensor b;
  pagewarp_tensor out;
  pagewarp_tensor offs;
  pagewarp_tensor bias;

  int32_t activation;
  int32_t accumulate;
  int32_t sm_margin;
  int32_t validate;
} pagewarp_grouped_mm_args;

static inline pagewarp_grouped_mm_args pagewarp_grouped_mm_defaults(void) {
  pagewarp_grouped_mm_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  return args;
}

/* Sets `*bytes` to the workspace that any grouped product on `device` needs. */
PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm_workspace_bytes(int32_t device, size_t* bytes);

PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm(const pagewarp_grouped_mm_args* args,
                                                    void* workspace, size_t workspace_bytes,
                                                    void* stream);

typedef struct pagewarp_matrix_list {
  pagewarp_tensor addresses;
  pagewarp_tensor strides;
  int32_t major;
} pagewarp_matrix_list;

typedef struct pagewarp_grouped_mm_list_args {
  size_t size;

  pagewarp_tensor sizes;
  pagewarp_matrix_list a;
  pagewarp_matrix_list b;
  pagewarp_matrix_list out;
  pagewarp_tensor bias;

  int32_t dtype;
  int32_t out_dtype;
  int32_t bias_dtype;
  int32_t activation;
  int32_t accumulate;
  int32_t sm_margin;
  int64_t validate; /* A flag, as wide as keeps padding off the struct's end. */
} pagewarp_grouped_mm_list_args;

/* No tensors, row-major matrices, and bfloat16 throughout. */
static inline pagewarp_grouped_mm_list_args pagewarp_grouped_mm_list_defaults(void) {
  pagewarp_grouped_mm_list_args args;
  memset(&args, 0, sizeof args);
  args.size = sizeof args;
  args.dtype = PAGEWARP_BFLOAT16;
  args.out_dtype = PAGEWARP_BFLOAT16;
  args.bias_dtype = PAGEWARP_BFLOAT16;
  return args;
}

PAGEWARP_EXPORT pagewarp_status pagewarp_grouped_mm_list(const pagewarp_grouped_mm_list_args* args,
                                                         void* workspace, size_t workspace_bytes,
                                                         void* stream);

/* Why this thread's latest failed call failed, or "". Valid until its next call fails. */
PAGEWARP_EXPORT const char* pagewarp_last_error(void);

/* As "major.minor.patch". */
PAGEWARP_EXPORT const char* pagewarp_version(void);

/* 1 if the Hopper kernels were built. Without them, CUDA tensors are refused. */
PAGEWARP_EXPORT int pagewarp_built_with_cuda(void);

#ifdef __cplusplus
}
#endif
