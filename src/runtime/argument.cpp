#include "runtime/argument.hpp"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

#include "runtime/refuse.hpp"
#include "runtime/widths.hpp"

namespace pagewarp {
namespace {

constexpr int64_t kSpanLimitBytes = int64_t{1} << 60;  // Of one axis, so that four can be added.

std::string list_text(std::span<const int64_t> values) {
  std::string text = "[";
  for (const int64_t value : values) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(value);
  }
  return text + "]";
}

std::string device_text(Device device) {
  return device == kCpu ? "the CPU" : "CUDA device " + std::to_string(device);
}

}  // namespace

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::float8_e4m3:
      return "float8_e4m3";
    case DType::uint8:
      return "uint8";
  }
  return nullptr;
}

std::string dtype_text(DType dtype) {
  const char* name = dtype_name(dtype);
  return name != nullptr ? name : std::to_string(static_cast<int>(dtype)) + " (unknown)";
}

bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

bool Argument::empty() const {
  return std::ranges::any_of(shape(), [](int64_t size) { return size == 0; });
}

bool Argument::is_first_columns_of(const Argument& wider) const {
  if (tensor_->data != wider.tensor_->data || rank() != wider.rank()) return false;
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (size(axis) != wider.size(axis) || stride(axis) != wider.stride(axis)) return false;
  }
  return size(-1) <= wider.size(-1);
}

void Argument::require_rank(int expected, const char* axes) const {
  if (!*this) refuse(name_, " is absent; expected rank ", expected, ": ", axes);
  if (rank() != expected) {
    refuse(name_, " has rank ", rank(), "; expected rank ", expected, ": ", axes);
  }
  if (std::ranges::min(shape()) < 0) {
    refuse(name_, " has shape ", list_text(shape()), "; expected no negative size");
  }
}

void Argument::require_shape(std::initializer_list<int64_t> expected, const char* axes) const {
  require_rank(static_cast<int>(expected.size()), axes);
  if (!std::ranges::equal(shape(), expected)) {
    refuse(name_, " has shape ", list_text(shape()), "; expected ", list_text(expected), ": ",
           axes);
  }
}

void Argument::require_shape_but_width(const Argument& model, int64_t width,
                                       const char* axes) const {
  if (model.rank() == 3) {
    require_shape({model.size(0), model.size(1), width}, axes);
  } else {
    require_shape({model.size(0), model.size(1), model.size(2), width}, axes);
  }
}

int Argument::require_size(int axis, const char* things, int least, int most) const {
  if (size(axis) < least || size(axis) > most) {
    refuse(name_, " has ", size(axis), " ", things, "; expected ", least, " to ", most);
  }
  return static_cast<int>(size(axis));
}

void Argument::require_dtype(std::initializer_list<DType> accepted) const {
  if (std::ranges::find(accepted, dtype()) != accepted.end()) return;
  std::string choices;
  for (const DType choice : accepted) {
    if (!choices.empty()) choices += " or ";
    choices += dtype_name(choice);
  }
  refuse(name_, " has dtype ", dtype_text(dtype()), "; expected ", choices);
}

void Argument::require_dtype_of(const Argument& other) const {
  if (dtype() != other.dtype()) {
    refuse(name_, " has dtype ", dtype_text(dtype()), "; expected ", dtype_text(other.dtype()),
           ", as ", other.name_, " has");
  }
}

void Argument::require_product_dtype() const {
  if (device() != kCpu && dtype() == DType::float32) {
    refuse(name_, " has dtype float32, which runs on the CPU only; expected float16 or bfloat16");
  }
  require_dtype({DType::float16, DType::bfloat16, DType::float32});
}

void Argument::require_float32_or(DType other) const {
  if (other == DType::float32) {
    require_dtype({DType::float32});
  } else {
    require_dtype({DType::float32, other});
  }
}

void Argument::require_valid_device() const {
  if (device() < kCpu) {
    refuse(name_, " is on device ", device(), "; expected ", kCpu,
           " for the CPU, or the ordinal of a CUDA device");
  }
}

void Argument::require_device_of(const Argument& other) const {
  if (device() != other.device()) {
    refuse(name_, " is on ", device_text(device()), "; expected ", device_text(other.device()),
           ", where ", other.name_, " is");
  }
}

void Argument::require_aligned_data(int bytes) const {
  if (!is_aligned(tensor_->data, bytes)) {
    refuse(name_, " starts at address ", tensor_->data, "; expected data aligned to ", bytes,
           " bytes");
  }
}

void Argument::require_addressable() const {
  if (empty()) return;
  if (tensor_->data == nullptr) {
    refuse(name_, " has null data; expected memory for its shape ", list_text(shape()));
  }
  const int element = element_bytes(dtype());
  require_aligned_data(element);
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) == 1) continue;
    const int64_t step = tensor_->strides[axis];
    if (step < 0 || step >= kStrideLimitBytes / element) {
      refuse(name_, " has stride ", step, " on axis ", axis,
             "; expected one that is not negative and is under 2^40 bytes");
    }
    if (step > kSpanLimitBytes / element / size(axis)) {
      refuse(name_, " has size ", size(axis), " and stride ", step, " on axis ", axis,
             "; expected it to span at most 2^60 bytes");
    }
  }
}

