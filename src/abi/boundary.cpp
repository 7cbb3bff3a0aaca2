#include "abi/boundary.hpp"

#include <array>

namespace pagewarp::c_abi {
namespace {

static_assert(PAGEWARP_CPU == kCpu && PAGEWARP_MAX_RANK == Tensor::kMaxRank);
static_assert(DType{PAGEWARP_FLOAT32} == DType::float32);
static_assert(DType{PAGEWARP_FLOAT16} == DType::float16);
static_assert(DType{PAGEWARP_BFLOAT16} == DType::bfloat16);
static_assert(DType{PAGEWARP_INT32} == DType::int32);
static_assert(DType{PAGEWARP_INT64} == DType::int64);
static_assert(DType{PAGEWARP_FLOAT8_E4M3} == DType::float8_e4m3);
static_assert(DType{PAGEWARP_UINT8} == DType::uint8);

// Fixed in size, so that reporting a failure cannot itself fail.
thread_local std::array<char, 512> last_error{};

}  // namespace

void copy_truncated(std::string_view text, std::span<char> buffer) {
  buffer[text.copy(buffer.data(), buffer.size() - 1)] = '\0';
}

pagewarp_status fail(pagewarp_status status, const char* message) {
  copy_truncated(message, last_error);
  return status;
}

void require_bytes(const size_t* bytes) {
  if (bytes == nullptr) refuse("bytes is null; expected the address of a size_t");
}

Tensor from_c(const pagewarp_tensor& tensor) {
  return {.data = tensor.data,
          .dtype = DType{tensor.dtype},
          .device = tensor.device,
          .rank = tensor.rank,
          .shape = std::to_array(tensor.shape),
          .strides = std::to_array(tensor.strides)};
}

pagewarp_tensor to_c(const Tensor& tensor) {
  pagewarp_tensor result{};
  result.data = tensor.data;
  result.dtype = static_cast<int32_t>(tensor.dtype);
  result.device = tensor.device;
  result.rank = tensor.rank;
  std::ranges::copy(tensor.shape, result.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

}  // namespace pagewarp::c_abi

const char* pagewarp_last_error() { return pagewarp::c_abi::last_error.data(); }

const char* pagewarp_version() { return pagewarp::version(); }

int pagewarp_built_with_cuda() { return pagewarp::built_with_cuda() ? 1 : 0; }
