// What every function of the C ABI does: translate its arguments, and turn an exception into a
// status and a message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>

#include "pagewarp/build_info.hpp"
#include "pagewarp/pagewarp.h"
#include "pagewarp/tensor.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::c_abi {

void copy_truncated(std::string_view text, std::span<char> buffer);

/// Keeps `message` for `pagewarp_last_error`, and returns `status`.
pagewarp_status fail(pagewarp_status status, const char* message);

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

void require_bytes(const size_t* bytes);

Tensor from_c(const pagewarp_tensor& tensor);
pagewarp_tensor to_c(const Tensor& tensor);

/// The caller's struct, with `defaults` for the members that are newer than its headers.
/// `earlier_sizes` are those that the struct has had, and `name` is as in "pagewarp_<name>_args".
template <class Args>
Args completed(const Args* given, Args defaults, const char* name,
               std::initializer_list<size_t> earlier_sizes = {}) {
  if (given == nullptr) refuse("args is null; expected a pagewarp_", name, "_args");
  if (given->size != sizeof defaults && std::ranges::count(earlier_sizes, given->size) == 0) {
    refuse("args->size is ", given->size, "; expected ", sizeof defaults, ", or what pagewarp_",
           name, "_defaults() sets in the headers of a release before ", version());
  }
  std::memcpy(&defaults, given, given->size);
  return defaults;
}

}  // namespace pagewarp::c_abi