void Argument::require_contiguous_rows() const {
  require_addressable();
  if (!empty() && size(-1) > 1 && stride(-1) != 1) {
    refuse(name_, " has stride ", stride(-1), " on its last axis; expected 1 (contiguous)");
  }
}

void Argument::require_vector_rows() const {
  require_contiguous_rows();
  if (empty()) return;
  require_aligned_data(kVectorBytes);
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (byte_stride(axis) % kVectorBytes != 0) {
      refuse(name_, " has stride ", stride(axis), " on axis ", axis, "; expected a multiple of ",
             kVectorBytes / element_bytes(dtype()), ", so that rows are aligned to ", kVectorBytes,
             " bytes");
    }
  }
}

bool Argument::has_vector_rows() const {
  if (empty()) return true;
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (byte_stride(axis) % kVectorBytes != 0) return false;
  }
  return (size(-1) == 1 || stride(-1) == 1) && is_aligned(tensor_->data, kVectorBytes);
}

void Argument::require_records(const char* format, int record_bytes) const {
  require_dtype({DType::uint8, DType::float8_e4m3});
  if (size(-1) != record_bytes) {
    refuse(name_, " has records of ", size(-1), " bytes; expected ", record_bytes, " for ", format);
  }
}

void Argument::require_gapless_pages() const {
  require_contiguous_rows();
  if (empty()) return;
  if (size(1) > 1 && stride(1) != size(2)) {
    refuse(name_, " has stride ", stride(1), " on axis 1; expected ", size(2),
           ", since a page's scales follow all of its keys");
  }
  require_aligned_data(kVectorBytes);
  if (stride(0) % kVectorBytes != 0) {
    refuse(name_, " has stride ", stride(0), " on axis 0; expected a multiple of ", kVectorBytes,
           ", so that pages are aligned");
  }
}

void Argument::require_no_overlap() const {
  if (empty()) return;
  // Each axis must step over all that the finer axes span. An exact test would also admit axes that
  // interleave, but is a knapsack problem, and slicing and permuting never produce them.
  const std::span<const int64_t> steps = strides();
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) == 1) continue;
    int64_t spanned = 0;
    for (int finer = 0; finer < rank(); ++finer) {
      if (finer != axis && steps[finer] <= steps[axis]) spanned += (size(finer) - 1) * steps[finer];
    }
    if (steps[axis] <= spanned) {
      refuse(name_, " has shape ", list_text(shape()), " and strides ", list_text(steps),
             "; expected axes that do not overlap, since it is written");
    }
  }
}

PagedTensor Argument::as_paged(const PagedLimits& limits) const {
  const int step = is_fp8() ? kVectorBytes : kWidthStep;
  const int64_t width = size(-1);
  const bool is_odd = width % step != 0;
  if (width < 1 || width > limits.max_width || (is_odd && (is_fp8() || !limits.takes_odd_widths))) {
    refuse(name(), " has head dimension ", width, "; expected a multiple of ", step, " from ", step,
           " to ", limits.max_width, is_fp8() ? " in float8_e4m3" : "");
  }
  const bool packed = rank() == 3;
  const int pages = packed ? 1 : require_size(0, limits.pages, 0, limits.max_pages);
  const int tokens = require_size(-3, limits.tokens, 0, limits.max_tokens);
  const int heads = require_size(-2, "heads", 1, limits.max_heads);
  is_odd ? require_contiguous_rows() : require_vector_rows();
  return {.data = data<char>(),
          .pages = pages,
          .page_size = tokens,
          .heads = heads,
          .width = static_cast<int>(width),
          .page_stride = packed ? 0 : byte_stride(0),
          .token_stride = byte_stride(-3),
          .head_stride = byte_stride(-2)};
}

int32_t* index_data(const Argument& tensor, const Argument& model) {
  tensor.require_dtype({DType::int32});
  tensor.require_device_of(model);
  tensor.require_contiguous_rows();
  return tensor.data<int32_t>();
}

void require_workspace(const Workspace& workspace, size_t bytes) {
  if (bytes == 0) return;
  if (workspace.bytes < bytes) {
    refuse("workspace has ", workspace.bytes, " bytes; expected at least ", bytes);
  }
  if (workspace.data == nullptr) refuse("workspace is null; expected ", bytes, " bytes of memory");
  if (!is_aligned(workspace.data, kVectorBytes)) {
    refuse("workspace starts at address ", workspace.data, "; expected data aligned to ",
           kVectorBytes, " bytes");
  }
}

void require_sm_margin(int sm_margin) {
  if (sm_margin < 0) refuse("sm_margin is ", sm_margin, "; expected 0 or more");
}

bool validates(Device device, bool asked) {
  if (device == kCpu || asked) return true;
  const char* value = std::getenv("PAGEWARP_VALIDATE");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace pagewarp
