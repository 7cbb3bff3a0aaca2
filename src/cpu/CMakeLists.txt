target_sources(pagewarp_core PRIVATE
  backward.cpp
  cache.cpp
  forward.cpp
  grouped_mm.cpp
  instruction_set.cpp
  plan.cpp
  row_state.cpp)

# Neither of the first two flags reorders a sum or drops NaN and infinity: one fuses multiply-adds,
# and the other lets loops that select between floats be vectorised. The ABI warning is about wide
# vectors passed by value, which never leave these files.
set(vector_flags -ffp-contract=fast -fno-trapping-math -Wno-psabi)
# From version 13, GCC leaves a lone chain of multiply-adds unfused. A row's rounding would then
# depend on how many rows share its patch of a product.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND vector_flags --param=avoid-fma-max-bits=0)
endif()
set_property(SOURCE backward.cpp forward.cpp grouped_mm.cpp TARGET_DIRECTORY pagewarp_core
  PROPERTY COMPILE_OPTIONS ${vector_flags})

# clang-tidy from PyPI has no omp.h. This shows it the compiler's, and changes nothing for the
# compiler itself.
find_path(PAGEWARP_OMP_H_DIR omp.h PATHS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH)
if(CMAKE_EXPORT_COMPILE_COMMANDS AND PAGEWARP_OMP_H_DIR)
  target_compile_options(pagewarp_core PUBLIC
    $<$<COMPILE_LANGUAGE:CXX>:-idirafter${PAGEWARP_OMP_H_DIR}>)
endif()
