cmake_minimum_required(VERSION 3.25)
project(pagewarp VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Attention over ragged batches and paged caches, for NVIDIA Hopper")

option(PAGEWARP_TESTS "Build the tests and the examples" OFF)
option(PAGEWARP_PYTHON "Build the PyTorch binding" OFF)
option(PAGEWARP_FLOAT16 "Build the GPU's dense attention and grouped product for float16 too" ON)
option(PAGEWARP_STRICT "Fail on a warning, a register spill or a serialised wgmma" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/BuildTime.cmake)
include(cmake/Cuda.cmake)
include(cmake/TargetDefaults.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The public device headers, for kernels of the user's own.
add_library(pagewarp_device INTERFACE)
add_library(pagewarp::device ALIAS pagewarp_device)
set_target_properties(pagewarp_device PROPERTIES EXPORT_NAME device)
target_compile_features(pagewarp_device INTERFACE cxx_std_20)
target_include_directories(pagewarp_device INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Compiled once. The shared library, the Python module and the tests each link these objects.
add_library(pagewarp_core OBJECT)
pagewarp_target_defaults(pagewarp_core)
pagewarp_precompile_standard_headers(pagewarp_core)
target_include_directories(pagewarp_core PUBLIC src)
target_link_libraries(pagewarp_core PUBLIC pagewarp::device OpenMP::OpenMP_CXX)
if(PAGEWARP_CUDA)
  target_link_libraries(pagewarp_core PUBLIC CUDA::cudart_static)
endif()
add_subdirectory(src)

add_library(pagewarp SHARED)
add_library(pagewarp::pagewarp ALIAS pagewarp)
target_link_libraries(pagewarp PUBLIC pagewarp::device PRIVATE pagewarp_core)
# The CUDA runtime inside must not stand in for the one that the caller links.
target_link_options(pagewarp PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(pagewarp PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR})

if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(PAGEWARP_PYTHON)
  add_subdirectory(python)
endif()

if(PAGEWARP_TESTS)
  enable_testing()
  include(cmake/GoogleTest.cmake)
  add_subdirectory(tests/cpp)
  if(PAGEWARP_CUDA)
    add_subdirectory(tests/device)
    add_subdirectory(examples)
  endif()
endif()
