cmake_minimum_required(VERSION 3.25)
project(cuda_user LANGUAGES CXX CUDA)

find_package(pagewarp REQUIRED)

add_executable(cuda_user main.cu)
target_link_libraries(cuda_user PRIVATE pagewarp::device pagewarp::pagewarp)
target_compile_options(cuda_user PRIVATE -gencode=arch=compute_90a,code=sm_90a)
set_target_properties(cuda_user PROPERTIES CUDA_ARCHITECTURES OFF)
