target_sources(pagewarp_core PRIVATE
  cpu/grouped_mm.cpp
  grouped_mm.cpp
  problem/arguments.cpp
  problem/matrix_argument.cpp
  sm90/choice.cpp # Needs no CUDA, so that every build tests it.
  validate.cpp)
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE
    sm90/bfloat16.cu
    sm90/grouped_mm.cu)
endif()
if(PAGEWARP_CUDA AND PAGEWARP_FLOAT16)
  target_sources(pagewarp_core PRIVATE sm90/float16.cu)
endif()

set_property(SOURCE cpu/grouped_mm.cpp TARGET_DIRECTORY pagewarp_core
  PROPERTY COMPILE_OPTIONS ${vector_flags})
