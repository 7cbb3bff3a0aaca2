target_sources(pagewarp_core PRIVATE
  argument.cpp
  attention.cpp
  attention_contents.cpp
  attention_problem.cpp
  build_info.cpp
  c_abi.cpp
  tensor.cpp)
if(NOT PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE no_cuda.cpp)
endif()

set_property(SOURCE build_info.cpp TARGET_DIRECTORY pagewarp_core PROPERTY COMPILE_DEFINITIONS
  PAGEWARP_VERSION="${PROJECT_VERSION}"
  PAGEWARP_WITH_CUDA=$<IF:$<BOOL:${PAGEWARP_CUDA}>,true,false>)
