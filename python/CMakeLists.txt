# The Python package. Its library uses PyTorch's stable ABI and nothing of CPython's, so one build
# serves every later version of both.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# TorchConfig.cmake is of no use here: it links libtorch_cuda, and fails without a CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root
  OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_QUIET)
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "PAGEWARP_PYTHON needs torch 2.10 or later in ${Python_EXECUTABLE}")
endif()

add_library(pagewarp_torch MODULE
  binding/append.cpp
  binding/attention.cpp
  binding/attention_arguments.cpp
  binding/attention_backward.cpp
  binding/build_info.cpp
  binding/find_prefixes.cpp
  binding/grouped_mm.cpp
  binding/grouped_mm_packed.cpp
  binding/merge.cpp
  binding/moe.cpp
  binding/moe_backward.cpp
  binding/plan.cpp
  binding/quantise_queries.cpp
  binding/select_keys.cpp
  binding/sparse_attention.cpp
  binding/tensors.cpp)
pagewarp_target_defaults(pagewarp_torch)
pagewarp_precompile_standard_headers(pagewarp_torch)
target_include_directories(pagewarp_torch SYSTEM PRIVATE "${torch_root}/include")
target_compile_definitions(pagewarp_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(pagewarp_torch PRIVATE pagewarp_core "${torch_root}/lib/libtorch_cpu.so"
                                             ${CMAKE_DL_LIBS})
# Our copy of the CUDA runtime must not be mixed up with PyTorch's, which may be another version.
target_link_options(pagewarp_torch PRIVATE LINKER:--exclude-libs,ALL)
# `import torch` has loaded libtorch_cpu by the time we need it, from wherever it is installed.
set_target_properties(pagewarp_torch PROPERTIES SKIP_BUILD_RPATH ON)

install(TARGETS pagewarp_torch LIBRARY DESTINATION pagewarp COMPONENT python EXCLUDE_FROM_ALL)
install(
  DIRECTORY pagewarp
  DESTINATION .
  COMPONENT python
  EXCLUDE_FROM_ALL
  PATTERN __pycache__ EXCLUDE)
