target_sources(pagewarp_core PRIVATE
  argument.cpp
  build_info.cpp
  cpu/instruction_set.cpp
  ragged_arguments.cpp
  tensor.cpp)
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE
    cuda.cpp)
endif()

set_property(SOURCE build_info.cpp TARGET_DIRECTORY pagewarp_core PROPERTY COMPILE_DEFINITIONS
  PAGEWARP_VERSION="${PROJECT_VERSION}"
  PAGEWARP_WITH_CUDA=$<IF:$<BOOL:${PAGEWARP_CUDA}>,true,false>)
