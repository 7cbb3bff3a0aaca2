// The C ABI: translates the arguments, and turns exceptions into a status and a message.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>

#include "api/refuse.hpp"
#include "pagewarp/attention.hpp"
#include "pagewarp/build_info.hpp"
#include "pagewarp/pagewarp.h"

namespace pagewarp {
namespace {

static_assert(PAGEWARP_CPU == kCpu && PAGEWARP_MAX_RANK == Tensor::kMaxRank);
static_assert(DType{PAGEWARP_FLOAT32} == DType::float32);
static_assert(DType{PAGEWARP_FLOAT16} == DType::float16);
static_assert(DType{PAGEWARP_BFLOAT16} == DType::bfloat16);
static_assert(DType{PAGEWARP_INT32} == DType::int32);

constexpr size_t kFirstReleaseBytes = offsetof(pagewarp_attention_args, validate) + sizeof(int32_t);
// A member added in what was padding would be read from an older caller's garbage.
static_assert(kFirstReleaseBytes % alignof(pagewarp_attention_args) == 0);

// Fixed in size, so that reporting a failure cannot itself fail.
thread_local std::array<char, 512> last_error{};

void copy_truncated(std::string_view text, std::span<char> buffer) {
  buffer[text.copy(buffer.data(), buffer.size() - 1)] = '\0';
}

pagewarp_status fail(pagewarp_status status, const char* message) {
  copy_truncated(message, last_error);
  return status;
}

template <class Call>
pagewarp_status status_of(const Call& call) noexcept {
  try {
    call();
    return PAGEWARP_OK;
  } catch (const std::invalid_argument& error) {
    return fail(PAGEWARP_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return fail(PAGEWARP_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return fail(PAGEWARP_RUNTIME_ERROR, error.what());
  } catch (...) {
    return fail(PAGEWARP_RUNTIME_ERROR, "unknown error");
  }
}

Tensor from_c(const pagewarp_tensor& tensor) {
  return {.data = tensor.data,
          .dtype = DType{tensor.dtype},
          .device = tensor.device,
          .rank = tensor.rank,
          .shape = std::to_array(tensor.shape),
          .strides = std::to_array(tensor.strides)};
}

AttentionArgs from_c(const pagewarp_attention_args* given) {
  if (given == nullptr) refuse("args is null; expected a pagewarp_attention_args");
  pagewarp_attention_args args = pagewarp_attention_defaults();
  if (given->size < kFirstReleaseBytes || given->size > sizeof args) {
    refuse("args->size is ", given->size, "; expected ", kFirstReleaseBytes, " to ", sizeof args,
           ", as pagewarp_attention_defaults() sets it in the headers of release ", version(),
           " or earlier");
  }
  std::memcpy(&args, given, given->size);
  return {.q = from_c(args.q),
          .k = from_c(args.k),
          .v = from_c(args.v),
          .out = from_c(args.out),
          .lse = from_c(args.lse),
          .cu_seqlens_q = from_c(args.cu_seqlens_q),
          .cu_seqlens_k = from_c(args.cu_seqlens_k),
          .seqused_q = from_c(args.seqused_q),
          .seqused_k = from_c(args.seqused_k),
          .cache_leftpad = from_c(args.cache_leftpad),
          .cache_batch_idx = from_c(args.cache_batch_idx),
          .page_table = from_c(args.page_table),
          .causal = args.causal != 0,
          .window = {.left = args.window_left, .right = args.window_right},
          .chunk = args.chunk,
          .scale = args.has_scale != 0 ? std::optional(args.scale) : std::nullopt,
          .softcap = args.softcap,
          .sinks = from_c(args.sinks),
          .sm_margin = args.sm_margin,
          .validate = args.validate != 0};
}

}  // namespace
}  // namespace pagewarp

using namespace pagewarp;

pagewarp_status pagewarp_attention_workspace_bytes(const pagewarp_attention_args* args,
                                                   size_t* bytes) {
  return status_of([&] {
    if (bytes == nullptr) refuse("bytes is null; expected the address of a size_t");
    *bytes = attention_workspace_bytes(from_c(args));
  });
}

pagewarp_status pagewarp_attention(const pagewarp_attention_args* args, void* workspace,
                                   size_t workspace_bytes, void* stream) {
  return status_of(
      [&] { attention(from_c(args), {.data = workspace, .bytes = workspace_bytes}, stream); });
}

pagewarp_status pagewarp_describe_attention(const pagewarp_attention_args* args, char* text,
                                            size_t text_bytes) {
  return status_of([&] {
    if (text == nullptr) refuse("text is null; expected a buffer");
    if (text_bytes == 0) refuse("text_bytes is 0; expected at least 1");
    copy_truncated(describe_attention(from_c(args)), {text, text_bytes});
  });
}

const char* pagewarp_last_error() { return last_error.data(); }

const char* pagewarp_version() { return version(); }

int pagewarp_built_with_cuda() { return built_with_cuda() ? 1 : 0; }
