# nvcc spends longer on GoogleTest's header than on any of these files, so they are compiled as one.
# CMake's own unity build takes CUDA only from 3.31.
set(includes gemm/grouped_list mma moe/backward paged_gather paged_tma pipeline sequence_extents
             tensor_map_manager)
list(TRANSFORM includes REPLACE "(.+)" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\1_test.cu\"")
list(JOIN includes "\n" includes)
file(CONFIGURE OUTPUT all_tests.cu CONTENT "@includes@\n" @ONLY)

add_executable(device_tests ${CMAKE_CURRENT_BINARY_DIR}/all_tests.cu)
pagewarp_target_defaults(device_tests)
target_include_directories(device_tests PRIVATE .)
target_link_libraries(device_tests PRIVATE pagewarp_group_list pagewarp_moe_step pagewarp::pagewarp
                                           GTest::gtest_main)
# Host code only: optimising it takes longer than the tests run.
target_compile_options(device_tests PRIVATE -Xcompiler=-O0)

# A process for each suite, since a kernel's fault fails every later CUDA call of its process.
foreach(suite Extents GroupedList MapManager Mma MoeBackward PagedGatherLoad PagedTmaLoad Ring
              TensorMapEncoding)
  add_test(NAME device_tests.${suite} COMMAND device_tests --gtest_filter=${suite}.*)
  set_tests_properties(device_tests.${suite} PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endforeach()
