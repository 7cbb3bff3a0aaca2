// What this build is, for `pagewarp.__version__` and for saying why a GPU is not used.
#include <torch/csrc/stable/library.h>

#include <string>

#include "pagewarp/build_info.hpp"

namespace pagewarp::binding {
namespace {

std::string version_op() { return version(); }

}  // namespace

STABLE_TORCH_LIBRARY(pagewarp, library) {
  library.def("version() -> str");
  library.def("built_with_cuda() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("version", TORCH_BOX(&version_op));
  library.impl("built_with_cuda", TORCH_BOX(&built_with_cuda));
}

}  // namespace pagewarp::binding
