target_sources(pagewarp_core PRIVATE
  attention.cpp
  boundary.cpp
  gemm.cpp
  moe.cpp
  rowwise.cpp
  sparse.cpp)
