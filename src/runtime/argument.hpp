// The checks on a tensor that every operation shares. None of them allocates unless it refuses.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/tensor.hpp"
#include "pagewarp/workspace.hpp"
#include "runtime/launch.hpp"

namespace pagewarp {

/// What TMA and cp.async ask of addresses and strides. The CPU asks the same, so that a program
/// tested there also runs on a GPU.
inline constexpr int kVectorBytes = 16;
inline constexpr int64_t kStrideLimitBytes = int64_t{1} << 40;  ///< A tensor map holds no more.

/// A question about a call may come before its output is allocated.
enum class Output { required, optional };

/// Null for a value that names no type.
const char* dtype_name(DType dtype);
/// For a message: the name, or the number of a value that has none.
std::string dtype_text(DType dtype);

bool is_aligned(const void* address, int bytes);

/// A tensor under the name by which the caller knows it. Check the rank or shape first, then the
/// type, then the memory: each check relies on those before it.
class Argument {
 public:
  Argument(const char* name, const Tensor& tensor) : name_(name), tensor_(&tensor) {}

  explicit operator bool() const { return static_cast<bool>(*tensor_); }
  const char* name() const { return name_; }
  DType dtype() const { return tensor_->dtype; }
  Device device() const { return tensor_->device; }
  int rank() const { return tensor_->rank; }
  bool empty() const;
  bool is_fp8() const { return dtype() == DType::float8_e4m3; }

  /// Whether this views the first columns of `wider`, or all of them. Only the rank of `wider` need
  /// have been checked.
  bool is_first_columns_of(const Argument& wider) const;

  template <class T>
  T* data() const {
    return static_cast<T*>(tensor_->data);
  }

  /// A negative axis counts from the end.
  int64_t size(int axis) const { return tensor_->shape[from_start(axis)]; }

  /// In elements. A stride that no index multiplies may hold anything, and reads as 0.
  int64_t stride(int axis) const {
    return size(axis) == 1 || empty() ? 0 : tensor_->strides[from_start(axis)];
  }
  int64_t byte_stride(int axis) const { return stride(axis) * element_bytes(dtype()); }

  /// `axes` tells the caller what the axes mean, as in "[batch, heads]".
  void require_rank(int expected, const char* axes) const;
  void require_shape(std::initializer_list<int64_t> expected, const char* axes) const;

  /// The shape of `model`, which has rank 3 or 4, except on the last axis.
  void require_shape_but_width(const Argument& model, int64_t width, const char* axes) const;

  /// Returns the axis's size, which counts `things`, if it lies from `least` to `most`.
  int require_size(int axis, const char* things, int least, int most) const;

  void require_dtype(std::initializer_list<DType> accepted) const;
  void require_dtype_of(const Argument& other) const;
  /// A type that the tensor's device multiplies: a 16-bit float, or float32 on the CPU.
  void require_product_dtype() const;
  void require_float32_or(DType other) const;
  void require_valid_device() const;
  void require_device_of(const Argument& other) const;

  void require_aligned_data(int bytes) const;
  /// Every element has an aligned address, which 64-bit arithmetic reaches.
  void require_addressable() const;
  /// As `require_addressable`, and the last axis has no gaps.
  void require_contiguous_rows() const;
  /// As `require_contiguous_rows`, and every row starts on a multiple of `kVectorBytes`.
  void require_vector_rows() const;
  /// Whether the rows are contiguous and aligned, as `require_vector_rows` asks.
  bool has_vector_rows() const;
  /// Bytes, of which the last axis holds one record of `format`.
  void require_records(const char* format, int record_bytes) const;
  /// For [pages, page_size, bytes], where the shape only counts a page's bytes: a page is one run
  /// of them, and starts on a multiple of `kVectorBytes`.
  void require_gapless_pages() const;
  /// For a tensor that is written: no two of its elements share an address.
  void require_no_overlap() const;

  /// What a tensor of heads may hold, and what a refusal calls its first axes.
  struct PagedLimits {
    const char* pages;
    int max_pages;
    const char* tokens;
    int max_tokens;
    int max_heads;
    int max_width;
    bool takes_odd_widths = false;  ///< With any strides, but not in FP8.
  };

  /// Checks the sizes and memory of a tensor of rank 3 or 4. One of rank 3 becomes a single page.
  PagedTensor as_paged(const PagedLimits& limits) const;

 private:
  int from_start(int axis) const { return axis < 0 ? axis + rank() : axis; }
  std::span<const int64_t> shape() const { return std::span(tensor_->shape).first(rank()); }
  std::span<const int64_t> strides() const { return std::span(tensor_->strides).first(rank()); }

  const char* name_;
  const Tensor* tensor_;
};

/// The entries of an int32 tensor, of a shape already checked, on the device of `model`.
int32_t* index_data(const Argument& tensor, const Argument& model);

void require_workspace(const Workspace& workspace, size_t bytes);
void require_sm_margin(int sm_margin);

/// For a call that runs where its queries are.
template <class Args>
gpu::Launch launch_of(const Args& args, Workspace workspace = {}, void* stream = nullptr) {
  return {.device = args.q.device,
          .stream = stream,
          .workspace = workspace.data,
          .sm_margin = args.sm_margin};
}

/// Whether a call on `device` checks what its index arrays hold. The environment is read every
/// time, so that a running program can switch validation on around a suspect step.
bool validates(Device device, bool asked);

}  // namespace pagewarp
