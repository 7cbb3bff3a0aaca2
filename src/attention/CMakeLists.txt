target_sources(pagewarp_core PRIVATE
  prefill/bfloat16.cu
  prefill/float16.cu
  prefill/choice.cpp
  forward.cpp
  ../plan/planner.cu
  ../runtime/cuda.cpp)
