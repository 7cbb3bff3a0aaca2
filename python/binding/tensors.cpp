#include "tensors.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace pagewarp::binding {
namespace {

/// The stable ABI numbers its types at run time.
struct TypeCode {
  DType dtype;
  int32_t (*code)();
};

constexpr std::array kTypeCodes{
    TypeCode{.dtype = DType::bfloat16, .code = aoti_torch_dtype_bfloat16},
    TypeCode{.dtype = DType::float16, .code = aoti_torch_dtype_float16},
    TypeCode{.dtype = DType::float32, .code = aoti_torch_dtype_float32},
    TypeCode{.dtype = DType::int32, .code = aoti_torch_dtype_int32},
};

[[noreturn]] void refuse(std::string_view name, const std::string& reason) {
  throw std::invalid_argument(std::string(name) + " " + reason);
}

DType dtype_of(const TorchTensor& tensor, std::string_view name) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const TypeCode& type : kTypeCodes) {
    if (type.code() == code) return type.dtype;
  }
  refuse(name, std::string("has dtype ") + toString(static_cast<torch::stable::ScalarType>(code)) +
                   "; expected bfloat16, float16 or float32 for values, and int32 for indices");
}

Device device_of(const TorchTensor& tensor, std::string_view name) {
  if (tensor.is_cuda()) return tensor.get_device_index();
  if (tensor.is_cpu()) return kCpu;
  refuse(name, "is on a device of another kind; expected the CPU or a CUDA device");
}

bool is_strided(const TorchTensor& tensor) {
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  return layout == aoti_torch_layout_strided();
}

using StreamGetter = AOTITorchError (*)(int32_t device, void** stream);

/// Looked up and not linked, because a CPU-only PyTorch has no libtorch_cuda.
StreamGetter find_stream_getter() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol =
      library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (symbol == nullptr) throw std::runtime_error("this PyTorch was not built for NVIDIA CUDA");
  return reinterpret_cast<StreamGetter>(symbol);
}

}  // namespace

Tensor view_of(const TorchTensor& tensor, std::string_view name) {
  const int64_t rank = tensor.dim();
  if (rank < 1 || rank > Tensor::kMaxRank) {
    refuse(name, "has rank " + std::to_string(rank) + "; expected rank 1 to " +
                     std::to_string(Tensor::kMaxRank));
  }
  if (!is_strided(tensor)) refuse(name, "is sparse or opaque; expected a strided tensor");

  Tensor view{.dtype = dtype_of(tensor, name),
              .device = device_of(tensor, name),
              .rank = static_cast<int32_t>(rank)};
  view.data = tensor.data_ptr();
  std::ranges::copy(tensor.sizes(), view.shape.begin());
  std::ranges::copy(tensor.strides(), view.strides.begin());
  return view;
}

Tensor view_of(const OptionalTensor& tensor, std::string_view name) {
  return tensor ? view_of(*tensor, name) : Tensor{};
}

Tensor gapless_view_of(OptionalTensor& vector, std::string_view name) {
  if (!vector) return {};
  const Tensor view = view_of(*vector, name);
  if (view.rank != 1 || vector->is_contiguous()) return view;
  vector = torch::stable::contiguous(*vector);
  return view_of(*vector, name);
}

TorchTensor allocate(Tensor& view) {
  const auto* type = std::ranges::find(kTypeCodes, view.dtype, &TypeCode::dtype);
  const int32_t kind =
      view.device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(view.rank, view.shape.data(), view.strides.data(),
                                                  type->code(), kind, view.device, &handle));
  TorchTensor tensor(handle);
  view.data = tensor.data_ptr();
  return tensor;
}

void* current_stream(Device device) {
  if (device == kCpu) return nullptr;
  static const StreamGetter get_stream = find_stream_getter();
  void* stream = nullptr;  // NOLINT(misc-const-correctness): written through its address
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
}

}  // namespace pagewarp::binding
