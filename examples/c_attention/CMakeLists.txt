# cmake -S . -B build -DCMAKE_PREFIX_PATH=<where pagewarp is installed> && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(c_attention LANGUAGES C)

find_package(pagewarp REQUIRED)

add_executable(c_attention main.c)
target_link_libraries(c_attention PRIVATE pagewarp::pagewarp)
set_target_properties(c_attention PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
