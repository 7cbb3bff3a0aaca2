target_sources(pagewarp_core PRIVATE
  cache/kernels.cu
  forward/bfloat16.cu
  forward/float16.cu
  forward/choice.cpp
  forward.cpp
  merge.cu
  ../runtime/cuda.cpp)
