# Decides PAGEWARP_CUDA, unless the user has, and enables the language.

set(oldest_toolkit 13.0)

if(NOT DEFINED PAGEWARP_CUDA)
  find_package(CUDAToolkit ${oldest_toolkit} QUIET)
endif()
option(PAGEWARP_CUDA "Build the Hopper kernels" ${CUDAToolkit_FOUND})

if(NOT PAGEWARP_CUDA)
  message(STATUS "pagewarp: building for the CPU only. The Hopper kernels need "
                 "CUDA ${oldest_toolkit} or later and -DPAGEWARP_CUDA=ON")
  return()
endif()

find_package(CUDAToolkit ${oldest_toolkit} REQUIRED)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# pagewarp_target_defaults names the architecture.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
include(${CMAKE_CURRENT_LIST_DIR}/CudaStandard.cmake)
message(STATUS "pagewarp: building for the CPU, and for sm_90a with CUDA ${CUDAToolkit_VERSION}")
