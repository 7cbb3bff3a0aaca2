target_sources(pagewarp_core PRIVATE
  cpu/select_keys.cpp
  problem/arguments.cpp
  quantise_queries.cpp
  select_keys.cpp
  validate.cpp)
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE sm90/select_keys.cpp)
  pagewarp_compile_together(indexer
    sm90/queries.cu
    sm90/scores/kernel.cu
    sm90/top_k/kernel.cu)
endif()

set_property(SOURCE cpu/select_keys.cpp TARGET_DIRECTORY pagewarp_core
  PROPERTY COMPILE_OPTIONS ${vector_flags})
