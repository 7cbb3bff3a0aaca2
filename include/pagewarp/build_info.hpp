// What this copy of the library is.
#pragma once

#include "pagewarp/export.h"

namespace pagewarp {

/// As "major.minor.patch".
PAGEWARP_EXPORT const char* version();

/// Whether the Hopper kernels were built. Without them, CUDA tensors are refused.
PAGEWARP_EXPORT bool built_with_cuda();

}  // namespace pagewarp
