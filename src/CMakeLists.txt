# For the CPU back ends' vector code.
#
# Neither of the first two flags reorders a sum or drops NaN and infinity: one fuses multiply-adds,
# and the other lets loops that select between floats be vectorised. The ABI warning is about wide
# vectors passed by value, which never leave these files.
set(vector_flags -ffp-contract=fast -fno-trapping-math -Wno-psabi)
# From version 13, GCC leaves a lone chain of multiply-adds unfused. A row's rounding would then
# depend on how many rows share its patch of a product.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND vector_flags --param=avoid-fma-max-bits=0)
endif()

# Each folder may include only those before it. tests/python/test_structure.py checks that.
add_subdirectory(runtime)
add_subdirectory(gemm)
add_subdirectory(moe)
add_subdirectory(indexer)
add_subdirectory(attention)
add_subdirectory(rowwise)
add_subdirectory(abi)
if(NOT PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE no_cuda.cpp)
elseif(NOT PAGEWARP_FLOAT16)
  target_sources(pagewarp_core PRIVATE no_float16.cpp)
endif()

# clang-tidy from PyPI has no omp.h. This shows it the compiler's, and changes nothing for the
# compiler itself.
find_path(PAGEWARP_OMP_H_DIR omp.h PATHS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH)
if(CMAKE_EXPORT_COMPILE_COMMANDS AND PAGEWARP_OMP_H_DIR)
  target_compile_options(pagewarp_core PUBLIC
    $<$<COMPILE_LANGUAGE:CXX>:-idirafter${PAGEWARP_OMP_H_DIR}>)
endif()
