// What this build is, for `pagewarp.__version__` and for saying why a GPU is not used.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <vector>

#include "pagewarp/build_info.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

std::vector<int64_t> version_op() { return as_bytes(version()); }

}  // namespace

STABLE_TORCH_LIBRARY(pagewarp, library) {
  library.def("version() -> int[]");
  library.def("built_with_cuda() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("version", TORCH_BOX(&version_op));
  library.impl("built_with_cuda", TORCH_BOX(&built_with_cuda));
}

}  // namespace pagewarp::binding
